"""Steps that fit only by moving tensors off the device: ``make bench-moves``.

Each script of ``full_tunes.py`` runs under ``run --limit``, and a cap of that size.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .common import markdown_table
from .full_tunes import wide_model
from .steps import train


MIB = 2**20


class Work(NamedTuple):
    script: str
    device: str
    steps: int
    limit: Callable[[], float]


@functools.cache
def unlimited(script: str, device: str, steps: int, *options: str) -> dict[str, Any]:
    return train(
        script, "--device", device, "--steps", str(steps), "--digest", *options
    )


def times_the_parameters(times: float) -> Work:
    def limit() -> float:
        return times * sum(p.nbytes for p in wide_model().parameters())

    return Work("mostly_state", "sim", 10, limit)


WORK = {
    **{f"state-{times}": times_the_parameters(times) for times in (4.5, 3.3, 2.4)},
    "distilgpt2": Work("distilgpt2", "cpu", 4, lambda: 1100 * MIB),
    "smollm2": Work(
        "smollm2_sft",
        "cpu",
        4,
        lambda: 0.7 * max(unlimited("smollm2_sft", "cpu", 4)["peaks"]),
    ),
    "long-context": Work(
        "llama_14336",
        "cpu",
        3,
        lambda: max(unlimited("llama_2048", "cpu", 3, "--checkpoint")["peaks"]),
    ),
}


def measure(name: str) -> list[str]:
    script, device, steps, limit_of = WORK[name]
    limit, free = int(limit_of()), unlimited(script, device, steps)
    options = "--device", device, "--steps", str(steps), "--digest"
    result = train(script, *options, limit=limit)
    print(name, *result.get("said", [result.get("failure")]), sep="\n", file=sys.stderr)
    cells = [name, *(f"{size / MIB:.1f}" for size in (max(free["peaks"]), limit))]
    if "failure" in result:
        return [*cells, "failed", "", "", ""]
    drift = max(abs(a / b - 1) for a, b in zip(result["losses"], free["losses"]))
    return [
        *cells,
        f"{max(result['peaks']) / MIB:.1f}",
        f"{result['copied'][-1] / MIB:.1f}" if device == "sim" else "",
        "the same" if result["digests"] == free["digests"] else "differ",
        f"{drift:.0e}",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    rows = list(map(measure, parser.parse_args().work))
    header = ["Work", "No limit, MiB", "Limit", "Peak", "Sent in the last step"]
    print(markdown_table([*header, "Parameters' bits", "Losses differ by"], rows))
    return any("failed" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
