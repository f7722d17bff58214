"""Time the planner against stock's budget, on Llama 3 8B layers, on fake tensors."""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch_knapsack


torch_knapsack.activate()

from torch._functorch import config  # noqa: E402
from torch._functorch._activation_checkpointing.peak.decision import decide_by_budget  # noqa: E402
from torch._functorch._activation_checkpointing.peak.planner import PeakPlanner  # noqa: E402

from . import models  # noqa: E402
from .common import machine, markdown_table, paired_ratio, ratio_text, with_progress  # noqa: E402
from .compiling import taking_turns  # noqa: E402
from .fake_compile import at_the_partitioner  # noqa: E402


BUDGET = 0.3


def measure(layers: int, rounds: int) -> list[str]:
    times: list[list[float]] = []

    def visit(joint: Any) -> None:
        def planning(slicing: bool | None) -> Callable[[], object]:
            copies = [joint.copy() for _ in range(rounds)]
            if slicing is None:
                return lambda: decide_by_budget(copies.pop(), BUDGET)
            for copy in copies:
                copy.settings = joint.settings._replace(budget=BUDGET, solver="peak")

            def plan() -> object:
                with config.patch(activation_memory_slicing=slicing):
                    return PeakPlanner(copies.pop()).choose()

            return plan

        rivals = planning(None), planning(False), planning(True)
        times.extend(taking_turns(rivals, rounds))

    at_the_partitioner(
        functools.partial(models.llama, layers, 4096, 14336, 32, 8, 128256, 1, 8192),
        visit,
    )
    stock, *ours = times
    ratios = (ratio_text(paired_ratio(seconds, stock)) for seconds in ours)
    return [str(layers), f"{statistics.median(stock):.1f} s", *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", type=int, default=[32, 80])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = [measure(layers, args.rounds) for layers in with_progress(args.layers)]
    header = ["Layers", "Stock", "× stock, unsliced", "× stock, with slicing"]
    print(f"{machine()}, budget {BUDGET}.\n\n{markdown_table(header, rows)}")


if __name__ == "__main__":
    main()
