"""Check gradients, peaks and step times on a real GPU: ``make check-cuda``.

It needs only the installed torch. ``--device cpu`` tries out the check itself.
"""

import argparse
import gc
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch_knapsack


torch_knapsack.activate()

import torch  # noqa: E402
from torch._functorch import config  # noqa: E402
from torch._functorch._activation_checkpointing.step.census import take_census  # noqa: E402

from torch_knapsack.measure import peak_bytes  # noqa: E402

from . import architectures  # noqa: E402
from .common import markdown_table, ratio_text  # noqa: E402
from .compiling import compiled_step, lowest_limit, paired_ratio, taking_turns  # noqa: E402
from .language_model import LanguageModel  # noqa: E402


MOST_OVER_THE_LIMIT = 1.02
Workload = tuple[torch.nn.Module, Callable[[], Any]]


def llama(device: str) -> Workload:
    width, length = (32, 256) if device == "cpu" else (512, 4096)
    model = LanguageModel(2, width, 32 * width, heads=8, kv_heads=2).bfloat16()
    tokens = torch.randint(32 * width, (2, length))
    return model, lambda: model(tokens)


def small(build: Callable[[], architectures.Net]) -> Callable[[str], Workload]:
    return lambda device: (net := build(), net)


WORKLOADS = {
    "llama": llama,
    "convolutions": small(architectures.depthwise_convolutions),
    "dropout": small(architectures.attention_written_out),
}


def check_graph(name: str, backend: str, device: str) -> tuple[list[str], bool]:
    """At the lowest limit, against the default plan."""
    with torch.device(device):
        model, loss = WORKLOADS[name](device)
    limit = lowest_limit(torch.compile(lambda: loss(), backend=backend))
    gradients: list[torch.Tensor] = []

    def synchronized(step: Callable[[], None]) -> Callable[[], None]:
        return lambda: (step(), torch.get_device_module(device).synchronize())[0]  # type: ignore[func-returns-value]

    def keep() -> None:
        parts = [
            p.grad.flatten().float() for p in model.parameters() if p.grad is not None
        ]
        gradients.append(torch.cat(parts))
        type(model).zero_grad(model)

    steps = []
    for settings in ({}, {"activation_memory_peak_limit": limit}):
        steps.append(compiled_step(model, loss, backend, **settings))
        model.zero_grad = keep  # type: ignore[assignment, method-assign]
        torch.manual_seed(0)
        steps[-1]()
        del model.zero_grad
    error = float((gradients[1] - gradients[0]).norm() / gradients[0].norm())
    default, peak = (peak_bytes(step, device) for step in steps)
    time = paired_ratio(
        *taking_turns([synchronized(steps[1]), synchronized(steps[0])], 9, perf_counter)
    )
    # Matmuls in bfloat16 or TF32 round differently once they are sliced or reordered.
    passed = error < 2e-2 and peak <= MOST_OVER_THE_LIMIT * limit
    cells = [
        f"{error:.0e}",
        f"{peak / limit:.3f}",
        f"{peak / default:.2f}",
        ratio_text(time),
    ]
    return [name, backend, *cells], passed


def check_step(backend: str, device: str) -> tuple[list[str], bool]:
    """Layers compiled one by one, under a step limit of 0.8 of their own peak."""

    def train(limit: int | None) -> tuple[int, float]:
        torch._dynamo.reset()
        torch.manual_seed(0)
        with torch.device(device):
            model, tokens = LanguageModel(6, 64, 64), torch.randint(64, (8, 256))
        for layer in model.layers:
            layer.compile(backend=backend)
        optimizer, losses = torch.optim.AdamW(model.parameters()), []

        def step() -> None:
            losses.append(model(tokens))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()

        with config.patch(step_memory_limit=limit):
            for _ in range(4):
                step()
            gc.collect()
            held = (
                take_census(device).total
                if device == "cpu"
                else torch.cuda.memory_allocated()
            )
            return held + peak_bytes(step, device), losses[-1].item()

    default, want = train(None)
    peak, got = train(limit := int(0.8 * default))
    error = abs(got / want - 1)
    cells = [f"{error:.0e}", f"{peak / limit:.3f}", f"{peak / default:.2f}", "-"]
    return ["step limit", backend, *cells], error < 1e-3 and peak <= limit


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--backends", nargs="+", default=["aot_eager", "inductor"])
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        sys.exit("check-cuda needs a GPU, and this torch sees none")
    rows = []
    for backend in args.backends:
        checks = [check_graph(name, backend, args.device) for name in WORKLOADS]
        for cells, passed in (*checks, check_step(backend, args.device)):
            rows.append([*cells, "ok" if passed else "FAILED"])
    header = ["Check", "Backend", "Error", "Peak / limit", "Peak / default's"]
    print(markdown_table([*header, "Time / default's", "Result"], rows))
    return any(row[-1] != "ok" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
