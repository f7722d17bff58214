"""Generate the mail patches from patches/src, torch_overlay and test/functorch.

CONTRIBUTING.md describes the sources. The output depends on nothing else, not even
the date, so ``--check`` can compare it byte for byte.
"""

import argparse
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from overlay_stages import unified_hunks, without
from torch_knapsack.series import SERIES


ROOT = Path(__file__).resolve().parents[1]
# The first line and the date are fixed: git am needs them, and nothing reads them.
ENVELOPE = """\
From 0000000000000000000000000000000000000000 Mon Sep 17 00:00:00 2001
From: torch-knapsack <torch-knapsack@noreply.invalid>
Date: Fri, 25 Dec 2026 00:00:00 +0000
"""
DISCLOSURE = "This change, with its tests and this message, was written by an AI model."


@dataclass(frozen=True)
class Source:
    name: str
    headers: dict[str, list[str]]
    message: str
    hunks: str

    def belongs_to(self, series: str) -> bool:
        return series in self.headers.get("Series", [series])


def read_sources(root: Path = ROOT) -> list[Source]:
    sources = []
    for file in sorted((root / "patches" / "src").glob("*.txt")):
        head, rest = file.read_text(encoding="utf-8").split("\n\n", 1)
        message, marker, hunks = rest.partition("\n=== ")
        headers: dict[str, list[str]] = {}
        for line in head.splitlines():
            key, value = line.split(": ", 1)
            headers.setdefault(key, []).append(value)
        name = file.stem.split("-", 1)[1]
        sources.append(Source(name, headers, message.strip(), marker[1:] + hunks))
    return sources


def needs(sources: list[Source], name: str) -> set[str]:
    """A patch, and all that it requires."""
    (source,) = (source for source in sources if source.name == name)
    return {name}.union(
        *(needs(sources, n) for n in source.headers.get("Requires", []))
    )


def _overlay_diffs(root: Path, sources: list[Source]) -> dict[str, str]:
    """By patch, the diffs of the files that it adds or extends."""
    diffs = dict.fromkeys((source.name for source in sources), "")
    staged: dict[str, list[str]] = {}

    def lines_of(path: str) -> list[str]:
        folder = root / "torch_overlay" if path.startswith("torch/") else root
        text = (folder / path).read_text(encoding="utf-8")
        return staged.get(path, text.splitlines(keepends=True))

    # Backwards, since the overlay holds the final text.
    for source in reversed(sources):
        for path, pattern in (
            e.split(" ", 1) for e in source.headers.get("Extends", [])
        ):
            after = lines_of(path)
            staged[path] = without(after, pattern)
            if staged[path] == after:
                sys.exit(f"{source.name}: no line of {path} matches {pattern!r}")
            diffs[source.name] += (
                f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n"
            ) + "".join(unified_hunks(staged[path], after))
        for path in source.headers.get("Adds", []):
            lines = lines_of(path)
            diffs[source.name] += (
                f"diff --git a/{path} b/{path}\nnew file mode 100644\n--- /dev/null\n"
                f"+++ b/{path}\n@@ -0,0 +1,{len(lines)} @@\n"
            ) + "".join("+" + line for line in lines)
    return diffs


def _edits(source: Source, series: str) -> str:
    hunks: dict[str, list[tuple[int, list[str]]]] = {}
    for block in re.split(r"^=== ", source.hunks, flags=re.M)[1:]:
        heading, *body = block.splitlines()
        place, *only = heading.split()
        path, start = place.split(":")
        if not only or series in only:
            # An empty line is blank context, which editors strip of its space.
            hunks.setdefault(path, []).append((int(start), [s or " " for s in body]))
    out = []
    for path, found in hunks.items():
        out += [f"diff --git a/{path} b/{path}", f"--- a/{path}", f"+++ b/{path}"]
        shift = 0
        for number, lines in sorted(found):
            old = sum(line[0] != "+" for line in lines)
            new = sum(line[0] != "-" for line in lines)
            out += [f"@@ -{number},{old} +{number + shift},{new} @@", *lines]
            shift += new - old
    return "".join(line + "\n" for line in out)


def generate(root: Path = ROOT) -> dict[Path, str]:
    sources = read_sources(root)
    added = {path for source in sources for path in source.headers.get("Adds", [])}
    for base, pattern in (
        (root / "torch_overlay", "**/*.py"),
        (root, "test/functorch/*.py"),
    ):
        for file in base.glob(pattern):
            if file.relative_to(base).as_posix() not in added:
                sys.exit(f"{file} is in no patch; add it to one in patches/src")
    patches, overlay = {}, _overlay_diffs(root, sources)
    for series in SERIES:
        members = [source for source in sources if source.belongs_to(series)]
        for number, source in enumerate(members, 1):
            subject = (
                f"[PATCH {number:02}/{len(members)}] {source.headers['Subject'][0]}"
            )
            patches[root / "patches" / series / f"{number:04}-{source.name}.patch"] = (
                f"{ENVELOPE}Subject: {subject}\n\n"
                + f"{source.message}\n\n{DISCLOSURE}\n---\n"
                + _edits(source, series)
                + overlay[source.name]
            )
    return patches


def main(argv: list[str] | None = None, root: Path = ROOT) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if any is stale")
    check = parser.parse_args(argv).check
    wanted = generate(root)
    present = {f: f.read_text("utf-8") for f in (root / "patches").glob("*/*.patch")}
    stale = sorted(f for f in {*wanted, *present} if wanted.get(f) != present.get(f))
    for file in stale:
        if check:
            print(f"stale: {file.relative_to(root)}; run `make patches`")
        elif file in wanted:
            file.parent.mkdir(exist_ok=True)
            file.write_text(wanted[file], encoding="utf-8", newline="\n")
        else:
            file.unlink()
    return int(check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())
