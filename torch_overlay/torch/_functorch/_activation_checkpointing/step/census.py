"""Count the tensors that exist on a device, by asking the garbage collector."""

import contextlib
import functools
import gc
import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import (
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)

from .link import is_on_host


# Some versions of Python freeze up to this many objects of their own.
_FROZEN_BY_PYTHON = 5000


class Census(NamedTuple):
    """The first three are in bytes. Each storage counts once."""

    total: int
    parameters: int
    optimizer_state: int
    # The parameters that take a gradient.
    trainable: list[torch.Tensor]
    optimizers: list[torch.optim.Optimizer]
    storages: list[torch.UntypedStorage]


def storages_of(
    tensors: Iterable[object], device: str
) -> dict[int, torch.UntypedStorage]:
    """Those behind the real tensors on that kind of device, by their address."""
    found: dict[int, torch.UntypedStorage] = {}
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            continue
        if isinstance(tensor, (FakeTensor, FunctionalTensor)):
            continue
        # One that is half built, or that has no storage of its own, raises.
        with contextlib.suppress(RuntimeError, AttributeError, ValueError):
            if is_traceable_wrapper_subclass(tensor):
                parts = (getattr(tensor, n) for n in tensor.__tensor_flatten__()[0])
                found.update(storages_of(parts, device))
            elif (storage := tensor.untyped_storage()).device.type == device:
                found[0 if is_on_host(storage) else storage.data_ptr()] = storage
    found.pop(0, None)
    return found


def bytes_of(tensors: Iterable[object], device: str) -> int:
    return sum(storage.nbytes() for storage in storages_of(tensors, device).values())


@functools.cache
def slot_names(kind: type) -> list[str]:
    """The attributes through which an autograd node shows what it has saved."""
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _saved_by_autograd(tensors: Iterable[torch.Tensor]) -> Iterator[object]:
    """These may have no Python object. Those that a hook has packed are left packed."""
    stack, seen = [], set()
    for tensor in tensors:
        with contextlib.suppress(RuntimeError):  # a view that was edited under no_grad
            stack.append(tensor.grad_fn)
    while stack:
        if (node := stack.pop()) is None or node in seen:
            continue
        seen.add(node)
        stack += [following for following, _ in node.next_functions]
        for name in slot_names(type(node)):  # type: ignore[arg-type]
            with contextlib.suppress(RuntimeError):  # already freed
                for saved in pytree.tree_leaves(getattr(node, name)):
                    yield getattr(saved, "data", None)


def _bucket_bytes(model: Any, device: str) -> int:
    """DDP's buckets hold a second copy of the gradients, out of Python's sight."""
    trainable = [p for p in model.parameters() if p.requires_grad]
    shared = model.gradient_as_bucket_view
    return bytes_of((p for p in trainable if p.grad is None or not shared), device)


def _tracked(is_wanted: Callable[[type], bool]) -> list[Any]:
    """The garbage collector's objects of some types. ``is_wanted`` is written in C.

    The list of all objects has tuples in it that other threads are still building, and
    they would fail on finding them shared. So it is made, filtered and dropped within
    one call into C, during which no other thread runs.
    """
    objects: list[Any] = []
    make = map(objects.extend, itertools.starmap(gc.get_objects, [()]))
    select = itertools.compress(objects, map(is_wanted, map(type, objects)))
    drop = itertools.starmap(objects.clear, [()])
    chained = list(itertools.chain(make, select, drop))
    found = chained[1:-1]  # the two ends are None
    chained.clear()  # it may have found itself, and that cycle would keep all alive
    return found


def _with_frozen_objects() -> list[Any]:
    """``gc.freeze()`` hides objects, but not from the references of the others."""
    objects: list[Any] = []
    frame: FrameType | None = sys._getframe(1)
    while frame := frame and frame.f_back:
        objects += [*(variables := frame.f_locals).values(), frame.f_globals]
        # Before Python 3.13 that is a copy, which would keep the variables alive. It is
        # left if the script holds it too, from ``locals()``.
        is_copy = (
            type(variables) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
        )
        if is_copy and sys.getrefcount(variables) <= 3:
            variables.clear()
    # A tuple that is finished is found through whatever holds it.
    objects += _tracked(functools.partial(operator.is_not, tuple))
    found = fresh = {id(o): o for o in objects}
    objects.clear()
    while fresh:
        referents = filter(gc.is_tracked, gc.get_referents(*fresh.values()))
        fresh = {id(o): o for o in referents if id(o) not in found}
        found.update(fresh)
    everything = list(found.values())
    found.clear()  # it has found itself, and that cycle would keep every tensor alive
    return everything


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, type.__subclasses__(kind)))


def take_census(device: str) -> Census:
    kinds = (
        torch.Tensor,
        torch.optim.Optimizer,
        torch.nn.parallel.DistributedDataParallel,
    )
    # isinstance would ask each object for its class, which wakes lazy modules.
    wanted = set().union(*map(_subclasses, kinds)) - {FakeTensor, FunctionalTensor}
    if gc.get_freeze_count() > _FROZEN_BY_PYTHON:
        objects = [found for found in _with_frozen_objects() if type(found) in wanted]
    else:
        objects = _tracked(wanted.__contains__)
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        real = [t for t in objects if storages_of([t], device)]
        parameters = [t for t in real if isinstance(t, torch.nn.Parameter)]
        gradients = [t.grad for t in real if t.is_leaf]
        storages = storages_of([*real, *gradients, *_saved_by_autograd(real)], device)
        total = sum(storage.nbytes() for storage in storages.values())
        total += sum(_bucket_bytes(m, device) for m in objects if hasattr(m, "reducer"))
        optimizers = [o for o in objects if isinstance(o, torch.optim.Optimizer)]
        state = [s for o in optimizers for s in getattr(o, "state", {}).values()]
        state = [list(dict.values(s)) if isinstance(s, dict) else s for s in state]
        return Census(
            total,
            bytes_of(parameters, device),
            bytes_of(pytree.tree_leaves(state), device),
            [p for p in parameters if p.requires_grad],
            optimizers,
            list(storages.values()),
        )
