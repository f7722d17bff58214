"""Time the partitioner's stages on Llama 3 8B layers, on fake tensors."""

import argparse
import dataclasses
import functools
import time
from collections import Counter
from typing import Any
from unittest import mock

import torch_knapsack


torch_knapsack.activate()

from torch._functorch import partitioners  # noqa: E402
from torch._functorch._activation_checkpointing import peak_planner  # noqa: E402

from . import models  # noqa: E402
from .common import machine, markdown_table, with_progress  # noqa: E402
from .fake_compile import at_the_partitioner  # noqa: E402


BUDGET = 0.3


def measure(layers: int) -> list[str]:
    spent: Counter[str] = Counter()

    def timed(name: str, function: Any) -> Any:
        def wrapper(*args: Any) -> Any:
            start = time.perf_counter()
            result = function(*args)
            spent[name] += time.perf_counter() - start  # type: ignore[assignment]
            return result

        return wrapper

    def visit(joint: Any) -> None:
        stages = {
            name: timed(name, getattr(partitioners, name))
            for name in ("solve_min_cut", "dp_knapsack")
        }
        with mock.patch.multiple(partitioners, **stages):
            timed("stock", joint.copy().plan_at)(BUDGET)
        joint.settings = dataclasses.replace(
            joint.settings, budget=BUDGET, solver="peak", slicing=False
        )
        timed("peak", peak_planner.PeakPlanner(joint).choose)()

    at_the_partitioner(
        functools.partial(models.llama, layers, 4096, 14336, 32, 8, 128256, 1, 8192),
        visit,
    )
    return [
        str(layers),
        f"{spent['stock']:.1f} s",
        f"{spent['solve_min_cut'] / spent['stock']:.1%}",
        f"{spent['dp_knapsack'] / spent['stock']:.2%}",
        f"{spent['peak']:.1f} s",
        f"{spent['peak'] / spent['stock']:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", type=int, default=[8, 32, 80])
    rows = [measure(layers) for layers in with_progress(parser.parse_args().layers)]
    header = ["Layers", "Stock", "in min-cuts", "in dp", "Peak planner", "× stock"]
    print(f"{machine()}, budget {BUDGET}.\n\n{markdown_table(header, rows)}")


if __name__ == "__main__":
    main()
