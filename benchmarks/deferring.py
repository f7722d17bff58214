"""Slicing with no compiler, against slicing by hand and by the compiler.

Run it with ``make bench-deferring``. Each run is a process of its own.
"""

import argparse
import functools
import logging
import statistics
import sys
from typing import Any, NamedTuple

import torch_knapsack


torch_knapsack.activate()

import torch  # noqa: E402
from torch._functorch import config  # noqa: E402
from torch._functorch._activation_checkpointing.memory.ledger import Ledger  # noqa: E402

from torch_knapsack import auto  # noqa: E402

from . import architectures  # noqa: E402
from .common import markdown_table  # noqa: E402
from .compiling import lowest_limit  # noqa: E402
from .devices import sim  # noqa: E402
from .devices.isolated import Device, run_isolated  # noqa: E402
from .language_model import LanguageModel  # noqa: E402


LENGTH, MIB = 2048, 2**20
MODELS = {b.__name__: b for b in architectures.TUNED_ON + architectures.HELD_OUT}


class Run(NamedTuple):
    peak: int
    # Of the last step.
    seconds: float
    loss: float
    # The bytes of the largest tensor, on the device or the host. 0 with no limit.
    largest: int


def _limit(limit: int | str, **settings: Any) -> None:
    logging.getLogger("torch._functorch").setLevel(logging.ERROR)
    for name, value in {**settings, "step_memory_limit": limit}.items():
        setattr(config, name, value)
    auto.install()


def _long_context(length: int, way: int | str, steps: int, device: Device) -> Run:
    """``way`` is a limit, "checkpointed" or "by hand"."""
    sizes, count = [0], Ledger.count
    if isinstance(way, int):
        device.resize(way)
        _limit(way)

        def counting(ledger: Ledger, page: Any, sign: int) -> None:
            sizes[0] = max(sizes[0], page.size)
            count(ledger, page, sign)

        Ledger.count = counting  # type: ignore[method-assign, assignment]
    torch.manual_seed(0)
    model, peak, losses = LanguageModel().to("sim"), 0, []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        tokens = torch.randint(4096, (1, length)).to("sim")
        if way == "by hand":
            loss = model.sliced_by_hand(tokens)
        else:
            loss = model(tokens, way == "checkpointed")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        peak = max(peak, (counts := sim.take_counts()).peak)
    return Run(peak, counts.seconds, losses[0], sizes[0])


def long_contexts(factors: list[int], steps: int) -> str:
    def run(length: int, way: int | str, steps: int = 1) -> Run:
        return run_isolated(functools.partial(_long_context, length, way, steps), "sim")

    limit, rows = run(LENGTH, "checkpointed").peak, []
    for length in (factor * LENGTH for factor in factors):
        ours, rival = run(length, limit, steps), run(length, "by hand")
        sizes = limit, ours.peak, ours.largest, length * 448 * 4, rival.peak
        rows.append([str(length), *(f"{size / MIB:.1f}" for size in sizes)])
        rows[-1] += [f"{ours.seconds / rival.seconds:.2f}"]
        rows[-1] += [f"{abs(ours.loss / rival.loss - 1):.0e}"]
        print(*rows[-1], file=sys.stderr, flush=True)
    header = ["Tokens", "Limit, MiB", "Peak", "Largest tensor", "A hidden layer"]
    header += ["By hand, no limit", "Simulated time / by hand", "Losses differ by"]
    return markdown_table(header, rows)


def _lowest_peak(name: str, way: str, device: Device) -> int:
    """Of a forward and a backward, over what the model and its input take."""
    torch.manual_seed(0)
    run: Any = (net := MODELS[name]())
    if way == "compiled":
        torch._dynamo.config.allow_rnn = True
        run = torch.compile(net, backend="aot_eager", fullgraph=True)
        config.activation_memory_peak_limit = lowest_limit(run)  # type: ignore[attr-defined]
        torch._dynamo.reset()
    elif way == "deferred":
        _limit("lowest", step_memory_offload=False)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    for _ in range(3):
        device.take_peak()
        before = device.take_peak()
        (net(checkpointed=True) if way == "checkpointed" else run()).backward()
        peak = device.take_peak() - before
        optimizer.step()
        optimizer.zero_grad()
    return peak


def lowest_peaks(names: list[str]) -> str:
    rows, ratios = [], []
    for name in names:
        rival, *peaks = (
            run_isolated(functools.partial(_lowest_peak, name, way), "cpu")
            for way in ("checkpointed", "compiled", "deferred")
        )
        ratios.append([peak / rival for peak in peaks])
        rows.append([name, *(f"{ratio:.2f}" for ratio in ratios[-1])])
        print(*rows[-1], file=sys.stderr, flush=True)
    means = (statistics.geometric_mean(column) for column in zip(*ratios))
    rows.append(["Geometric mean", *(f"{mean:.2f}" for mean in means)])
    header = ["Lowest peak / checkpointing's", "Compiled", "Not compiled, moves off"]
    return markdown_table(header, rows)


def main() -> None:
    parts = "peaks", "context"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--factors", nargs="+", type=int, default=[4, 16])
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()
    if "peaks" in args.parts:
        print(lowest_peaks(args.models), end="\n\n", flush=True)
    if "context" in args.parts:
        print(long_contexts(args.factors, args.steps))


if __name__ == "__main__":
    main()
