"""Read the JSON reports of a patched torch. docs/explain.md has the format."""

import json
import unicodedata
from pathlib import Path
from typing import Any

from .errors import KnapsackError


FORMAT_VERSION = 1
Report = dict[str, Any]
_COMMON_FIELDS: Report = {
    "kind": str,
    "graph": str,
    "rank": int,
    "created": (int, float),
}


def load_report(file: Path) -> Report:
    try:
        report = json.loads(file.read_bytes())
        newer = report["format_version"] > FORMAT_VERSION
        complete = all(isinstance(report.get(k), t) for k, t in _COMMON_FIELDS.items())
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise KnapsackError(f"{file} is not a memory report: {error!r}") from error
    if newer:
        raise KnapsackError(
            f"{file} has format {report['format_version']}, from a newer "
            "torch-knapsack. Upgrade torch-knapsack."
        )
    if not complete:
        raise KnapsackError(f"{file} is not a memory report: fields are missing")
    return report


def printable(text: str) -> str:
    """``text`` with control characters spelt out, so that none acts on a terminal."""
    return "".join(
        ascii(char)[1:-1]
        if unicodedata.category(char) in ("Cc", "Cf", "Cs", "Zl", "Zp")
        else char
        for char in text
    )


def unit_for(size: float) -> tuple[str, int]:
    for name, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return name, scale
    return "B", 1


def size_text(size: int) -> str:
    name, scale = unit_for(size)
    return f"{size / scale:.1f} {name}" if scale > 1 else f"{size} B"
