"""Random training scripts, under random limits: ``make bench-random-scripts``.

Each is put together from models, optimizers, hooks, edits in place and threads. It runs
with no limit, and then on a device of the limit's size. All that it leaves has to be
the same to the bit.
"""

import argparse
import contextlib
import copy
import functools
import gc
import io
import logging
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch_knapsack


torch_knapsack.activate()

import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from torch import nn, Tensor  # noqa: E402
from torch._functorch import config  # noqa: E402
from torch._functorch._activation_checkpointing.session import session  # noqa: E402
from torch._functorch._activation_checkpointing.units.tape import replay  # noqa: E402
from torch.utils import _pytree as pytree  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from .devices.isolated import Device, run_isolated  # noqa: E402
from .full_tunes import Lion  # noqa: E402


WIDTH, WORDS, STEPS = 32, 256, 4
# What oneDNN allocates inside one convolution or LSTM cannot be paged, so the meter's
# cap is never below this. The limit is.
LEAST_CPU = 2**20


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return 2 * gradient * ctx.saved_tensors[0]


def _like(tensor: Tensor) -> Callable[[Tensor], Tensor]:
    return functools.partial(Tensor.to, dtype=tensor.dtype)


def _energy(x: Tensor) -> Tensor:
    return x.sin().square().sum()


class Block(nn.Module):
    """``x`` is a batch of sequences. Each kind has the parts that it needs."""

    KINDS = (
        *("mlp", "attention", "convolution", "experts", "lstm", "function"),
        *("branch", "in_place", "buffer", "own_hooks", "own_checkpoint", "data_edit"),
        *("transform", "noise", "blank"),
    )

    def __init__(self, kind: str, calls: list[str]) -> None:
        super().__init__()
        self.kind, self.calls = kind, calls
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.unused = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("center", torch.zeros(WIDTH))
        if kind == "convolution":
            self.part: nn.Module = nn.Sequential(
                nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.BatchNorm1d(WIDTH)
            )
        elif kind == "lstm":
            self.part = nn.LSTM(WIDTH, WIDTH, batch_first=True)

    def mlp(self, x: Tensor) -> Tensor:
        return self.down(F.dropout(F.gelu(self.up(x)), 0.1, self.training))

    def attention(self, x: Tensor) -> Tensor:
        q, k, v, _ = self.up(F.layer_norm(x, [WIDTH]))[:, None].chunk(4, -1)
        share = 0.1 * (self.training and len(self.calls) % 2)
        return F.scaled_dot_product_attention(q, k, v, dropout_p=share)[:, 0]

    def convolution(self, x: Tensor) -> Tensor:
        return self.part(x.mT).relu_().mT

    def experts(self, x: Tensor) -> Tensor:
        rows, result = x.flatten(0, 1), torch.zeros_like(x).flatten(0, 1)
        for index, expert in enumerate((self.mlp, torch.tanh)):
            chosen = ((rows[:, 0] > 0) == bool(index)).nonzero()[:, 0]
            result.index_add_(0, chosen, expert(rows[chosen]).to(result.dtype))  # type: ignore[operator]
        return result.view_as(x)

    def lstm(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            # The simulated device lacks the fused cell of an accelerator's LSTM.
            return (
                self.part(x.float())[0] if x.is_cpu else self.mlp(x.float().cumsum(1))
            )

    def function(self, x: Tensor) -> Tensor:
        return self.down(Square.apply(self.up(x).tanh()))

    def branch(self, x: Tensor) -> Tensor:
        return self.mlp(x) if x.sum() > 0 else x.sin() * random.uniform(0.5, 1)

    def in_place(self, x: Tensor) -> Tensor:
        hidden = self.up(x)
        hidden[..., :8] = 0
        return self.down(hidden.mul_(0.5).sigmoid_())

    def buffer(self, x: Tensor) -> Tensor:
        y = self.mlp(x - self.get_buffer("center"))
        self.get_buffer("center").data.lerp_(x.detach().float().mean((0, 1)), 0.1)
        return y

    def own_hooks(self, x: Tensor) -> Tensor:
        hidden = self.up(x).sin()
        with torch.autograd.graph.saved_tensors_hooks(Tensor.half, _like(hidden)):
            hidden = hidden.tanh()
        return self.down(hidden.cos())

    def own_checkpoint(self, x: Tensor) -> Tensor:
        return checkpoint(self.mlp, x.sin(), use_reentrant=False).tanh()

    def data_edit(self, x: Tensor) -> Tensor:
        """The backward of ``sin`` reads the edit, and that of ``cos`` does not."""
        y = (hidden := self.up(x)).sin().cos()
        hidden.data.mul_(0.5)
        return self.down(y)

    def transform(self, x: Tensor) -> Tensor:
        return self.down(torch.func.vmap(torch.func.grad(_energy))(self.up(x)))

    def noise(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            scale = x.abs().mean(-1, keepdim=True)
        return self.down((self.up(x + scale * torch.randn_like(x))).tanh())

    def blank(self, x: Tensor) -> Tensor:
        halves = (hidden := self.up(x)).new_empty(hidden.shape)
        halves[..., :WIDTH], halves[..., WIDTH:] = x, hidden[..., WIDTH:]
        return self.down(halves.sin().square())

    def forward(self, x: Tensor) -> Tensor:
        self.calls.append(self.kind)
        return x + getattr(self, self.kind)(x) / 2


OPTIMIZERS: dict[str, Callable[[Any], torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "foreach": functools.partial(torch.optim.Adam, foreach=True, amsgrad=True),
    "fused": functools.partial(torch.optim.AdamW, fused=True),
    "sgd": functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9),
    "adafactor": torch.optim.Adafactor,
    "lion": Lion,
}
HABITS = (
    *("accumulate", "clip", "autocast", "checkpoint", "reentrant", "penalty"),
    *("forward hook", "tensor hook", "saved hooks", "edit weights", "average"),
    *("evaluate", "resume", "save in a thread", "train in a thread", "side stream"),
    *("numpy", "vary", "keep outputs", "zero in place", "retain", "resize"),
)


class Script:
    def __init__(self, seed: int, device: str) -> None:
        rng = self.rng = random.Random(seed)
        torch.manual_seed(seed)
        random.seed(seed)
        self.device, self.seen, self.calls = device, list[Any](), list[str]()
        self.habits = set(rng.sample(HABITS, rng.randint(1, 6)))
        kinds = rng.choices(Block.KINDS, k=rng.randint(2, 5))
        if "reentrant" in self.habits:  # autograd forbids these around one
            self.habits -= {"penalty", "retain"}
        if {"attention", "lstm"} & set(kinds):  # their kernels have one derivative
            self.habits -= {"penalty"}
        if "transform" in kinds:  # ``torch.func`` refuses saved-tensor hooks
            self.habits -= {"checkpoint", "saved hooks"}
        if {"buffer", "branch", "attention"} & set(kinds):
            self.habits -= {"checkpoint"}  # its second run would differ from its first
        self.name = f"{kinds} {sorted(self.habits)}"
        with torch.device(device if rng.random() < 0.5 else "cpu"):
            self.model = nn.Sequential(
                nn.Embedding(WORDS, WIDTH),
                *(Block(kind, self.calls) for kind in kinds),
                nn.Linear(WIDTH, WORDS),
            ).to(device)
        # The script calls its blocks one by one, or as one model.
        blocks = list(self.model)[1:-1]
        self.parts = blocks if rng.random() < 0.3 else [nn.Sequential(*blocks)]
        self.make_optimizer = OPTIMIZERS[rng.choice(sorted(OPTIMIZERS))]
        self.optimizer = self.make_optimizer(self.model.parameters())
        self.average = copy.deepcopy(self.model) if "average" in self.habits else None
        if "forward hook" in self.habits:
            self.model[1].register_forward_hook(lambda _, __, y: self.see(y.sum()))

    def see(self, value: Any) -> None:
        self.seen.append(snapshot(value))

    @contextlib.contextmanager
    def forward_modes(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if "autocast" in self.habits:
                stack.enter_context(torch.autocast(self.device, torch.bfloat16))
            if "saved hooks" in self.habits:
                hooks = torch.autograd.graph.saved_tensors_hooks(
                    Tensor.detach, Tensor.clone
                )
                stack.enter_context(hooks)
            yield

    def loss(self) -> Tensor:
        length = self.rng.randint(8, 48) if "vary" in self.habits else 32
        tokens = torch.tensor(
            torch.randint(WORDS, (8, length)).tolist(), device=self.device
        )
        checkpoints = {"checkpoint", "reentrant"} & self.habits
        is_checkpointed = checkpoints and torch.is_grad_enabled()
        with self.forward_modes():
            x = first = self.model[0](tokens)
            for block in self.parts:
                if is_checkpointed:
                    x = checkpoint(block, x, use_reentrant="reentrant" in self.habits)
                else:
                    x = block(x)
            if "tensor hook" in self.habits and x.requires_grad:
                x.register_hook(lambda gradient: self.see(gradient.sum()))
            logits = self.model[-1](x)
            loss = F.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())
        if "keep outputs" in self.habits:
            self.seen.append(logits.detach()[:, 1:])
        if "penalty" in self.habits and loss.requires_grad:
            (slope,) = torch.autograd.grad(loss, first, create_graph=True)
            loss = loss + slope.square().sum()
        return loss

    def train_step(self) -> None:
        for _ in range(1 + ("accumulate" in self.habits)):
            loss = self.loss()
            if "edit weights" in self.habits:
                for name in ("1.up.bias", "1.up.weight"):
                    self.model.get_parameter(name).data.mul_(0.99)
                self.model[-1].get_parameter("weight").data.mul_(0.99)
            if "retain" in self.habits:
                loss.backward(retain_graph=True)
            loss.backward()
            self.see(loss)
        if "clip" in self.habits:
            self.see(nn.utils.clip_grad_norm_(self.model.parameters(), 0.1))
        self.optimizer.step()

    def saved(self) -> io.BytesIO:
        torch.save(
            (self.model.state_dict(), self.optimizer.state_dict()), file := io.BytesIO()
        )
        file.seek(0)
        return file

    def between_steps(self) -> None:
        weight, habits = self.model[0].get_parameter("weight"), self.habits
        if self.average is not None:
            with torch.no_grad():
                pairs = (list(m.parameters()) for m in (self.average, self.model))
                torch._foreach_lerp_(*pairs, 0.1)  # type: ignore[call-overload]
        if "evaluate" in habits:
            with self.rng.choice([torch.no_grad, torch.inference_mode])():
                self.model.eval()
                self.see(self.loss())
                self.model.train()
        if "resume" in habits:
            weights, state = torch.load(self.saved(), map_location=self.device)
            self.model.load_state_dict(weights)
            self.optimizer = self.make_optimizer(self.model.parameters())
            self.optimizer.load_state_dict(state)
        if "numpy" in habits and weight.is_cpu:
            self.array = weight.detach().numpy()
            self.array[0] += 1
        if "resize" in habits:
            self.seen.append(grown := weight.detach().flatten().clone())
            self.loss()
            grown.resize_(2 * len(grown))[len(grown) // 2 :] = 1

    def step(self, pool: ThreadPoolExecutor) -> None:
        if "train in a thread" in self.habits:
            pool.submit(self.train_step).result()
        elif "side stream" in self.habits and self.device != "cpu":
            main, side = torch.accelerator.current_stream(), torch.Stream(self.device)
            side.wait_stream(main)
            with side:
                self.train_step()
            main.wait_stream(side)
            side.wait_stream(main)
            torch.accelerator.synchronize()  # so that any stream may free any tensor
        else:
            self.train_step()
        if "save in a thread" in self.habits:
            saving = pool.submit(self.saved)
            self.see(
                [torch.full((64, 256), n, device=self.device).sum() for n in range(9)]
            )
            self.see(torch.load(saving.result(), map_location="cpu"))
        self.between_steps()

    def run(self) -> Any:
        with ThreadPoolExecutor(1) as pool:
            for _ in range(STEPS):
                self.optimizer.zero_grad(set_to_none="zero in place" not in self.habits)
                self.step(pool)
        models = [m.state_dict() for m in (self.model, self.average) if m is not None]
        gradients = [parameter.grad for parameter in self.model.parameters()]
        versions = [parameter._version for parameter in self.model.parameters()]
        draws = torch.rand(1), random.random()
        state = self.optimizer.state_dict()
        return snapshot(
            (self.seen, self.calls, models, gradients, state, draws, versions)
        )


def snapshot(value: Any) -> Any:
    """``value``, with each tensor as plain data that takes no room on any device."""

    def plain(tensor: Tensor) -> tuple[Any, ...]:
        data = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
        data = data.flatten().view(torch.uint8)
        return str(tensor.dtype), tuple(tensor.shape), bytes(data.tolist())

    return pytree.tree_map_only(Tensor, plain, value)


def without_the_swap() -> None:
    """Make this torch like the releases before 2.12."""
    torch.UntypedStorage._swap_data_ptr_ = None  # type: ignore[attr-defined]


@contextlib.contextmanager
def counting_replays() -> Iterator[list[Any]]:
    """The list gets each op that a tape runs again."""
    ops, run = list[Any](), replay._run

    def counted(note: Any, *rest: Any) -> Any:
        ops.append(note.op)
        return run(note, *rest)

    with mock.patch.object(replay, "_run", counted):
        yield ops


def check(seed: int, device: Device, has_swap: bool = True) -> str:
    """Whether anything was replayed or moved. Raises if the two runs differ."""
    logging.getLogger("torch._functorch").setLevel(logging.ERROR)
    if not has_swap:
        without_the_swap()
    config.step_memory_limit = None  # type: ignore[attr-defined]
    device.resize(None)
    gc.collect()
    device.take_peak()
    want = Script(seed, device.name).run()
    share = random.Random(seed).choice([0.1, 0.2, 0.4, 0.6, 0.9, 1.5, None])
    size = int((share or 1.5) * device.take_peak())
    gc.collect()
    device.resize(max(size, LEAST_CPU) if device.name == "cpu" else size)
    config.step_memory_limit = size if share else "lowest"  # type: ignore[attr-defined]
    script = Script(seed, device.name)
    with counting_replays() as replays:
        got = script.run()
    if got != want:
        parts = [i for i, (a, b) in enumerate(zip(got, want)) if a != b]
        raise RuntimeError(f"seed {seed}, {script.name}: parts {parts} differ")
    pagers = session.current().pagers  # type: ignore[union-attr]
    ways = ["replayed"] * bool(replays) + ["moved"] * any(p.traffic for p in pagers)
    return " and ".join(ways) or "had room"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=[0, 1000], metavar="N")
    parser.add_argument("--devices", nargs="+", default=["sim", "cpu"], help="in turns")
    parser.add_argument("--no-swap", action="store_true", help="as before torch 2.12")
    args, outcomes = parser.parse_args(), Counter[str]()
    for seed in range(*args.seeds):
        run = functools.partial(check, seed, has_swap=not args.no_swap)
        try:
            outcome = run_isolated(run, args.devices[seed % len(args.devices)])
        except RuntimeError as error:
            outcome = "WRONG"
            print(f"seed {seed}: {error}", file=sys.stderr, flush=True)
        outcomes[outcome] += 1
    print(*(f"{count} {outcome}" for outcome, count in outcomes.items()), sep="; ")
    return int("WRONG" in outcomes or not any("replayed" in key for key in outcomes))


if __name__ == "__main__":
    sys.exit(main())
