"""Training loops in which things change at random steps: ``make bench-long-runs``.

Each runs on a device whose size is its limit. It has to finish with the losses of eager
mode.
"""

import argparse
import contextlib
import copy
import functools
import gc
import logging
import math
import os
import random
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch_knapsack


torch_knapsack.activate()

import torch  # noqa: E402
from torch import nn, Tensor  # noqa: E402
from torch._functorch import config  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from .devices.isolated import Device, run_isolated  # noqa: E402


STEPS = 12
# Each starts at some step. Those of the first row last for that step alone.
ONCE = ("skip", "evaluate", "longer batch")
EVENTS = (
    *ONCE,
    *("thaw", "second view", "average", "pile up", "accumulate", "hooks"),
    *("checkpoint", "reentrant checkpoint", "retain"),
)


class Loop(NamedTuple):
    seed: int
    layers: int
    width: int
    rows: int
    by_block: bool
    # The step at which each starts.
    events: dict[str, int]
    # The limit, as a share of the way from per-block checkpointing's peak to eager's.
    # Below 0, it is that share of checkpointing's peak less.
    tightness: float
    fragments: bool


def random_loop(seed: int) -> Loop:
    rng = random.Random(seed)
    events = {
        e: rng.randrange(STEPS - 3) for e in rng.sample(EVENTS, rng.randint(1, 3))
    }
    if "reentrant checkpoint" in events:  # autograd forbids or repeats these inside one
        events = {
            e: at for e, at in events.items() if e not in ("checkpoint", "retain")
        }
    shape = rng.randint(3, 5), rng.choice([32, 48, 64]), rng.choice([512, 640, 1024])
    tightness = rng.choice([-0.6, 0, 0.1, 0.3, 0.6, 1])
    return Loop(seed, *shape, rng.random() < 0.6, events, tightness, rng.random() < 0.2)


class Run:
    def __init__(
        self, loop: Loop, device: Device, backend: str | None, by_hand: bool = False
    ) -> None:
        """With no ``backend`` it is eager, and ``by_hand`` checkpoints each block."""
        torch._dynamo.reset()
        gc.collect()
        torch.manual_seed(loop.seed)
        self.loop, self.device, self.backend = loop, device.name, backend
        self.by_hand = by_hand
        self.losses: list[float] = []
        self.kept: list[Tensor] = []
        self.step, width = 0, loop.width
        self.model = nn.Sequential(
            *(
                nn.Sequential(
                    nn.LayerNorm(width),
                    nn.Linear(width, 4 * width),
                    nn.GELU(),
                    nn.Linear(4 * width, width),
                )
                for _ in range(loop.layers)
            )
        ).to(self.device)
        self.model[:2].requires_grad_("thaw" not in loop.events)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.forward = self.forward_of(self.model)
        self.average: nn.Sequential | None = None

    def forward_of(self, model: nn.Sequential) -> Callable[[Tensor], Tensor]:
        def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
            return (
                torch.compile(function, backend=self.backend)
                if self.backend
                else function
            )

        def residual(block: nn.Module, x: Tensor) -> Tensor:
            return x + block(x)

        layer = compiled(residual) if self.loop.by_block else residual
        if self.by_hand:
            layer = functools.partial(checkpoint, residual, use_reentrant=False)

        def forward(x: Tensor) -> Tensor:
            for block in model:
                x = layer(block, x)
            return x

        return forward if self.loop.by_block else compiled(forward)

    def has(self, event: str) -> bool:
        start = self.loop.events.get(event, math.inf)
        return self.step == start if event in ONCE else self.step >= start

    def view(self, x: Tensor) -> Tensor:
        hooks: Any = contextlib.nullcontext()
        if self.has("hooks"):  # they copy, as hooks that compress do, but lose nothing
            hooks = torch.autograd.graph.saved_tensors_hooks(
                lambda t: t.detach().clone(), Tensor.clone
            )
        with hooks:
            if self.has("checkpoint") or self.has("reentrant checkpoint"):
                return checkpoint(
                    self.forward, x, use_reentrant=not self.has("checkpoint")
                )
            return self.forward(x)

    def loss(self) -> Tensor:
        rows = int(self.loop.rows * (1.25 if self.has("longer batch") else 1))
        x = torch.randn(rows, self.loop.width).to(self.device).requires_grad_()
        y = self.view(x)
        if self.has("pile up"):
            self.kept.append(y.detach()[: rows // 2].clone())
        if self.has("second view"):
            y = y - self.view(x.flip(0))
        if self.average is not None:
            with torch.no_grad():
                target = self.teacher(x)
            y = y - target / 2
        return y.square().mean()

    def train(self, steps: int = STEPS) -> list[float]:
        for self.step in range(steps):  # noqa: B020
            if self.has("thaw"):
                self.model.requires_grad_(True)
            if self.has("average") and self.average is None:
                self.average = copy.deepcopy(self.model).requires_grad_(False)
                self.teacher = self.forward_of(self.average)
            if self.has("evaluate"):
                with torch.no_grad():
                    self.losses.append(self.loss().item())
            for _ in range(1 + self.has("accumulate")):
                loss = self.loss()  # a skipped loss lives until this one is made
                self.losses.append(loss.item())
                if not self.has("skip"):
                    loss.backward(retain_graph=self.has("retain"))
                    del loss
            if not self.has("skip"):
                self.optimizer.step()
                self.optimizer.zero_grad()
        return self.losses


def check(loop: Loop, device: Device, backend: str = "aot_eager") -> str:
    """The outcome, if it is one of the right ones."""
    if loop.fragments:
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:False"
    logging.getLogger("torch._functorch").setLevel(logging.ERROR)
    config.donated_buffer = "retain" not in loop.events  # or stock refuses a late one
    want = Run(loop, device, None).train()
    eager = device.take_peak()
    Run(loop, device, None, by_hand=True).train()
    least = device.take_peak() * (1.4 if loop.fragments else 1.1)
    span = max(eager - least, 0) if loop.tightness >= 0 else least
    device.resize(limit := int(least + loop.tightness * span))
    config.step_memory_limit = limit  # type: ignore[attr-defined]
    torch.testing.assert_close(
        Run(loop, device, backend).train(), want, rtol=1e-4, atol=0
    )
    return "finished"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 300], metavar="N")
    parser.add_argument("--device", choices=["sim", "cpu"], default="sim")
    args = parser.parse_args()
    outcomes: Counter[str] = Counter()
    for loop in map(random_loop, range(*args.seeds)):
        try:
            outcome = run_isolated(functools.partial(check, loop), args.device)
        except RuntimeError as error:
            outcome = "WRONG"
            print(loop, error, sep="\n", file=sys.stderr)
        outcomes[outcome] += 1
        print(loop.seed, outcome, flush=True)
    print(*(f"{count} {outcome}" for outcome, count in outcomes.items()), sep="; ")
    return int("WRONG" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
