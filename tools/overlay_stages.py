"""A file of the overlay as it stands part of the way through the series.

The overlay holds each file's final text. A patch that ``Extends`` a file which an
earlier patch adds owns the lines that match its pattern, so no line is written twice.
"""

import difflib
import re


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _statement_end(lines: list[str], start: int) -> int:
    """Past all that is nested in ``lines[start]``, and its closing bracket."""
    depth, end = _indent(lines[start]), start + 1
    for number in range(start + 1, len(lines)):
        line = lines[number]
        if not line.strip():
            continue
        closes = _indent(line) == depth and line.lstrip()[0] in ")]}"
        if _indent(line) <= depth and not closes:
            break
        end = number + 1
    return end


def without(lines: list[str], pattern: str) -> list[str]:
    """``lines`` less those that match, each with the block or bracket that it opens."""
    kept: list[str] = []
    number = 0
    while number < len(lines):
        if not re.search(pattern, lines[number]):
            kept.append(lines[number])
            number += 1
            continue
        number = _statement_end(lines, number)
        while kept[-1].lstrip().startswith(("@", "#")):
            kept.pop()
        # What stood between blank lines takes the ones before it along.
        while not kept[-1].strip() and not "".join(lines[number : number + 1]).strip():
            kept.pop()
    return kept


def unified_hunks(before: list[str], after: list[str]) -> list[str]:
    """A unified diff with no header. Both sides of each hunk match only once."""
    texts = {"-": "\n" + "".join(before), "+": "\n" + "".join(after)}
    for context in range(3, len(after) + 4):
        diff = list(difflib.unified_diff(before, after, n=context))[2:]
        bodies = re.split(r"^@@ .*\n", "".join(diff), flags=re.M)[1:]
        if all(
            text.count("\n" + "".join(s[1:] for s in lines if s[0] in (" ", sign))) == 1
            for lines in (body.splitlines(keepends=True) for body in bodies)
            for sign, text in texts.items()
        ):
            break
    return diff
