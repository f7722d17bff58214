"""Time a step at the peaks that other policies reach: ``make bench-time``."""

import argparse
import contextlib
import copy
import ctypes
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch_knapsack


torch_knapsack.activate()

import torch  # noqa: E402
from torch._functorch._activation_checkpointing.peak.decision import decide_by_budget  # noqa: E402
from torch._functorch._activation_checkpointing.peak.planner import PeakPlanner  # noqa: E402
from torch._functorch._activation_checkpointing.peak.space import PlanSpace  # noqa: E402

from torch_knapsack.measure import peak_bytes  # noqa: E402

from . import models, step_time_report  # noqa: E402
from .common import paired_ratio, save_results  # noqa: E402
from .compiling import compiled_step, taking_turns  # noqa: E402
from .fake_compile import at_the_partitioner  # noqa: E402


STOCK_BUDGETS = (0.0, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7)


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Make glibc's malloc act as a caching allocator does.

    Otherwise a step faults its pages in afresh, so that a lower peak is itself faster.
    """
    mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
    mallopt(trim_threshold, 2**31 - 1)
    mallopt(mmap_max, 0)
    yield
    # What a process settles at once it has freed a large block.
    mallopt(trim_threshold, 2**26)
    mallopt(mmap_max, 2**16)


def best_stock_budget(build: Callable[[], models.Workload]) -> float:
    """The one with the lowest estimated peak. Compiling them all takes too long."""
    peaks = {}

    def visit(joint: Any) -> None:
        space = PeakPlanner(joint).space
        for budget in STOCK_BUDGETS:
            peaks[budget] = space.plan_of(decide_by_budget(joint.copy(), budget)).peak

    at_the_partitioner(build, visit)
    return min(reversed(STOCK_BUDGETS), key=peaks.__getitem__)


def measure(
    name: str, backend: str, rivals: list[str], rounds: int
) -> list[dict[str, Any]]:
    options: dict[str, Any] = {
        "checkpoint": {"blocks": {}},
        "selective": {"blocks": models.SAVING_MATMULS},
    }
    if "stock" in rivals:
        budget = best_stock_budget(models.PEAK_MODELS[name])
        options["stock"] = {"activation_memory_budget": budget}
    torch.manual_seed(0)
    original, batch = models.PEAK_MODELS[name]()
    results: list[dict[str, Any]] = []
    steps = []

    def add(policy: str, blocks: dict[str, Any] | None = None, **settings: Any) -> int:
        model = copy.deepcopy(original).train()
        if blocks is not None:
            models.checkpoint_blocks(model, **blocks)
        result = {"model": name, "backend": backend, "policy": policy, **settings}
        decide = PlanSpace.decide

        def note_estimate(space: PlanSpace, plan: Any) -> Any:
            result["estimated_slowdown"] = plan.time / space.default.time - 1
            return decide(space, plan)

        with mock.patch.object(PlanSpace, "decide", note_estimate):
            step = compiled_step(
                model, lambda: model(**batch).loss, backend, **settings
            )
        result["peak"] = peak_bytes(step)
        print(result, file=sys.stderr, flush=True)
        results.append(result)
        steps.append(step)
        return result["peak"]

    add("default")
    for rival in rivals:
        add(f"at {rival}", activation_memory_peak_limit=add(rival, **options[rival]))
    policies = [result["policy"] for result in results]
    # A recompile here would time the default plan, not the policy.
    with torch.compiler.set_stance("fail_on_recompile"):
        times = dict(zip(policies, taking_turns(steps, rounds)))
        with keeping_freed_memory():
            taking_turns(steps, 1)
            warm = taking_turns(steps, rounds)
    for result, (policy, seconds), warm_seconds in zip(results, times.items(), warm):
        result["over_default"] = paired_ratio(seconds, times["default"])
        result["over_rival"] = paired_ratio(seconds, times[policy.removeprefix("at ")])
        result["warm_over_default"] = paired_ratio(warm_seconds, warm[0])
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = list(models.PEAK_MODELS)
    parser.add_argument("--models", nargs="*", choices=names, default=names)
    parser.add_argument("--backend", default="inductor")
    rivals = list(step_time_report.RIVALS)
    parser.add_argument("--rivals", nargs="+", choices=rivals, default=rivals)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("build/bench"),
        help="the table and the plot cover all the results in this folder",
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    # Some layers of transformers set a global, which a checkpoint would refuse.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    for name in args.models:
        results = measure(name, args.backend, args.rivals, args.rounds)
        save_results(args.out, f"time-{args.backend}-{name}", results)
    step_time_report.write(args.out, args.backend)


if __name__ == "__main__":
    main()
