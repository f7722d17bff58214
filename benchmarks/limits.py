"""Measure how well a limit holds on many architectures: ``make bench-limits``."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch_knapsack


torch_knapsack.activate()

import torch  # noqa: E402
from torch._functorch import config  # noqa: E402

from torch_knapsack.measure import peak_bytes  # noqa: E402

from . import architectures  # noqa: E402
from .common import markdown_table, save_results  # noqa: E402
from .compiling import lowest_limit  # noqa: E402


def measure(build: Callable[[], architectures.Net], backend: str) -> dict[str, Any]:
    torch.manual_seed(0)
    net = build()

    def peak(forward: Callable[[], Any]) -> int:
        forward().backward()
        net.zero_grad()
        found = peak_bytes(lambda: forward().backward())
        net.zero_grad()
        return found

    def compiled() -> Any:
        torch._dynamo.reset()
        return torch.compile(net, backend=backend, fullgraph=True)

    lowest = lowest_limit(compiled())
    result = {"checkpointed": peak(lambda: net(checkpointed=True)), "lowest": lowest}
    midway = result["midway"] = (lowest + max(peak(net), lowest)) // 2
    for name, limit in (("at lowest", lowest), ("at midway", midway)):
        with config.patch(activation_memory_peak_limit=limit):
            result[name] = peak(compiled())
    return {"model": build.__name__, "backend": backend, **result}


def row(result: dict[str, Any]) -> list[str]:
    ratios = (
        result["at lowest"] / result["lowest"],
        result["at midway"] / result["midway"],
        result["lowest"] / result["checkpointed"],
    )
    size = f"{result['lowest'] / 2**20:.1f}"
    return [result["model"], result["backend"], size, *(f"{r:.3f}" for r in ratios)]


def main() -> int:
    builders = {b.__name__: b for b in architectures.TUNED_ON + architectures.HELD_OUT}
    groups = {"tuned": architectures.TUNED_ON, "held-out": architectures.HELD_OUT}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=[*builders, *groups], default=groups
    )
    parser.add_argument("--backends", nargs="+", default=["aot_eager", "inductor"])
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    config.enable_autograd_cache = False
    torch._dynamo.config.allow_rnn = True
    results = []
    for backend in args.backends:
        for name in args.models:
            for build in groups.get(name) or [builders[name]]:
                results.append(measure(build, backend))
                print(*row(results[-1]), file=sys.stderr, flush=True)
                save_results(args.out, "limits", results)
    header = ["Model", "Backend", "Lowest limit, MiB", "Peak / lowest limit"]
    header += ["Peak / midway limit", "Lowest limit / checkpointing"]
    print(markdown_table(header, list(map(row, results))))
    return 0


if __name__ == "__main__":
    sys.exit(main())
