"""Recomputing with no compiler, against per-block checkpointing: ``make bench-eager``.

Each run is a process of its own, and its memory is counted from outside the product.
"""

import argparse
import functools
import logging
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch_knapsack


torch_knapsack.activate()

import torch  # noqa: E402
from torch import nn, Tensor  # noqa: E402
from torch._functorch import config  # noqa: E402

from . import architectures  # noqa: E402
from .architectures import Block, Net  # noqa: E402
from .common import markdown_table, paired_ratio, ratio_text  # noqa: E402
from .devices import sim  # noqa: E402
from .devices.isolated import Device, run_isolated  # noqa: E402


def routed_mixture() -> Net:
    def run(x: Tensor, norm: Any, router: Any, *experts: Any) -> Tensor:
        rows, result = norm(x), torch.zeros_like(x)
        shares, chosen = router(rows).softmax(-1).topk(2)
        for index, expert in enumerate(experts):
            own, rank = torch.where(chosen == index)
            if len(own):
                result.index_add_(0, own, expert(rows[own]) * shares[own, rank, None])
        return x + result

    def block() -> nn.Module:
        experts = (
            nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))
            for _ in range(4)
        )
        return Block(run, nn.LayerNorm(128), nn.Linear(128, 4), *experts)

    return Net(torch.randn(1024, 128), [block() for _ in range(8)])


def _slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def critic_with_a_penalty() -> Net:
    def block() -> nn.Module:
        layers = nn.Conv2d(16, 16, 3, 1, 1), nn.GroupNorm(4, 16), nn.LeakyReLU(0.2)
        return Block(lambda x, inner: x + inner(x), nn.Sequential(*layers))

    def loss(y: Tensor) -> Tensor:
        return y.mean() + (_slope(y, net.x).flatten(1).norm(dim=1) - 1).square().mean()

    net = Net(torch.randn(8, 16, 32, 32), [block() for _ in range(6)], loss)
    net.x.requires_grad_()
    return net


def physics_informed() -> Net:
    def loss(y: Tensor) -> Tensor:
        curvature = _slope(_slope(y[:, 0], net.x)[:, 0], net.x)[:, 0]
        return (curvature + y[:, 0]).square().mean()

    def block(width: int) -> nn.Module:
        return nn.Sequential(
            nn.Linear(width, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
        )

    net = Net(torch.randn(2048, 2), [block(width) for width in (2, 64, 64, 64)], loss)
    net.x.requires_grad_()
    return net


def tiny_ops() -> Net:
    def block() -> nn.Module:
        layers = nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)
        return Block(lambda x, inner: x + inner(x), nn.Sequential(*layers))

    return Net(torch.randn(256, 16), [block() for _ in range(32)])


MODELS = {
    build.__name__: build
    for build in (
        *(*architectures.TUNED_ON, *architectures.HELD_OUT),
        *(routed_mixture, critic_with_a_penalty, physics_informed),
    )
}


class Run(NamedTuple):
    # Of all its steps, with the parameters.
    peak: int
    # Of a settled step: the host's, and the simulated device's.
    seconds: float
    simulated: float
    bits: int


def _train(
    build: Callable[[], Net], steps: int, rival: dict[str, Any], device: Device
) -> Run:
    """``rival`` has the config's settings, and ``checkpointed``."""
    logging.getLogger("torch._functorch").setLevel(logging.ERROR)
    is_checkpointed = (settings := dict(rival)).pop("checkpointed", False)
    if isinstance(limit := settings.get("step_memory_limit"), int):
        device.resize(limit)
    with config.patch(settings):  # type: ignore[attr-defined]
        torch.manual_seed(0)
        net = build().to(device.name)
        net.x = net.x.to(device.name)
        optimizer, seconds = torch.optim.SGD(net.parameters(), 0.01), []
        peak, simulated = device.take_peak(), 0.0
        for _ in range(steps):
            start = time.process_time()
            net(checkpointed=is_checkpointed).backward()
            optimizer.step()
            optimizer.zero_grad()
            seconds.append(time.process_time() - start)
            if device.name == "sim":
                counts = sim.take_counts()
                peak, simulated = max(peak, counts.peak), counts.seconds
        peak = max(peak, device.take_peak())
        bits = hash(tuple(x for p in net.parameters() for x in p.flatten().tolist()))
    return Run(peak, statistics.median(seconds[steps // 2 :]), simulated, bits)


def train(build: Callable[[], Net], device: str, steps: int = 3, **rival: Any) -> Run:
    return run_isolated(functools.partial(_train, build, steps, rival), device)


def lowest_peaks(names: list[str]) -> str:
    rows = []
    for name in names:
        run = functools.partial(train, MODELS[name], "cpu")
        eager, rival = run(), run(checkpointed=True)
        ours = run(step_memory_offload=False, step_memory_limit="lowest")
        # Under any dispatch mode, some backwards take a formula with more temporaries.
        watched = run(checkpointed=True, step_memory_limit=2**40)
        sizes = (f"{result.peak / 2**20:.2f}" for result in (eager, rival, ours))
        ratios = (f"{ours.peak / other.peak:.3f}" for other in (rival, watched))
        bits = "the same" if ours.bits == eager.bits else "differ"
        rows.append([name, *sizes, *ratios, bits])
        print(*rows[-1], file=sys.stderr, flush=True)
    header = ["Model", "Eager, MiB", "Checkpointed", "Lowest, with moves off"]
    header += ["× checkpointing", "× checkpointing under a mode", "Bits against eager"]
    return markdown_table(header, rows)


def mixture_times() -> str:
    run = functools.partial(train, routed_mixture, "sim", 4)
    rival, rows = run(checkpointed=True), []
    for may_move in (True, False):
        ours = run(step_memory_offload=may_move, step_memory_limit=rival.peak)
        ratios = ours.peak / rival.peak, ours.simulated / rival.simulated
        rows.append(["on" if may_move else "off", *(f"{r:.2f}" for r in ratios)])
    return markdown_table(["Moves", "Peak / checkpointing's", "Simulated time"], rows)


def host_times(rounds: int) -> str:
    rows = []
    for device in ("cpu", "sim"):
        run = functools.partial(train, tiny_ops, device, 24)
        tight, ample = run(checkpointed=True).peak, 4 * run().peak
        rivals: list[dict[str, Any]] = [
            *({"step_memory_limit": int(1.1 * tight)}, {"checkpointed": True}),
            *({"step_memory_limit": ample}, {}),
        ]
        turns = [[run(**rival).seconds for rival in rivals] for _ in range(rounds)]
        times = list(map(list, zip(*turns)))
        ratios = paired_ratio(*times[:2]), paired_ratio(*times[2:])
        rows.append([device, *map(ratio_text, ratios)])
    header = [
        "Host time on",
        "Near checkpointing's peak, over its",
        "With room, over eager's",
    ]
    return markdown_table(header, rows)


def main() -> None:
    parts = "peaks", "mixture", "host"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    tables: dict[str, Callable[[], str]] = {
        "peaks": functools.partial(lowest_peaks, args.models),
        "mixture": mixture_times,
        "host": functools.partial(host_times, args.rounds),
    }
    for part in args.parts:
        print(tables[part](), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
