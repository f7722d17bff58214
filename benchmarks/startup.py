"""The time that a limit adds until a run has settled: ``make bench-startup``.

The script is the ``Trainer`` of ``training.py``, whose batches vary in length. Each run
is a process of its own under a hard cap, and the rivals take turns. What a run adds is
its CPU time from ``train()`` to its last step, less that of the same in eager mode.
"""

import argparse
import os
import statistics
import sys
import tempfile
from typing import Any, NamedTuple

from .common import machine, markdown_table, paired_ratio, ratio_text, with_progress
from .steps import train


class Rival(NamedTuple):
    layers: int
    compiles: bool = False
    has_limit: bool = False
    # Whether the same run has just filled the caches.
    is_restart: bool = False


def run(rival: Rival, backend: str, limit: int) -> dict[str, Any]:
    options = ["--layers", str(rival.layers), "--backend", backend]
    options += [] if rival.compiles else ["--eager"]
    result = train("trainer", *options, limit=limit if rival.has_limit else None)
    is_planned = rival.has_limit and rival.compiles
    if "failure" in result or (is_planned and result["redone"] == "-"):
        sys.exit(f"{rival} has not settled:\n{result}")
    return result


STOCK = Rival(4, compiles=True)
EAGER, WHOLE = Rival(4, has_limit=True), STOCK._replace(has_limit=True)
RATIOS = {
    "Not compiled, against stock's compile": (EAGER, STOCK),
    "The same on 32 layers": (EAGER._replace(layers=32), STOCK._replace(layers=32)),
    "Compiled whole, against stock's compile": (WHOLE, STOCK),
    "A restart, compiled whole": (WHOLE._replace(is_restart=True), WHOLE),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--backend", default="aot_eager")
    args = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "1"
    rivals = {rival for pair in RATIOS.values() for rival in pair}
    rivals |= {Rival(rival.layers) for rival in rivals}
    times: dict[Rival, list[float]] = {rival: [] for rival in sorted(rivals)}
    limits = {}  # as in ``steps.py``
    for layers in {rival.layers for rival in rivals}:
        options = "--checkpoint", "--layers", str(layers)
        limits[layers] = int(1.1 * max(train("trainer", *options)["peaks"]))
    for _ in with_progress(range(args.rounds)):
        with tempfile.TemporaryDirectory() as folder:
            for rival in times:  # a restart sorts right after its first run
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/{hash(rival[:3])}"
                result = run(rival, args.backend, limits[rival.layers])
                times[rival].append(result["total_seconds"])

    def added(rival: Rival) -> list[float]:
        return [a - b for a, b in zip(times[rival], times[Rival(rival.layers)])]

    rows = [
        [
            name,
            *(f"{statistics.median(added(rival)):.1f} s" for rival in pair),
            ratio_text(paired_ratio(*map(added, pair))),
        ]
        for name, pair in RATIOS.items()
    ]
    print(
        f"{machine()}\n\n{markdown_table(['Work', 'Adds', 'Against', 'Ratio'], rows)}"
    )


if __name__ == "__main__":
    main()
