"""Generate the mail patches from patches/src, torch_overlay and test/functorch.

CONTRIBUTING.md describes the sources. The output depends on nothing else, not even
the date, so ``--check`` can compare it byte for byte.
"""

import argparse
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch_knapsack.series import replace_once, SERIES, sides_of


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

    @property
    def is_fix(self) -> bool:
        return self.headers.get("Kind") == ["fix"]

    def adds(self, path: str) -> bool:
        return path.startswith(tuple(self.headers.get("Adds", ())))


class Hunk(NamedTuple):
    path: str
    line: int
    lines: list[str]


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


def _hunks(source: Source, series: str) -> list[Hunk]:
    hunks = []
    for block in re.split(r"^=== ", source.hunks, flags=re.M)[1:]:
        heading, *body = block.splitlines()
        place, *only = heading.split()
        path, start = place.split(":")
        if not only or series in only:
            # An empty line is blank context, which editors strip of its space.
            hunks.append(Hunk(path, int(start), [f"{s or ' '}\n" for s in body]))
    return hunks


def _diff_of_edits(hunks: list[Hunk]) -> str:
    out = []
    for path in dict.fromkeys(hunk.path for hunk in hunks):
        out.append(f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n")
        shift = 0
        for _, number, lines in sorted(hunk for hunk in hunks if hunk.path == path):
            old, new = (side.count("\n") for side in sides_of(lines))
            out += [f"@@ -{number},{old} +{number + shift},{new} @@\n", *lines]
            shift += new - old
    return "".join(out)


def _diff_of_new_file(path: str, text: str) -> str:
    lines = text.splitlines(keepends=True)
    return (
        f"diff --git a/{path} b/{path}\nnew file mode 100644\n--- /dev/null\n"
        f"+++ b/{path}\n@@ -0,0 +1,{len(lines)} @@\n"
    ) + "".join("+" + line for line in lines)


def _new_files(root: Path) -> dict[str, str]:
    """The final text of every file that some patch adds, by its path in PyTorch."""
    places = (root / "torch_overlay", "**/*.py"), (root, "test/functorch/*.py")
    return {
        file.relative_to(base).as_posix(): file.read_text(encoding="utf-8")
        for base, pattern in places
        for file in sorted(base.glob(pattern))
    }


def generate(root: Path = ROOT) -> dict[Path, str]:
    sources, final, patches = read_sources(root), _new_files(root), {}
    for path in final:
        if not any(source.adds(path) for source in sources):
            sys.exit(f"{path} is in no patch; add it to one in patches/src")
    for series in SERIES:
        members = [source for source in sources if source.belongs_to(series)]
        texts = dict(final)
        # Last patch first: a file is added as it was before later patches' hunks.
        for number, source in reversed(list(enumerate(members, 1))):
            hunks = _hunks(source, series)
            for hunk in (hunk for hunk in hunks if hunk.path in texts):
                before, after = sides_of(hunk.lines)
                if (text := replace_once(texts[hunk.path], after, before)) is None:
                    sys.exit(f"{source.name}: {hunk.path} must have, once:\n{after}")
                texts[hunk.path] = text
            count, subject = len(members), source.headers["Subject"][0]
            patches[root / "patches" / series / f"{number:04}-{source.name}.patch"] = (
                f"{ENVELOPE}Subject: [PATCH {number:02}/{count}] {subject}\n\n"
                f"{source.message}\n\n{DISCLOSURE}\n---\n{_diff_of_edits(hunks)}"
            ) + "".join(_diff_of_new_file(p, texts[p]) for p in final if source.adds(p))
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
