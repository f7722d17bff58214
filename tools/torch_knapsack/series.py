"""Read the mail patches, and apply them strictly to text in memory.

``git apply`` exits 0 and changes nothing in a venv that lies inside a repository, and
``patch`` guesses. Here each hunk matches exactly once, or the whole series is refused.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .errors import KnapsackError


# The minor releases of PyTorch 2 that each folder of mail patches applies to.
SERIES = {"torch-2.9": range(9, 10), "torch-2.10-2.16": range(10, 17)}


@dataclass(frozen=True)
class Edit:
    """One hunk. ``before`` is None if it creates the file."""

    patch: str
    path: str
    before: str | None
    after: str


def series_for(version: str) -> Path:
    """The folder of mail patches for a torch version such as ``2.13.0+cpu``."""
    package = Path(__file__).resolve().parent
    in_wheel = package / "patches"
    root = in_wheel if in_wheel.is_dir() else package.parents[1] / "patches"
    match = re.match(r"v?2\.(\d+)(?!\d)", version)
    for name, minors in SERIES.items():
        if match and int(match[1]) in minors:
            return root / name
    known = [minor for minors in SERIES.values() for minor in minors]
    raise KnapsackError(
        f"no patch series for torch {version}: the supported releases are "
        f"2.{min(known)} to 2.{max(known)}. Install one of them, or try the newest "
        f"series by hand: torch-knapsack export DIR --torch 2.{max(known)}"
    )


def patch_files(folder: Path) -> list[Path]:
    files = sorted(folder.glob("*.patch"))
    if not files:
        raise KnapsackError(f"{folder} holds no patches; reinstall torch-knapsack")
    return files


def read_edits(folder: Path) -> list[Edit]:
    return [edit for file in patch_files(folder) for edit in parse_patch(file)]


def sides_of(hunk: list[str]) -> tuple[str, str]:
    """The text before a hunk, and after it."""
    before = "".join(line[1:] for line in hunk if line[0] in " -")
    return before, "".join(line[1:] for line in hunk if line[0] in " +")


def parse_patch(file: Path) -> list[Edit]:
    edits = []
    text = file.read_text(encoding="utf-8")
    for diff in re.split(r"^diff --git a/", text, flags=re.M)[1:]:
        header, *hunks = re.split(r"^@@ .*\n", diff, flags=re.M)
        creates = "\n--- /dev/null\n" in header
        for hunk in hunks:
            before, after = sides_of(hunk.splitlines(keepends=True))
            path = header.split()[0]
            edits.append(Edit(file.name, path, None if creates else before, after))
    return edits


def _occurrences(text: str, lines: str) -> int:
    return ("\n" + text).count("\n" + lines)


def replace_once(text: str, old: str, new: str) -> str | None:
    """None unless the whole lines ``old`` occur exactly once."""
    if _occurrences(text, old) != 1:
        return None
    return ("\n" + text).replace("\n" + old, "\n" + new)[1:]


def _patch_text(text: str | None, edits: list[Edit]) -> str:
    # Hunks that are already in (from git am, say) come out first, newest first, since
    # a pure insertion would otherwise match a second time.
    for edit in reversed(edits):
        if text and edit.before is not None:
            text = replace_once(text, edit.after, edit.before) or text
    for edit in edits:
        if edit.before is None:
            if text not in (None, edit.after):
                raise KnapsackError(
                    f"{edit.path} is in the way: {edit.patch} creates it with other "
                    "contents. Move it aside and try again. Nothing was changed."
                )
            text = edit.after
        elif text is None:
            raise KnapsackError(
                f"{edit.path} is missing. Reinstall torch. Nothing was changed."
            )
        elif (found := _occurrences(text, edit.before)) != 1:
            raise KnapsackError(
                f"{edit.path} has local edits: {edit.patch} expects the lines at "
                f"{edit.before.strip().splitlines()[0]!r} once and found them {found} "
                "times. Restore the file (reinstall torch, or git checkout), or merge "
                "the output of `torch-knapsack export` by hand. Nothing was changed."
            )
        else:
            text = replace_once(text, edit.before, edit.after)
    return text or ""


def apply_edits(
    edits: list[Edit], files: Mapping[str, bytes | None]
) -> dict[str, bytes]:
    """The new contents of ``files``. Each keeps its own line endings."""
    patched = {}
    for path, data in files.items():
        text = None if data is None else data.decode(errors="surrogateescape")
        crlf = text is not None and text.count("\r\n") * 2 > text.count("\n")
        plain = text and text.replace("\r\n", "\n")
        result = _patch_text(plain, [edit for edit in edits if edit.path == path])
        if data is not None and result == plain:
            patched[path] = data
        else:
            result = result.replace("\n", "\r\n") if crlf else result
            patched[path] = result.encode(errors="surrogateescape")
    return patched
