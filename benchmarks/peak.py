"""Measure the real peak and the step time under each policy: ``make bench-peak``."""

import argparse
import copy
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch_knapsack


torch_knapsack.activate()

import torch  # noqa: E402
from torch._functorch import config, partitioners  # noqa: E402
from torch._functorch._activation_checkpointing.graphs.sizes import Sizes  # noqa: E402
from torch._functorch._activation_checkpointing.kernels.costs import op_flops  # noqa: E402
from torch._functorch._activation_checkpointing.peak.space import PlanSpace  # noqa: E402

from torch_knapsack.measure import peak_bytes  # noqa: E402

from . import models, peak_report  # noqa: E402
from .common import save_results, with_progress  # noqa: E402


STOCK_BUDGETS = (0.0, 0.05, 0.1, 0.3, 0.5, 0.7)
PEAK_BUDGETS = (0.0, 0.1, 0.25, 0.5)
Result = dict[str, Any]


class Bench:
    """One model on one backend. The first policy sets the reference gradients."""

    def __init__(self, name: str, backend: str, device: str) -> None:
        torch.manual_seed(0)
        model, batch = models.PEAK_MODELS[name]()
        self.model = model.train().to(device)
        self.batch = {key: value.to(device) for key, value in batch.items()}
        self.backend, self.device = backend, device
        self.reference: torch.Tensor | None = None
        self.flops: list[int] = []

    def measure(
        self, blocks: dict[str, Any] | None = None, eager: bool = False, **settings: Any
    ) -> Result:
        model = copy.deepcopy(self.model)
        if blocks is not None:
            models.checkpoint_blocks(model, **blocks)
        torch._dynamo.reset()
        loss = torch.compile(
            lambda: model(**self.batch).loss,
            backend=self.backend,
            fullgraph=True,
            disable=eager,
        )
        result: Result = {}
        flops: list[int] = []
        extract, decide = partitioners._extract_fwd_bwd_modules, PlanSpace.decide

        # Counted here, since a later pass hides checkpointed attention in a wrapper.
        def count_flops(*args: Any, **kwargs: Any) -> Any:
            modules = extract(*args, **kwargs)
            for graph in (module.graph for module in modules):
                sizes = Sizes(graph)
                flops.append(sum(op_flops(node, sizes) for node in graph.nodes))
            return modules

        def note_estimate(space: PlanSpace, plan: Any) -> Any:
            result["estimate"] = space.measure(plan).peak
            result["limit"] = space.joint.settings.peak_limit or result["estimate"]
            return decide(space, plan)

        def step() -> None:
            model.zero_grad()
            loss().backward()
            if self.device != "cpu":
                torch.cuda.synchronize()

        with (
            config.patch(enable_autograd_cache=False, **settings),
            # Some layers of transformers set a global, which a checkpoint would refuse.
            torch._dynamo.config.patch(
                skip_fwd_side_effects_in_bwd_under_checkpoint=True
            ),
            mock.patch.object(partitioners, "_extract_fwd_bwd_modules", count_flops),
            mock.patch.object(PlanSpace, "decide", note_estimate),
        ):
            torch.manual_seed(1)
            step()
        if not eager:
            # The first policy is the default plan, which redoes no FLOPs.
            self.flops = self.flops or flops
            result["redone"] = (sum(flops) - sum(self.flops)) / self.flops[0]
            grads = torch.cat(
                [p.grad.flatten() for p in model.parameters() if p.grad is not None]
            )
            if self.reference is None:
                self.reference = grads
            error = (grads - self.reference).norm() / self.reference.norm()
            result["gradient_error"] = float(error)
        model.zero_grad()
        # A recompile here would measure the default plan, not the policy.
        with torch.compiler.set_stance("fail_on_recompile"):
            result["peak"] = peak_bytes(step, self.device)
        times = []
        for _ in range(3):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        return {**result, "seconds": min(times)}


def policies(bench: Bench, stock: list[float], ours: list[float]) -> Iterator[Result]:
    def run(policy: str, budget: float | None = None, **options: Any) -> Result:
        return {"policy": policy, "budget": budget, **bench.measure(**options)}

    yield run("stock", 1.0)
    yield run("eager checkpoint", blocks={}, eager=True)
    for budget in ours:
        yield run(
            "peak",
            budget,
            activation_memory_budget_solver="peak",
            activation_memory_budget=budget,
        )
    for budget in stock:
        yield (result := run("stock", budget, activation_memory_budget=budget))
        yield run("limit", budget, activation_memory_peak_limit=result["peak"])
    yield run("checkpoint", blocks={})
    yield run("selective", blocks=models.SAVING_MATMULS)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names, backends = list(models.PEAK_MODELS), ["aot_eager", "inductor"]
    parser.add_argument("--models", nargs="*", choices=names, default=names)
    parser.add_argument("--backends", nargs="+", choices=backends, default=backends)
    parser.add_argument("--stock", nargs="*", type=float, default=STOCK_BUDGETS)
    parser.add_argument("--ours", nargs="+", type=float, default=PEAK_BUDGETS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("build/bench"),
        help="the tables and plots cover all the results in this folder",
    )
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    for backend, name in with_progress(
        [(b, m) for b in args.backends for m in args.models]
    ):
        results = []
        for result in policies(
            Bench(name, backend, args.device), args.stock, args.ours
        ):
            results.append({"model": name, "backend": backend, **result})
            save_results(args.out, f"peak-{backend}-{name}", results)
    return peak_report.write(args.out)


if __name__ == "__main__":
    sys.exit(main())
