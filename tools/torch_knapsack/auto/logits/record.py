"""Decide what becomes of an op on deferred tensors: it is put off, or it runs now."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch._activation_checkpointing.graphs.autograd_nodes import in_backward

from ..process import (
    Autocast,
    has_saved_tensor_hooks,
    is_transformed,
    would_be_paged,
)
from .nested import leaves, mapped
from .operands import Leaf
from .ops import (
    is_constant,
    is_elementwise,
    Layout,
    name_of,
    Outcome,
    outcome_of,
    row_selection,
    target_of,
)
from .recipes import Op, Program, Recipe
from .running import computed, plain_modes
from .tensor import Deferred


# A tensor counts as small if it has under this share of the logits' elements.
_SMALL = 1 / 4
# A loss holds about this many tensors of the logits' size at once.
_COPIES = 4
# A loop must not grow a recipe without end.
_MOST_STEPS = 64


def may_defer() -> bool:
    """False where autograd or a tracer has to see each op as it happens."""
    # Forward-mode gradients are off in a Function's forward, and in inference mode.
    is_outside = torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    return is_outside and not (
        has_saved_tensor_hooks() or in_backward() or is_transformed()
    )


def is_worth_slicing(nbytes: int, device: torch.device) -> bool:
    return would_be_paged(_COPIES * nbytes, device)


def _as_tuples(value: Any) -> Any:
    """Sizes and dims may come as lists, which the script could change later."""
    is_sizes = isinstance(value, list | torch.Size) and all(
        type(n) is int for n in value
    )
    return tuple(value) if is_sizes else value


def _is_unread(value: object) -> bool:
    return type(value) is Deferred and not value.is_read


def _recipe(op: Op, arguments: Any, copies: bool) -> Recipe:
    def part(value: Any) -> Any:
        if _is_unread(value):
            value.recipe.watch.has_users = True
            return value.recipe
        if not isinstance(value, Tensor):
            return value
        is_copied = copies or value.is_inference()
        return Leaf.copy_of(value, op.keeps_gradient) if is_copied else Leaf(value)

    return Recipe(op, mapped(part, arguments))


def _shortcut(
    op: Op, source: Deferred, select: Callable[[Tensor], Tensor]
) -> tuple[Recipe, Outcome] | None:
    """An op that picks rows, done to the head's input instead."""
    shapes = []

    def noting(hidden: Tensor) -> Tensor:
        shapes.append((rows := select(hidden)).shape)
        return rows

    with plain_modes(op.autocast.device, op.keeps_gradient):
        recipe = source.recipe and source.recipe.on_rows(noting)
    if recipe is None:
        return None
    recipe.op = recipe.op._replace(keeps_gradient=op.keeps_gradient)
    shape = (*shapes[0][:-1], source.size(-1))
    stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    layout = Layout(shape, stride, source.dtype, source.device)
    return recipe, Outcome(layout, layout.nbytes)


def record(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The op's result, or NotImplemented if the tensors have to be read for it."""
    if (name := name_of(function)) is None or "out" in kwargs or not may_defer():
        return NotImplemented
    arguments = args, tuple(kwargs.items())
    if name != "__getitem__":
        arguments = mapped(_as_tuples, arguments)
    arguments = mapped(
        lambda v: v.value if type(v) is Deferred and v.is_read else v, arguments
    )
    tensors = [value for value in leaves(arguments) if not is_constant(value)]
    unread = list(filter(_is_unread, tensors))
    others = [tensor for tensor in tensors if not _is_unread(tensor)]
    is_plain = all(
        type(t) in (Tensor, torch.nn.Parameter) and t.layout == torch.strided
        for t in others
    )
    if not unread or not is_plain:
        return NotImplemented
    first, device = tensors[0], unread[0].device
    has_gradient = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    op = Op(
        target_of(function),
        has_gradient and name != "detach",
        Autocast.current(device.type),
    )
    # Fake tensors cannot tell how many rows a mask picks, or if an index is in range.
    is_by_data = name == "__getitem__" and len(tensors) > 1
    outcome, shortcut = None if is_by_data else outcome_of(op, arguments), None
    if outcome is not None and (outcome.is_same or outcome.is_view):
        if not _is_unread(first):
            return NotImplemented
        if outcome.is_same:
            return first
    select = row_selection(name, arguments[0], outcome)
    is_alone = len(unread) == 1 and unread[0] is first
    if select and is_alone and (found := _shortcut(op, first, select)):
        shortcut, outcome = found[0], outcome or found[1]
    if outcome is None:
        return NotImplemented
    layout, most = outcome.layout, max(tensor.numel() for tensor in unread)
    if layout is not None and not layout.dtype.is_floating_point:
        op = op._replace(keeps_gradient=False)
    is_large = layout is not None and math.prod(layout.shape) > _SMALL * most
    is_put_off = (
        layout is not None
        and layout.device == device
        and (
            outcome.is_view
            or shortcut is not None
            or (is_large and all(t.numel() <= _SMALL * most for t in others))
        )
    )
    recipe = _recipe(op, arguments, copies=is_put_off)
    recipe.shortcut, recipe.nbytes = shortcut, outcome.nbytes
    recipe.is_elementwise = is_elementwise(name) and len(tensors) == 1
    program = Program(recipe, takes_shortcuts=True)
    if layout and is_put_off and (outcome.is_view or len(program.steps) < _MOST_STEPS):
        viewed = first if outcome.is_view else None
        return Deferred.of(recipe, layout, viewed, unread[0].hidden)
    return computed(recipe, compiles=not is_large)


Deferred.recorder = staticmethod(record)
