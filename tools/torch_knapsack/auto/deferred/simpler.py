"""Ops that have no rule, written with ops that have.

Each function takes its op and arguments, and returns NotImplemented if it does not
apply.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._functorch._activation_checkpointing.memory.ledger import is_dense
from torch._functorch._activation_checkpointing.rewrites.slicing.axes import (
    CLASS_LOSS_GRADIENTS,
    CLASS_LOSSES,
    POINTWISE_LOSSES,
)

from .tensor import Deferred, expanded
from .ties import picked_from


aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)  # the values of ``reduction``
# Each of these gives the same if it reduces one dimension first, and then the others.
_REPEATABLE: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys((aten.max.default, aten.amax.default), torch.amax),
    **dict.fromkeys((aten.min.default, aten.amin.default), torch.amin),
    aten.any.default: torch.any,
    aten.all.default: torch.all,
    aten.logsumexp.default: torch.logsumexp,
}
# PyTorch's decompositions of these move values around, or do just what the kernels do.
_DECOMPOSED = (
    aten.log_sigmoid_backward,
    aten.log_sigmoid_forward,
    aten.roll,
    aten.tril,
    aten.triu,
)


def named(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    formals = op._schema.arguments
    defaults = {f.name: f.default_value for f in formals if f.has_default_value()}
    return defaults | {f.name: value for f, value in zip(formals, args)} | kwargs


def _call(op: Any, given: dict[str, Any], **changes: Any) -> Any:
    given = given | changes
    return op(*(given[formal.name] for formal in op._schema.arguments))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _mean(op: Any, given: dict[str, Any]) -> Any:
    x, keepdim = given["self"], given.get("keepdim", False)
    if not (dtype := given["dtype"] or x.dtype).is_floating_point:
        return NotImplemented
    total = aten.sum.dim_IntList(x, given.get("dim"), keepdim, dtype=_wide(dtype))
    return (total / (x.numel() // max(total.numel(), 1))).to(dtype)


def _class_loss(op: Any, given: dict[str, Any]) -> Any:
    if (reduction := given["reduction"]) == _NONE or given["self"].dim() < 2:
        return NotImplemented
    rows, labels = _call(op, given, reduction=_NONE)[0], given["target"]
    counted = labels != given["ignore_index"]
    if (weight := given["weight"]) is not None:
        counted = weight[labels.long() * counted] * counted
    loss, total = (part.sum(dtype=_wide(rows.dtype)) for part in (rows, counted))
    loss = loss / total if reduction == _MEAN else loss
    return loss.to(rows.dtype), total.to(rows.dtype)


def _class_loss_gradient(op: Any, given: dict[str, Any]) -> Any:
    if given["reduction"] != _MEAN:
        return NotImplemented
    share = given["grad_output"] / given["total_weight"]
    return _call(op, given, grad_output=share, reduction=_SUM)


def _pointwise_loss(op: Any, given: dict[str, Any]) -> Any:
    scores, reduction = given["self"], given["reduction"]
    if reduction == _NONE or given["target"].shape != scores.shape:
        return NotImplemented
    count = scores.numel() if reduction == _MEAN else 1
    if (gradient := given.get("grad_output")) is not None:
        share = (gradient / count).expand(scores.shape)
        return _call(op, given, grad_output=share, reduction=_NONE)
    losses = _call(op, given, reduction=_NONE)
    return (losses.sum(dtype=_wide(losses.dtype)) / count).to(losses.dtype)


def _reduced_in_turn(op: Any, given: dict[str, Any]) -> Any:
    x, dims, order = given["self"], given.get("dim"), given.get("ord")
    if (
        x.dim() < 2
        or (dims and len(dims) < x.dim())
        or order == 0
        or given.get("dtype")
    ):
        return NotImplemented
    reduce = _REPEATABLE.get(op) or functools.partial(
        torch.linalg.vector_norm, ord=order
    )
    is_rounded = x.is_floating_point() and (
        order is not None or reduce is torch.logsumexp
    )
    result = x.to(_wide(x.dtype)) if is_rounded else x
    for _ in range(x.dim()):
        result = picked_from(result, reduce(result, dim=-1))
    result = picked_from(result, result.to(x.dtype)) if is_rounded else result
    return result.reshape([1] * x.dim()) if given.get("keepdim") else result


def _split(op: Any, given: dict[str, Any]) -> Any:
    x, dim = given["self"], given["dim"]
    if op is aten.unbind.int:
        return [x.select(dim, index) for index in range(x.size(dim))]
    sizes = [
        part.size(dim)
        for part in _call(op, given, self=x.new_empty(x.shape, device="meta"))
    ]
    starts = itertools.accumulate(sizes, initial=0)
    return [
        aten.slice.Tensor(x, dim, start, start + n) for start, n in zip(starts, sizes)
    ]


def _stack(op: Any, given: dict[str, Any]) -> Any:
    dim, parts = given["dim"], given["tensors"]
    if not all(type(part) is Deferred or is_dense(part) for part in parts):
        return NotImplemented
    return torch.cat([expanded(p, p.shape).unsqueeze(dim) for p in parts], dim)


def _eye(op: Any, given: dict[str, Any]) -> Any:
    shape = given["n"], given.get("m", given["n"])
    rows, columns = (torch.arange(n, device=given["device"]) for n in shape)
    is_one = expanded(rows[:, None], shape) == columns
    return is_one.to(given["dtype"] or torch.get_default_dtype())


def _diagonal_gradient(op: Any, given: dict[str, Any]) -> Any:
    values, shape = given["grad_output"], given["input_sizes"]
    if given["offset"] or list(shape) != [len(values)] * 2:
        return NotImplemented
    places = torch.arange(len(values), device=values.device)
    return torch.where(expanded(places[:, None], shape) == places, values, 0)


def _repeat(op: Any, given: dict[str, Any]) -> Any:
    x, counts = given["self"], given["repeats"]
    if len(counts) != x.dim() or not is_dense(x):
        return NotImplemented
    pairs = list(zip(counts, x.shape))
    spaced = x.reshape([n for size in x.shape for n in (1, size)])
    copies = expanded(spaced, [n for pair in pairs for n in pair])
    copies = copies.clone(memory_format=torch.contiguous_format)
    return aten._unsafe_view(copies, [count * size for count, size in pairs])


def _decomposed(op: Any, given: dict[str, Any]) -> Any:
    if not given["self"].is_contiguous():  # the kernel's result may have other strides
        return NotImplemented
    result = decomposition_table[op](*(given[f.name] for f in op._schema.arguments))
    if op is aten.log_sigmoid_forward.default:  # some backward kernels need its buffer
        return result[0], given["self"].abs().neg().exp()
    return result


_FORMS: dict[Any, Callable[[Any, dict[str, Any]], Any]] = {
    **dict.fromkeys(_DECOMPOSED, _decomposed),
    **dict.fromkeys(CLASS_LOSSES, _class_loss),
    **dict.fromkeys(CLASS_LOSS_GRADIENTS, _class_loss_gradient),
    **dict.fromkeys(POINTWISE_LOSSES, _pointwise_loss),
    **dict.fromkeys((*_REPEATABLE, aten.linalg_vector_norm), _reduced_in_turn),
    **dict.fromkeys((aten.split, aten.split_with_sizes, aten.unbind), _split),
    **dict.fromkeys((aten.unsafe_split, aten.unsafe_split_with_sizes), _split),
    aten.diagonal_backward: _diagonal_gradient,
    aten.eye: _eye,
    aten.mean: _mean,
    aten.repeat: _repeat,
    aten.stack: _stack,
}


def in_simpler_form(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    form = _FORMS.get(op) or _FORMS.get(op.overloadpacket)
    if form is None or op._schema.is_mutable or kwargs.get("pin_memory"):
        return NotImplemented
    return form(op, named(op, args, kwargs))
