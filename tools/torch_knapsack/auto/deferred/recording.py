"""Decide what becomes of an op on deferred tensors: it is put off, or it runs now."""

import functools
import re
from typing import Any

import torch
from torch import Tensor
from torch._functorch._activation_checkpointing.graphs.autograd_nodes import in_backward
from torch._functorch._activation_checkpointing.memory.autocast import autocasts_inside
from torch._functorch._activation_checkpointing.memory.ledger import is_dense
from torch._functorch._activation_checkpointing.memory.ops import (
    facts_of,
    tensors_in,
    written_by,
)
from torch._functorch._activation_checkpointing.units.tape.buffers import (
    is_plain,
    layout_of,
)
from torch.utils import _pytree as pytree

from ..process import pager_of
from .computing import computing
from .contents import View
from .cuts import counts_of
from .planning import leaves_behind
from .running import computed, empty_like, run
from .simpler import in_simpler_form, named
from .steps import form_of, Leaf, mapped, Step, Value
from .tensor import Deferred, deferred_results, expanded
from .ties import Grid, grid_to_repeat
from .ways import has_a_way, RESHAPES


aten = torch.ops.aten
# A loop must not grow a recipe without end.
_MOST_DEPTH = 96
# A tensor of this share of the target is large, whatever it is made from.
_LARGE = 1 / 4
# Limits on a recipe, for a result under _LARGE and for one over it: the most matmuls in
# a row behind the result, and the most that its leaves may take, as a share of its
# size.
_MOST_PRODUCTS, _MOST_HELD = (2, 4), (0.9, 2.5)
_FACTORY = re.compile(r"(?:new_)?(zeros|ones|full|empty)(?:_like)?")
# For operands that are not contiguous, their meta kernels give other strides.
_OTHER_STRIDES = aten.copysign, aten.xlogy
_IDENTITIES = aten.detach.default, aten.alias.default


def _is_unread(value: Any) -> bool:
    return type(value) is Deferred and value.contents.value is not None


def _operand(tensor: Tensor) -> Leaf | Value:
    if type(tensor) is not Deferred:
        return Leaf(tensor)
    return tensor.recipe or Leaf(tensor.alias())


def _as_indices(args: Any) -> tuple[Any, Any]:
    """Replace a mask of the first dimensions by the places that it picks."""
    source, indices, *rest = args
    mask: Any = indices[0] if len(indices) == 1 else None
    is_mask = mask is not None and mask.dtype == torch.bool and mask.dim()
    if not is_mask or mask.shape != source.shape[: mask.dim()] or _is_unread(mask):
        return args, None
    with computing():
        mask = mask.to(source.device)
        return (source, mask.nonzero().unbind(1), *rest), counts_of(mask)


def step_of(
    op: Any, args: Any, kwargs: dict[str, Any], device: torch.device
) -> Step | None:
    """The op as a step; None if it has no slices. Large operands are on ``device``."""
    facts, counts = facts_of(op), None
    if not facts.is_aten or facts.is_seeded or op._schema.is_mutable or facts.written:
        return None
    if autocasts_inside(op):  # a recipe runs with autocast off
        return None
    # In 16 bits, a layer norm's statistics have the type that its meta kernel gives
    # them only on CUDA.
    if (
        op is aten.native_layer_norm.default
        and args[0].itemsize < 4
        and not args[0].is_cuda
    ):
        return None
    is_indexing = op.overloadpacket in (aten.index, aten.index_put)
    for tensor in tensors_in((*args, *kwargs.values())):
        is_near = tensor.device == device or (
            tensor.is_cpu and (is_indexing or not tensor.dim())
        )
        if not tensor.numel() and op is not aten.cat.default:
            return None
        if not (
            is_near
            and (type(tensor) is Deferred or is_dense(tensor))
            and is_plain(tensor)
        ):
            return None
    if is_indexing:
        args, counts = _as_indices(args)
    if (op.overloadpacket in _OTHER_STRIDES or op is aten.pow.Scalar) and not all(
        tensor.is_contiguous() for tensor in tensors_in(args)
    ):
        return None
    if kwargs.get("pin_memory") or kwargs.get("layout") not in (None, torch.strided):
        return None
    if (form := form_of(op, args, kwargs)) is None or not form.results[0].numel():
        return None
    if (own := kwargs.get("device")) is not None and own.type != device.type:
        if kwargs.get("non_blocking"):  # the host would read each slice too early
            return None
        device = own
    elif own is not None and own.index not in (None, device.index):
        return None
    if kind := _FACTORY.fullmatch(op.overloadpacket.__name__):
        meta, fill = (
            form.results[0],
            named(op, args, kwargs).get("fill_value", kind[1] == "ones"),
        )
        options = {"dtype": meta.dtype, "device": device}
        step = Step.of(aten.full.default, device, meta.shape, fill, **options).step
        step.form = step.form._replace(results=form.results)  # which has its strides
        step.seed = max(
            (t.recipe.step.seed for t in args[:1] if _is_unread(t)), default=0
        )
        return step
    if op.overloadpacket in RESHAPES and form.results[0].dtype == args[0].dtype:
        op, args = aten.reshape.default, (args[0], form.results[0].shape)
    with computing():
        args, kwargs = mapped(_operand, (args, kwargs))
        step = Step(op, args, kwargs, form, device)
    step.counts = counts
    return step if step.depth <= _MOST_DEPTH and has_a_way(step) else None


def _holds_too_much(step: Step, most: float) -> bool:
    """Whether the recipe's leaves take over ``most`` bytes.

    A running average, say, would otherwise keep all that it has been given.
    """
    leaves = leaves_behind([step])
    copies = sum(leaf.size for leaf in leaves if leaf.is_parameter and leaf.is_a_copy)
    return sum(step.held.values()) + copies > most


def _is_dear(step: Step) -> bool:
    """Whether it is costly, and would run again for each of its several results."""
    return len(step.form.results) > 1 and facts_of(step.op).rereads


def _stays_large(step: Step) -> bool:
    """Whether its result is worth putting off in its turn."""
    values = [operand for operand in step.operands if isinstance(operand, Value)]
    meta, pager = step.form.results[0], pager_of(step.device)
    if pager is None or any(value.step.device != step.device for value in values):
        return False
    if _is_dear(step):
        return False
    most = max((value.step.largest for value in values), default=0)
    is_huge = (
        pager.policy.limit != "lowest" and meta.nbytes > _LARGE * pager.limit.target
    )
    if 2 * meta.numel() <= 3 * step.seed or not (is_huge or 4 * meta.numel() >= most):
        return False
    # These limits keep a model's residual stream from becoming one recipe, from its
    # first layer on.
    size = meta.numel() * max(meta.itemsize, 4 * (not meta.is_floating_point()))
    is_short = in_backward() or step.products <= _MOST_PRODUCTS[is_huge]
    return is_short and not _holds_too_much(step, _MOST_HELD[is_huge] * size)


def _run_now(step: Step, like: Grid | None = None) -> Any:
    outs = [empty_like(meta, step.device) for meta in step.form.results]
    run({step: outs}, like)
    return pytree.tree_unflatten(outs, step.form.structure)


def _on_values(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the op as it is, on ordinary tensors."""
    facts, aliases = facts_of(op), dict[int, tuple[Tensor, Deferred]]()
    may_alias = (
        not facts.is_aten or op.is_view or op._schema.is_mutable or facts.written
    )

    def value(tensor: Tensor) -> Tensor:
        if type(tensor) is not Deferred:
            return tensor
        alias = tensor.alias() if may_alias else tensor.snapshot()
        aliases[id(alias)] = alias, tensor
        return alias

    args, kwargs = pytree.tree_map_only(Tensor, value, (args, kwargs))
    result = op(*args, **kwargs)
    if not facts.written:
        return result
    for alias in written_by(facts, args, kwargs):  # its shape may have changed
        if (pair := aliases.get(id(alias))) is not None:
            with torch._C._DisableTorchDispatch():
                pair[1].set_(alias.untyped_storage(), *layout_of(alias)[:3])
    return pytree.tree_map_only(Tensor, lambda t: aliases.get(id(t), (t, t))[1], result)


def _view(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    source, view = args[0], args[0].view_ops
    if op in _IDENTITIES:
        meta = source
    else:
        if len(tensors_in(args)) > 1:  # it makes a nested tensor
            return NotImplemented
        with torch._C._DisableTorchDispatch():
            whole = source.contents.meta
            meta = op(
                layout_of(source).on(whole.untyped_storage()), *args[1:], **kwargs
            )
        if (
            not isinstance(meta, Tensor)
            or meta.dtype != source.dtype
            or not is_plain(meta)
        ):
            return NotImplemented
        if op.overloadpacket in RESHAPES:
            view = View(view, aten.reshape.default, (meta.shape,))
        elif op is aten.diagonal.default and source.shape == (len(meta),) * 2:
            view = View(view, op)
        elif step_of(op, args, kwargs, source.device) is None:
            return NotImplemented
        else:
            given = named(op, args, kwargs)
            formals = (f for f in op._schema.arguments[1:] if not f.kwarg_only)
            view = View(view, op, [given[formal.name] for formal in formals])
    is_inference = source.is_inference() and torch.is_inference_mode_enabled()
    with torch.inference_mode(is_inference):
        return Deferred.of(source.contents, view, meta)


@functools.cache
def _functional(op: Any) -> Any:
    """The op that returns what ``op`` writes to its first operand, or None."""
    if op is aten._index_put_impl_.default:
        return aten.index_put.default
    name = op.overloadpacket.__name__
    packet = getattr(aten, name[:-1], None) if name.endswith("_") else None
    types = [str(formal.type) for formal in op._schema.arguments]
    for other in (getattr(packet, n) for n in packet.overloads()) if packet else ():
        is_alike = [str(formal.type) for formal in other._schema.arguments] == types
        if is_alike and not (other.is_view or other._schema.is_mutable):
            return other
    return None


def _in_place(op: Any, args: Any, kwargs: dict[str, Any], device: torch.device) -> Any:
    target, functional = args[0], _functional(op)
    if functional is None or torch.Tag.inplace_view in op.tags:
        return NotImplemented
    args = args[: len(functional._schema.arguments)]
    step = step_of(functional, args, kwargs, device)
    if step is None or len(step.form.results) > 1:
        return NotImplemented
    meta, value = step.form.results[0], Value(step)
    if meta.shape != target.shape or not torch.can_cast(meta.dtype, target.dtype):
        return NotImplemented
    if not _is_unread(target):
        target.copy_(computed(value))
        return target
    if _holds_too_much(step, _MOST_HELD[True] * target.contents.meta.nbytes):
        return NotImplemented
    if meta.dtype != target.dtype:
        value = Step.of(aten._to_copy.default, device, value, dtype=target.dtype)
    if (new := target.view_ops.written(target.contents.value, value)) is None:
        return NotImplemented
    target.contents.value = new
    return target


def _dropout(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Defer a dropout. Its mask is drawn whole, as in eager mode, and kept as bool."""
    x, given = args[0], named(op, args, kwargs)
    if not x.is_floating_point() or not _is_unread(x) or given.get("train") is False:
        return NotImplemented
    with computing():
        if op is aten.native_dropout.default:
            mask = op(torch.empty_like(x.contents.meta, device=x.device), *args[1:])[1]
        else:  # a CPU draws the same numbers for any type
            dtype = torch.bool if x.is_cpu else x.dtype
            blank = torch.empty_like(x.contents.meta, dtype=dtype, device=x.device)
            mask = op(blank, *args[1:], **kwargs).bool()
    if op is not aten.native_dropout.default:
        return x.copy_(mask)
    scale = 0.0 if given["p"] == 1 else 1 / (1 - given["p"])
    return aten.native_dropout_backward.default(x, mask, scale), mask


def _put_off(op: Any, args: Any, kwargs: dict[str, Any], device: torch.device) -> Any:
    facts = facts_of(op)
    if op in (aten.native_dropout.default, aten.bernoulli_.float):
        is_whole = type(x := args[0]) is Deferred and layout_of(x) == layout_of(
            x.contents.meta
        )
        return _dropout(op, args, kwargs) if is_whole else NotImplemented
    if (result := in_simpler_form(op, args, kwargs)) is not NotImplemented:
        return result
    if op.is_view or op is aten._unsafe_view.default:
        return _view(op, args, kwargs)
    if facts.written:
        is_first = facts.written == ((0, "self"),) and isinstance(args[0], Tensor)
        return _in_place(op, args, kwargs, device) if is_first else NotImplemented
    if (step := step_of(op, args, kwargs, device)) is None:
        if op.overloadpacket.__name__.startswith("new_"):  # it needs no values
            return op(args[0].contents.empty, *args[1:], **kwargs)
        return NotImplemented
    if (grid := grid_to_repeat(step)) is not None:
        mask = expanded(_run_now(step, grid), step.form.results[0].shape)
        mask.recipe.step.seed = step.seed  # type: ignore[attr-defined]
        return mask
    if _stays_large(step):
        return deferred_results(step)
    is_pending = in_backward() and step.device == device and len(step.form.results) == 1
    return deferred_results(step, is_large=False) if is_pending else _run_now(step)


def start(op: Any, args: Any, kwargs: dict[str, Any], device: torch.device) -> Any:
    """A deferred result for an op on ordinary tensors, or else NotImplemented."""
    if op.overloadpacket in (aten.diagonal_backward, aten.eye, aten.repeat, aten.stack):
        return in_simpler_form(op, args, kwargs)
    step = step_of(op, args, kwargs, device)
    if step is None or step.device != device or _is_dear(step):
        return NotImplemented
    return deferred_results(step)


def record(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    facts = facts_of(op)
    unread: list[Any] = list(filter(_is_unread, tensors_in((*args, *kwargs.values()))))
    if facts.is_composite:  # autograd has not taken it apart
        result = op.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
    if not getattr(op, "is_view", False) and op is not aten._unsafe_view.default:
        for tensor in unread:
            if not tensor.contents.is_large:
                tensor.contents.read()
    if facts.is_aten and (unread := list(filter(_is_unread, unread))):
        result = _put_off(op, args, kwargs, unread[0].device)
        if result is not NotImplemented:
            return result
    return _on_values(op, args, kwargs)


Deferred.recorder = staticmethod(record)
