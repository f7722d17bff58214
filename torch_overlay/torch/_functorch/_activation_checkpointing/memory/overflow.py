"""Run an op whose results do not fit on the device, so that they start out evicted."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from ..warn import warn_once
from .autocast import autocasts_inside
from .kernels import run_under
from .ops import backend_key, facts_of, has_kernel, on_meta, tensors_in
from .pager import Pager, this_thread


aten = torch.ops.aten
_ALLOCATIONS = aten.empty.memory_format, aten.empty_strided.default
_ALIKE_WITH_OUT = aten.index_select.default, aten.sort.default, aten.sort.stable


class _Running(threading.local):
    # The ops whose ``out=`` form is running. That form may call the op itself.
    ops: tuple[OpOverload, ...] = ()


_running = _Running()


@functools.cache
def _out_form(op: OpOverload) -> tuple[OpOverload, list[str]] | None:
    """The overload that writes the same results into given tensors, and their names."""

    def inputs(overload: OpOverload) -> list[tuple[str, str]]:
        arguments = overload._schema.arguments
        return [(a.name, str(a.type)) for a in arguments if not a.is_out]

    # Only these are sure to give the same strides and values in both forms.
    is_structured = has_kernel(op, DispatchKey.CompositeExplicitAutogradNonFunctional)
    if not (is_structured or facts_of(op).is_pointwise or op in _ALIKE_WITH_OUT):
        return None
    packet, results = op.overloadpacket, [str(r.type) for r in op._schema.returns]
    for other in (getattr(packet, name) for name in packet.overloads()):
        outs = [argument for argument in other._schema.arguments if argument.is_out]
        is_alike = inputs(other) == inputs(op) and other is not op
        has_outs = [str(out.type) for out in outs] == results == ["Tensor"] * len(outs)
        # A generated form runs the op, and then copies its results.
        if is_alike and has_outs and torch.Tag.generated not in other.tags:
            return other, [out.name for out in outs]
    return None


def _evicted_like(pager: Pager, like: Tensor, has_shape: bool = True) -> Tensor:
    tensor = torch.empty(0, dtype=like.dtype, device=pager.device)
    if not (size := like.untyped_storage().nbytes()):
        return tensor.resize_(like.shape) if has_shape else tensor
    layout = (like.shape, like.stride()) if has_shape else ((0,), (1,))
    return tensor.set_(pager.new_on_host(size), 0, *layout)


def _meta_results(op: OpOverload, args: Any, kwargs: Any) -> list[Tensor]:
    try:
        return tensors_in([on_meta(op, args, kwargs)[0]])
    except Exception:  # their sizes depend on the data
        return []


def run_watched(mode: Any, pager: Pager, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run ``op``'s kernel so that ``mode`` sees what it allocates by calling ops.

    No page moves meanwhile, so each of those that has no room starts out evicted.
    """
    before, this_thread.is_in_a_kernel = this_thread.is_in_a_kernel, True
    try:
        return run_under(mode, op, pager.device.type, args, kwargs)
    finally:
        this_thread.is_in_a_kernel = before


def run_into_host(
    mode: Any, pager: Pager, op: OpOverload, args: Any, kwargs: Any
) -> Any:
    """Run ``op`` on the device, with its results in host memory where possible.

    Its ``out=`` form is used if it has one. Either way the kernel is watched.
    """
    if op in _ALLOCATIONS:
        return _evicted_like(pager, on_meta(op, args, kwargs)[0])
    before = _running.ops
    # Under autocast, a result may have another type than its meta kernel gives it.
    form = None if op in before or autocasts_inside(op) else _out_form(op)
    results = _meta_results(op, args, kwargs) if form else []
    if form and len(results) == len(form[1]):
        # Given an empty tensor, the kernel picks the strides that it always does.
        outs = (_evicted_like(pager, like, has_shape=False) for like in results)
        _running.ops += (op,)
        op, kwargs = form[0], {**kwargs, **dict(zip(form[1], outs))}
    try:
        return run_watched(mode, pager, op, args, kwargs)
    finally:
        _running.ops = before


def can_run_on_cpu(op: OpOverload, pager: Pager) -> bool:
    facts = facts_of(op)
    if not facts.is_aten or pager.device.type == "cpu":
        return False
    keys = DispatchKey.CPU, DispatchKey.CompositeExplicitAutograd
    # The CPU draws other numbers, unless the device leaves the op to the CPU anyway.
    draws_its_own = facts.is_random and has_kernel(op, backend_key(pager.device.type))
    return not draws_its_own and any(has_kernel(op, key) for key in keys)


def run_on_cpu(pager: Pager, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run ``op`` on the CPU: the last resort, if the device is too small for it."""
    warn_once(
        f"step_memory_limit runs {op} on the CPU where {pager.device} has no room for "
        "it. That is slow, and may round in another way."
    )
    copies: dict[int, tuple[Tensor, Tensor]] = {}

    def lowered(value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, Tensor) and value.device == pager.device:
            # The copy of a strided view would take a temporary on the device.
            whole = torch.empty(0, dtype=torch.uint8, device=value.device)
            storage = whole.set_(value.untyped_storage()).cpu().untyped_storage()
            layout = value.storage_offset(), value.shape, value.stride()
            copy = torch.empty(0, dtype=value.dtype).set_(storage, *layout)
            copies[id(copy)] = copy, value
            return copy
        return value

    def raised(value: Tensor) -> Tensor:
        if id(value) in copies:
            return copies[id(value)][1]
        return _evicted_like(pager, value).copy_(value)

    args, kwargs = pytree.tree_map(lowered, (args, kwargs))
    result = op(*args, **kwargs)
    for place, name in facts_of(op).written:
        for copy in tensors_in(
            [args[place] if place < len(args) else kwargs.get(name)]
        ):
            if id(copy) in copies:
                copies[id(copy)][1].copy_(copy)
    return pytree.tree_map_only(Tensor, raised, result)


def in_halves(run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run a ``foreach`` op on each half of its lists. Its results are a list."""
    count, results = len(args[0]), []

    def part(value: Any, span: slice) -> Any:
        is_scalars = isinstance(value, Tensor) and value.dim() == 1 and value.is_cpu
        is_list = isinstance(value, (list, tuple)) or is_scalars
        return value[span] if is_list and len(value) == count else value

    for span in slice(count // 2), slice(count // 2, None):
        named = {name: part(value, span) for name, value in kwargs.items()}
        results.append(run([part(value, span) for value in args], named))
    return None if results[0] is None else [*results[0], *results[1]]
