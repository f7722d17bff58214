"""Automatic slicing against slicing by hand, and its peers: ``make bench-slicing``."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import torch_knapsack


torch_knapsack.activate()

import torch  # noqa: E402

from torch_knapsack.measure import peak_bytes  # noqa: E402

from .common import machine, paired_ratio, ratio_text  # noqa: E402
from .compiling import compiled_step, taking_turns  # noqa: E402
from .language_model import LanguageModel  # noqa: E402


LENGTH = 2048
LOWEST = {"activation_memory_budget_solver": "peak", "activation_memory_budget": 0.0}
UNSLICED = {**LOWEST, "activation_memory_slicing": False}


def show(label: str, step: Callable[[], None]) -> int:
    peak = peak_bytes(step)
    print(f"  {label:<48}{peak / 2**20:7.1f} MiB", flush=True)
    return peak


def peaks(backend: str) -> None:
    model, tokens = LanguageModel(), torch.randint(4096, (1, LENGTH))

    def ours(**settings: Any) -> Callable[[], None]:
        return compiled_step(model, lambda: model(tokens), backend, **settings)

    hand = compiled_step(model, lambda: model.sliced_by_hand(tokens), None)
    limit = show("Checkpointed and sliced by hand, eager", hand)
    show("The planner's lowest", ours(**LOWEST))
    at_its_peak = ours(activation_memory_peak_limit=limit)
    show("The planner, at the hand-made plan's peak", at_its_peak)
    print(
        "  Its step time over that plan's:",
        ratio_text(paired_ratio(*taking_turns([at_its_peak, hand], 9))),
    )


def peers(backend: str) -> None:
    model, tokens = LanguageModel(), torch.randint(4096, (1, LENGTH))
    show("Eager", compiled_step(model, lambda: model(tokens), None))
    show("Checkpointed, eager", compiled_step(model, lambda: model(tokens, True), None))
    if hasattr(torch.nn.functional, "linear_cross_entropy"):
        fused = compiled_step(model, lambda: model.with_fused_loss(tokens), None)
        show("Checkpointed, with F.linear_cross_entropy", fused)
    show(
        "The planner's lowest, unsliced",
        compiled_step(model, lambda: model(tokens), backend, **UNSLICED),
    )
    if backend == "inductor" and hasattr(torch._inductor.config, "auto_chunker"):
        options = {"auto_chunker.enable": True, "auto_chunker.num_chunk": 16}
        with torch._inductor.config.patch(options):
            chunked = compiled_step(model, lambda: model(tokens, True), backend)
        show("Checkpointed, with auto_chunker in 16", chunked)


def longest(backend: str) -> None:
    """Under the peak that checkpointing reaches at ``LENGTH``."""
    model = LanguageModel()

    def step_at(
        length: int, checkpointed: bool = False, **settings: Any
    ) -> Callable[[], None]:
        tokens = torch.randint(4096, (1, length))
        on = None if checkpointed else backend
        return compiled_step(model, lambda: model(tokens, checkpointed), on, **settings)

    cap = show(f"Checkpointed, {LENGTH} tokens", step_at(LENGTH, True))
    show(
        f"The planner within that, {4 * LENGTH} tokens",
        step_at(4 * LENGTH, activation_memory_peak_limit=cap),
    )


def first_call(backend: str) -> None:
    model, tokens = LanguageModel(layers=32), torch.randint(4096, (1, LENGTH))
    seconds = []
    for settings in (UNSLICED, LOWEST):
        with torch._inductor.utils.fresh_cache():
            start = time.perf_counter()
            compiled_step(model, lambda: model(tokens), backend, **settings)
            seconds.append(time.perf_counter() - start)
    print(
        f"  First call on 32 layers: {seconds[1]:.0f} s; unsliced, {seconds[0]:.0f} s"
    )


def main() -> None:
    parts = {part.__name__: part for part in (peaks, peers, longest, first_call)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--backends", nargs="+", default=["aot_eager", "inductor"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(machine())
    for backend in args.backends:
        print(backend)
        for name in args.parts:
            parts[name](backend)


if __name__ == "__main__":
    main()
