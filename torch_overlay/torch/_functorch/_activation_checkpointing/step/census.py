"""Count the tensors that exist on a device, by asking the garbage collector."""

from __future__ import annotations

import contextlib
import gc
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import (
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)


if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator


class Census(NamedTuple):
    """In bytes. Each storage counts once."""

    total: int
    parameters: int
    optimizer_state: int
    # The parameters that take a gradient, and their bytes.
    trainable: list[torch.Tensor]
    trainable_bytes: int


def storages(tensors: Iterable[Any], device: str) -> dict[int, int]:
    """The bytes behind the real tensors on that kind of device, by their address."""
    found: dict[int, int] = {}
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            continue
        if isinstance(tensor, (FakeTensor, FunctionalTensor)):
            continue
        # One that is half built, or that has no storage of its own, raises.
        with contextlib.suppress(RuntimeError, AttributeError, ValueError):
            if is_traceable_wrapper_subclass(tensor):
                parts = (
                    getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]
                )
                found.update(storages(parts, device))
            elif (storage := tensor.untyped_storage()).device.type == device:
                found[storage.data_ptr()] = storage.nbytes()
    found.pop(0, None)
    return found


def bytes_of(tensors: Iterable[Any], device: str) -> int:
    return sum(storages(tensors, device).values())


def _saved_by_autograd(tensors: Iterable[Any]) -> Iterator[Any]:
    """These may have no Python object. Those that a hook has packed are left packed."""
    stack, seen = [getattr(tensor, "grad_fn", None) for tensor in tensors], {None}
    while stack:
        if (node := stack.pop()) in seen:
            continue
        seen.add(node)
        stack += [following for following, _ in node.next_functions]  # type: ignore[union-attr]
        for name in dir(node):
            if name.startswith("_raw_saved_"):
                with contextlib.suppress(RuntimeError):  # already freed
                    for saved in pytree.tree_leaves(getattr(node, name)):
                        yield getattr(saved, "data", None)


def _bucket_bytes(model: Any, device: str) -> int:
    """DDP's buckets hold a second copy of the gradients, out of Python's sight."""
    trainable = [p for p in model.parameters() if p.requires_grad]
    shared = model.gradient_as_bucket_view
    return bytes_of((p for p in trainable if p.grad is None or not shared), device)


def take_census(device: str, tensors: Iterable[Any] = ()) -> Census:
    """``tensors`` lead to an autograd graph, whose saved tensors count too."""
    kinds = (
        torch.Tensor,
        torch.optim.Optimizer,
        torch.nn.parallel.DistributedDataParallel,
    )
    objects = gc.get_objects()
    # isinstance would ask each object for its class, which wakes lazy modules.
    wanted = {kind for kind in set(map(type, objects)) if issubclass(kind, kinds)}
    wanted -= {FakeTensor, FunctionalTensor}
    objects = [found for found in objects if type(found) in wanted]
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        real = [t for t in objects if storages([t], device)]
        parameters = [t for t in real if isinstance(t, torch.nn.Parameter)]
        trainable: list[torch.Tensor] = [p for p in parameters if p.requires_grad]
        gradients = [t.grad for t in real if t.is_leaf]
        total = bytes_of([*real, *gradients, *_saved_by_autograd(tensors)], device)
        total += sum(_bucket_bytes(m, device) for m in objects if hasattr(m, "reducer"))
        optimizers = [o for o in objects if isinstance(o, torch.optim.Optimizer)]
        state = pytree.tree_leaves(
            [list(getattr(o, "state", {}).values()) for o in optimizers]
        )
        return Census(
            total,
            bytes_of(parameters, device),
            bytes_of(state, device),
            trainable,
            bytes_of(trainable, device),
        )
