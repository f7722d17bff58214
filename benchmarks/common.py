"""What the benchmarks share: progress, tables, and a note of the machine."""

import json
import operator
import platform
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar


T = TypeVar("T")
FORMAT_VERSION = 1


def with_progress(jobs: Sequence[T]) -> Iterator[T]:
    start = time.monotonic()
    end = "\r" if sys.stderr.isatty() else "\n"
    for number, job in enumerate(jobs, 1):
        line = f"[{number}/{len(jobs)}, {time.monotonic() - start:.0f} s] {job}"
        print(f"{line:<79.79}", end=end, file=sys.stderr, flush=True)
        yield job
    print(file=sys.stderr)


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def paired_ratio(ours: list[float], theirs: list[float]) -> tuple[float, float, float]:
    """The median and the quartiles of our time over theirs, round by round."""
    ratios = list(map(operator.truediv, ours, theirs))
    low, median, high = statistics.quantiles(ratios) if ratios[1:] else 3 * ratios
    return median, low, high


def ratio_text(ratio: Sequence[float], digits: int = 2) -> str:
    """A median, with its quartiles."""
    return "{} ({} to {})".format(*(f"{value:.{digits}f}" for value in ratio))


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.split(":")[1].strip() for line in lines if "model name" in line]
    return (
        f"{names[0] if names else platform.processor()}, {platform.system()}, "
        f"Python {platform.python_version()}, torch {version('torch')}"
    )


def save_results(folder: Path, name: str, results: list[dict[str, Any]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    document = {
        "format_version": FORMAT_VERSION,
        "machine": machine(),
        "results": results,
    }
    (folder / f"{name}.json").write_text(json.dumps(document, indent=1))
