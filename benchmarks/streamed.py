"""A fine-tune that may be larger than its device, and the ways to fit it by hand.

It needs only torch, so that it runs wherever there is a card.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn, Tensor
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

from .language_model import LanguageModel, Layer


class Shape(NamedTuple):
    layers: int = 32
    width: int = 128
    hidden: int = 640
    vocabulary: int = 1000
    rows: int = 4
    length: int = 64
    # That of LoRA's adapters.
    rank: int = 1


class Job(NamedTuple):
    # "lora", "mixture", or for every parameter, "adamw" or "lion".
    kind: str
    shape: Shape = Shape()
    autocast: bool = False

    @property
    def micro_batches(self) -> int:
        return 2 if self.kind in ("adamw", "lion") else 1


# By name: the job, and its device's size over the parameters'. With None, that size is
# checkpointing's peak.
ROWS: dict[str, tuple[Job, float | None]] = {
    "lora": (Job("lora"), None),
    "lora-long": (Job("lora", Shape(rows=16)), None),
    "mixture": (Job("mixture"), None),
    "lora-0.4": (Job("lora"), 0.4),
    "adamw-2.4": (Job("adamw"), 2.4),
    "adamw-0.4": (Job("adamw"), 0.4),
    "lion-0.4": (Job("lion"), 0.4),
}


class Lion(torch.optim.Optimizer):
    """Stands for any optimizer from outside ``torch.optim``. It writes to ``.data``."""

    def __init__(self, parameters: Any) -> None:
        super().__init__(parameters, {"lr": 1e-4})

    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                if "average" not in (state := self.state[p]):
                    state["average"] = torch.zeros_like(p)
                p.data.add_(
                    state["average"].lerp(p.grad, 0.1).sign_(), alpha=-group["lr"]
                )
                state["average"].lerp_(p.grad, 0.01)


class Adapted(nn.Module):
    def __init__(self, base: Any, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, False)
        self.up = nn.Linear(rank, base.out_features, False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


class RoutedLayer(Layer):
    """Each token goes to two of four experts, which together match the MLP in size."""

    def __init__(self, width: int, heads: int, kv_heads: int, hidden: int) -> None:
        super().__init__(width, heads, kv_heads, hidden)
        del self.gate, self.up, self.down
        self.router, size = nn.Linear(width, 4, False), 3 * hidden // 8
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, size), nn.GELU(), nn.Linear(size, width))
            for _ in range(4)
        )

    def mlp(self, x: Tensor) -> Tensor:
        rows = self.norms[1](x).flatten(0, 1)
        shares, chosen = self.router(rows).softmax(-1).topk(2)
        result = torch.zeros_like(rows)
        for index, expert in enumerate(self.experts):
            own, rank = torch.where(chosen == index)
            if len(own):
                part = expert(rows[own]) * shares[own, rank, None]
                result.index_add_(0, own, part.to(result.dtype))
        return x + result.view_as(x)


def build(job: Job) -> LanguageModel:
    shape, heads = job.shape, max(job.shape.width // 128, 2)
    kind = RoutedLayer if job.kind == "mixture" else Layer
    sizes = shape.layers, shape.width, shape.vocabulary, heads, heads, shape.hidden
    model = LanguageModel(*sizes, kind)
    if job.kind == "lora":
        layers: Any = model.requires_grad_(False).layers
        for layer in layers:
            layer.qkv = nn.ModuleList(Adapted(base, shape.rank) for base in layer.qkv)
            layer.out = Adapted(layer.out, shape.rank)
    return model


class _ByHand:
    """Frozen weights stay pinned on the host. Each block's come in one block ahead."""

    def __init__(self, model: LanguageModel, device: str) -> None:
        self._layers, self._device = list(model.layers), device
        self._stream, self._arriving = torch.Stream(device), dict[int, Any]()
        self._frozen = [
            {n: p for n, p in layer.named_parameters() if not p.requires_grad}
            for layer in self._layers
        ]
        away = {p for weights in self._frozen for p in weights.values()}
        for p in model.parameters():
            p.data = p.data.pin_memory() if p in away else p.data.to(device)
        self._model = model

    def _start(self, index: int) -> None:
        if 0 <= index < len(self._layers) and index not in self._arriving:
            host = self._frozen[index]
            own = {n: torch.empty_like(p, device=self._device) for n, p in host.items()}
            self._stream.wait_stream(torch.accelerator.current_stream())
            with self._stream:
                for name, weight in own.items():
                    weight.copy_(host[name], non_blocking=True)
            self._arriving[index] = own, self._stream.record_event()

    def _run(self, index: int, x: Tensor) -> Tensor:
        is_backward = torch._C._current_graph_task_id() != -1
        with torch.utils._python_dispatch._disable_current_modes():
            self._start(index)
            weights, event = self._arriving.pop(index)
            torch.accelerator.current_stream().wait_event(event)
            self._start(index - 1 if is_backward else index + 1)
        return torch.func.functional_call(self._layers[index], weights, x)

    def __call__(self, tokens: Tensor) -> Tensor:
        x = self._model.embed(tokens)
        for index in range(len(self._layers)):
            x = checkpoint(self._run, index, x, use_reentrant=False)
        return self._model.summed_loss(x, tokens) / tokens.numel()


def _offloading(rival: str, device: str) -> Callable[[], Any]:
    if rival == "trl":
        from trl.models.activation_offloading import OffloadActivations

        hooks = OffloadActivations()
        return lambda: hooks
    if rival in ("save_on_cpu", "transformers"):
        return functools.partial(save_on_cpu, pin_memory=True, device_type=device)
    return contextlib.nullcontext


# The option of transformers puts each block's checkpoint under ``save_on_cpu``.
RIVALS = "checkpointing", "save_on_cpu", "transformers", "trl", "by hand"


class Tuning:
    """With no ``rival``, it is a script that does nothing to save memory."""

    def __init__(self, job: Job, device: str, rival: str = "") -> None:
        torch.manual_seed(0)
        self.job, self.device, self.model = job, device, build(job)
        self.losses: list[Tensor] = []
        self._around, self._loss = _offloading(rival, device), self._plain_loss
        self._is_checkpointed = rival in ("checkpointing", "transformers")
        if rival == "by hand":
            self._loss = _ByHand(self.model, device)
        else:
            self.model.to(device)
        self.trained = [p for p in self.model.parameters() if p.requires_grad]
        kind = Lion if job.kind == "lion" else torch.optim.AdamW
        self.optimizer = kind(self.trained)

    def _plain_loss(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, self._is_checkpointed)

    def step(self) -> Iterator[str]:
        """Yields the name of each phase, as it ends."""
        job, shape = self.job, self.job.shape
        for _ in range(job.micro_batches):
            tokens = torch.randint(shape.vocabulary, (shape.rows, shape.length))
            tokens = tokens.pin_memory().to(self.device, non_blocking=True)
            cast = torch.autocast(self.device, torch.bfloat16, enabled=job.autocast)
            with self._around(), cast:
                loss = self._loss(tokens)
            yield "forward"
            loss.backward()
            self.losses.append(loss.detach())
            yield "backward"
        nn.utils.clip_grad_norm_(self.trained, 1.0)
        yield "clipping"
        self.optimizer.step()
        self.optimizer.zero_grad()
        yield "update"
