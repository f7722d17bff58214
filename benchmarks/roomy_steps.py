"""Time settled steps under a limit that eager mode fits, against no limit at all.

``python -m benchmarks.roomy_steps``. The two take turns, each in its own process.
"""

import argparse
import statistics
import sys
from typing import Any

from .common import markdown_table
from .steps import train, TUTORIALS


def _settled(result: dict[str, Any]) -> float:
    if "failure" in result:
        sys.exit(result["failure"])
    seconds = result["seconds"]
    return statistics.median(seconds[len(seconds) // 2 :])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    eager_scripts = [name for name in TUTORIALS if "compiled" not in name]
    parser.add_argument("--scripts", nargs="+", default=eager_scripts)
    parser.add_argument("--factor", type=float, default=2, help="× eager mode's peak")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "sim"], default="cpu")
    args, rows = parser.parse_args(), []
    options = "--steps", "24", "--device", args.device
    for script in args.scripts:
        ratios = []
        for _ in range(args.rounds):
            free = train(script, *options)
            limit = int(args.factor * max(free["peaks"]))
            limited = train(script, *options, limit=limit)
            ratios.append(_settled(limited) / _settled(free))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        share = f"{limited['peaks'][-2] / free['peaks'][-2]:.2f}"
        rows.append([script, f"{statistics.median(ratios):.2f} ({spread})", share])
        print(*rows[-1], file=sys.stderr, flush=True)
    print(markdown_table(["Script", "Time / eager", "Settled peak / eager"], rows))


if __name__ == "__main__":
    main()
