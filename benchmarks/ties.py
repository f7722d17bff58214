"""The measured peak under our Hirschberg solver, against ``dp`` at the same budget."""

import argparse
import statistics
from typing import Any
from unittest import mock

import torch_knapsack


torch_knapsack.activate()

import torch  # noqa: E402
from torch._functorch import partitioners  # noqa: E402

from torch_knapsack.measure import peak_bytes  # noqa: E402

from . import models  # noqa: E402
from .compiling import compiled_step  # noqa: E402


def measure(name: str, backend: str, budget: float, solver: str) -> tuple[int, float]:
    """The peak of a step, and the runtime that the knapsack's answer saves."""
    torch.manual_seed(0)
    model, batch = models.PEAK_MODELS[name]()
    solve = partitioners._optimize_runtime_with_given_memory
    values = []

    def note_value(graph: Any, memory: Any, runtimes: Any, *rest: Any) -> Any:
        answer = solve(graph, memory, runtimes, *rest)
        values.append(sum(runtimes[index] for index in answer[1]))
        return answer

    torch._dynamo.reset()
    with mock.patch.object(partitioners, solve.__name__, note_value):
        step = compiled_step(
            model.train(),
            lambda: model(**batch).loss,
            backend,
            activation_memory_budget=budget,
            activation_memory_budget_solver=solver,
        )
    # A recompile here would measure the default plan.
    with torch.compiler.set_stance("fail_on_recompile"):
        return peak_bytes(step), sum(values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(models.PEAK_MODELS)
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--budgets", nargs="+", type=float, default=(0.1, 0.2, 0.5))
    parser.add_argument("--backend", default="aot_eager")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print("| Model | Budget | dp, MiB | Ours, MiB | Ratio | Our value less dp's |")
    print("|---|---|---|---|---|---|")
    ratios = []
    for name in args.models:
        for budget in args.budgets:
            (theirs, their_value), (ours, our_value) = (
                measure(name, args.backend, budget, solver)
                for solver in ("dp", "dp_knapsack_sliding_hirschberg")
            )
            ratios.append(ours / theirs)
            print(
                f"| {name} | {budget:g} | {theirs / 2**20:.1f} | {ours / 2**20:.1f} "
                f"| {ratios[-1]:.3f} | {our_value - their_value:g} |",
                flush=True,
            )
    mean = statistics.geometric_mean(ratios)
    print(f"\nGeometric mean {mean:.3f}, highest {max(ratios):.3f}")


if __name__ == "__main__":
    main()
