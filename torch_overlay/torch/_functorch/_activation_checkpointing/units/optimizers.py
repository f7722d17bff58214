"""Which optimizers can step in pieces, and what their steps allocate.

An optimizer is *divisible* if each parameter's update depends on no other parameter.
That cannot be found out, so only the classes of ``torch.optim`` that are listed count.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import optim, Tensor
from torch.optim.optimizer import _default_to_fused_or_foreach


Group = dict[str, Any]


class OptimizerKind(NamedTuple):
    # How many tensors of a parameter's size its state has.
    copies: Callable[[Group], int]
    # How many more its ``foreach`` form makes for each parameter, at most.
    temporaries: int
    # Whether each element's update depends on no other, so that a parameter can be cut.
    is_elementwise: bool = True


_ADAM = OptimizerKind(lambda group: 2 + bool(group.get("amsgrad")), 1)
_KINDS_BY_NAME = {
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "SGD": OptimizerKind(lambda group: bool(group["momentum"]), 0),
    "RMSprop": OptimizerKind(
        lambda g: 1 + (g["momentum"] > 0) + bool(g["centered"]), 1
    ),
    "Adagrad": OptimizerKind(lambda _: 1, 2),
    "Adadelta": OptimizerKind(lambda _: 2, 2),
    "Adamax": OptimizerKind(lambda _: 2, 1),
    "ASGD": OptimizerKind(lambda _: 1, 1),
    "NAdam": OptimizerKind(lambda _: 2, 1),
    "RAdam": OptimizerKind(lambda _: 2, 3),
    "Rprop": OptimizerKind(lambda _: 2, 3),
    "Adafactor": OptimizerKind(lambda _: 0, 2, is_elementwise=False),
    "Muon": OptimizerKind(lambda _: 1, 3, is_elementwise=False),
}
_KINDS = {getattr(optim, name): kind for name, kind in _KINDS_BY_NAME.items()}
# The loop over single parameters makes up to this many more than the ``foreach`` form.
_LOOP_TEMPORARIES = 2


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, or else the tensor itself."""
    return tensor._local_tensor if is_sharded(tensor) else tensor


def with_local(like: Any, part: Tensor) -> Tensor:
    """The inverse of ``local``. ``from_local`` would move ``part`` to the device."""
    return (
        type(like)(part, like._spec, requires_grad=False) if is_sharded(like) else part
    )


def size_of(tensor: Tensor) -> int:
    return local(tensor).numel() * tensor.element_size()


def _is_pytorchs(function: Any) -> bool:
    """False if the script has replaced or wrapped it, as to clip all gradients."""
    # Unlike ``__module__``, this is not copied by ``functools.wraps``.
    module = getattr(function, "__globals__", {}).get("__name__", "")
    inner = getattr(function, "__wrapped__", None)
    return module.startswith("torch.") and (inner is None or _is_pytorchs(inner))


def kind_of(optimizer: optim.Optimizer) -> OptimizerKind | None:
    """None unless it is a listed optimizer, or a subclass that keeps its update."""
    base: Any
    for base in type(optimizer).__mro__:
        if base in _KINDS:
            return _KINDS[base] if _is_pytorchs(base.step) else None
        # Optimizer wraps an inherited ``step`` for its hooks, if no one has yet.
        own = vars(base).get("step")
        inherited = [getattr(other, "step", None) for other in base.__bases__]
        inherited += [getattr(step, "__wrapped__", None) for step in inherited]
        if "_init_group" in vars(base) or (
            own is not None and getattr(own, "__wrapped__", own) not in inherited
        ):
            break
    return None


def _is_ordinary(tensor: Tensor) -> bool:
    part = local(tensor)
    return type(part) in (Tensor, torch.nn.Parameter) and part.layout == torch.strided


def is_divisible(optimizer: optim.Optimizer, device: torch.device) -> bool:
    """Whether this step of it can run on a few parameters at a time."""
    groups, kind = optimizer.param_groups, kind_of(optimizer)
    params = [param for group in groups for param in group["params"]]
    if kind is None:
        return False
    # Adafactor takes a group's default epsilon from its first parameter's type.
    if any(len({p.dtype for p in group["params"]}) > 1 for group in groups) and (
        isinstance(optimizer, optim.Adafactor)
    ):
        return False
    if any(group.get("capturable") or group.get("differentiable") for group in groups):
        return False
    for param in params:
        if (grad := param.grad) is None and not param.requires_grad:
            continue
        if param.device != device:
            return False
        if not (_is_ordinary(param) and (grad is None or _is_ordinary(grad))):
            return False
        # Any other sharded update needs the other ranks.
        if is_sharded(param) and not (
            kind.is_elementwise
            and param.dim()
            and (grad is None or getattr(grad, "placements", ()) == param.placements)
        ):
            return False
    # A whole ``foreach`` step interleaves the updates of parameters that share memory.
    parts = [part for part in map(local, params) if _is_ordinary(part) and part.numel()]
    places = {(id(part.untyped_storage()), part.storage_offset()) for part in parts}
    return len(places) == len(parts)


def temporaries_of(optimizer: optim.Optimizer, group: Group) -> int:
    """The most tensors of a parameter's size that any form of its update makes."""
    if group.get("fused"):
        return 0
    is_coupled = group.get("weight_decay") and not group.get("decoupled_weight_decay")
    kind = kind_of(optimizer) or _ADAM
    extra = bool(is_coupled) + bool(group.get("maximize"))
    return kind.temporaries + extra + _LOOP_TEMPORARIES


def copies_of(optimizer: optim.Optimizer, group: Group) -> int:
    return (kind_of(optimizer) or _ADAM).copies(group)


class OptimizerNeeds(NamedTuple):
    """In bytes."""

    # The state that the step will add.
    state: int
    temporaries: int


def _temporary_bytes(count: int, group: Group, params: Iterable[Tensor]) -> int:
    sizes = {param: size_of(param) for param in params}
    is_foreach = group.get("foreach")
    if is_foreach is None and "foreach" in group:
        is_foreach = _default_to_fused_or_foreach(list(sizes), False)[1]
    each = max(count - _LOOP_TEMPORARIES, 0) * sum(sizes.values())
    return each if is_foreach else count * max(sizes.values(), default=0)


def needs_of(optimizer: optim.Optimizer) -> OptimizerNeeds:
    """The bytes that the optimizer's coming step allocates, if it runs whole."""
    state = temporaries = 0
    for group in optimizer.param_groups:
        params = [param for param in group["params"] if param.grad is not None]
        new = sum(size_of(p) for p in params if not optimizer.state.get(p))
        state += copies_of(optimizer, group) * new
        count = temporaries_of(optimizer, group)
        temporaries = max(temporaries, _temporary_bytes(count, group, params))
    return OptimizerNeeds(state, temporaries)
