"""Steps that fit only by moving tensors off the device: ``make bench-moves``.

Each script of ``full_tunes.py`` runs under ``run --limit``, and a cap of that size.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .common import markdown_table
from .full_tunes import small_llama, smollm2, wide_model
from .steps import simulated, train


MIB = 2**20


class Work(NamedTuple):
    script: str
    device: str
    steps: int
    limit: Callable[[], float]
    backend: str | None = None


@functools.cache
def unlimited(script: str, device: str, steps: int, *options: str) -> dict[str, Any]:
    return train(
        script, "--device", device, "--steps", str(steps), "--digest", *options
    )


def times_the_parameters(times: float, build: Callable[[], Any]) -> Callable[[], float]:
    return lambda: times * sum(p.nbytes for p in build().parameters())


WORK = {
    **{
        f"state-{times}": Work(
            "mostly_state", "sim", 10, times_the_parameters(times, wide_model)
        )
        for times in (4.5, 3.3, 2.4)
    },
    **{
        name: Work(name, "sim", 6, times_the_parameters(0.4, build), "none")
        for build, names in (
            (small_llama, ("llama_lora", "llama_adamw", "llama_lion")),
            (smollm2, ("smollm2_lora", "smollm2_adamw")),
        )
        for name in names
    },
    "distilgpt2": Work("distilgpt2", "cpu", 4, lambda: 1100 * MIB),
    "smollm2": Work(
        "smollm2_sft",
        "cpu",
        4,
        lambda: 0.7 * max(unlimited("smollm2_sft", "cpu", 4)["peaks"]),
    ),
}


def measure(name: str) -> list[str]:
    script, device, steps, limit_of, backend = WORK[name]
    limit, free = int(limit_of()), unlimited(script, device, steps)
    options = "--device", device, "--steps", str(steps), "--digest"
    result = train(script, *options, limit=limit, backend=backend)
    print(name, *result.get("said", [result.get("failure")]), sep="\n", file=sys.stderr)
    cells = [name, *(f"{size / MIB:.1f}" for size in (max(free["peaks"]), limit))]
    if "failure" in result:
        return [*cells, "failed", *[""] * 4]
    drift = max(abs(a / b - 1) for a, b in zip(result["losses"], free["losses"]))
    return [
        *cells,
        f"{max(result['peaks']) / MIB:.1f}",
        f"{result['copied'][-1] / MIB:.1f}" if device == "sim" else "",
        "the same" if result["digests"] == free["digests"] else "differ",
        f"{drift:.0e}",
        simulated(result, unlimited(script, device, steps, "--checkpoint"))
        if device == "sim"
        else "",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    rows = list(map(measure, parser.parse_args().work))
    header = ["Work", "No limit, MiB", "Limit", "Peak", "Sent in the last step"]
    header += [
        "Parameters' bits",
        "Losses differ by",
        "Simulated step, and / checkpointing's",
    ]
    print(markdown_table(header, rows))
    return any("failed" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
