"""Which ops can be put off, and what their results will look like."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

from ..process import shares_memory
from .nested import leaves, mapped
from .recipes import Op


_ELEMENTWISE = """
    abs add bfloat16 clamp clip clone contiguous detach div double eq exp float ge gt
    half isfinite isinf isnan le log logsigmoid lt mul nan_to_num ne neg pow sigmoid
    square sub tanh to true_divide __eq__ __ne__ __pow__ __rdiv__ __rsub__
"""
_RESHAPES = ["flatten", "reshape", "squeeze", "unflatten", "unsqueeze", "view"]
# None of these draws random numbers, changes an argument, or has a shape that depends
# on data. Indexing by a mask is the exception, and is put off only if it picks rows.
_OTHERS = """
    __getitem__ movedim narrow permute select swapaxes t transpose masked_fill where
    log_softmax logsumexp softmax all amax amin any argmax argmin gather max mean min
    sum topk binary_cross_entropy_with_logits cross_entropy kl_div mse_loss nll_loss
    cpu
"""
_NAMES = {
    getattr(space, name): (name, space is Tensor)
    for name in (_ELEMENTWISE + _OTHERS).split() + _RESHAPES
    for space in (functional, torch, Tensor)
    if callable(getattr(space, name, None))
}
_CONSTANTS = (bool, int, float, str, torch.dtype, torch.device, torch.memory_format)


def name_of(function: Callable[..., Any]) -> str | None:
    """None if the op cannot be put off."""
    return _NAMES[function][0] if function in _NAMES else None


def target_of(function: Callable[..., Any]) -> Callable[..., Any] | str:
    name, is_method = _NAMES[function]
    return name if is_method else function


def is_elementwise(name: str) -> bool:
    return name in _ELEMENTWISE.split()


def is_constant(value: object) -> bool:
    if isinstance(value, slice):
        return all(map(is_constant, (value.start, value.stop, value.step)))
    return value is None or value is ... or type(value) in _CONSTANTS


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Outcome(NamedTuple):
    # None if the result is not one tensor, and ``nbytes`` is then that of them all.
    layout: Layout | None
    nbytes: int
    # Whether the result is the first argument, and whether it shares its memory.
    is_same: bool = False
    is_view: bool = False


class _Call:
    """A call as a key of the cache below. Slices cannot be hashed, and 1 equals 1.0."""

    def __init__(self, op: Op, arguments: Any) -> None:
        self.op, self.arguments = op, arguments
        self._key = op, repr(arguments)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Call) and self._key == other._key


@functools.lru_cache(maxsize=4096)
def _on_fake_tensors(call: _Call) -> Outcome | None:
    def fake(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        shape, stride, dtype, device = value[0]
        return torch.empty_strided(shape, stride, dtype=dtype, device=device)

    with FakeTensorMode(), torch.no_grad():
        args, kwargs = mapped(fake, call.arguments)
        try:
            result = call.op._replace(keeps_gradient=True).run(args, kwargs)
        except Exception:  # the real op will raise it, or else needs real values
            return None
    if not isinstance(result, Tensor):
        return Outcome(None, sum(part.nbytes for part in result))
    operands = [value for value in leaves((args, kwargs)) if isinstance(value, Tensor)]
    shares = [shares_memory(result, operand) for operand in operands]
    if any(shares[1:]) or (shares[0] and not (args and args[0] is operands[0])):
        return None
    return Outcome(Layout.of(result), result.nbytes, result is operands[0], shares[0])


def outcome_of(op: Op, arguments: Any) -> Outcome | None:
    """None if it cannot be known without the values."""
    boxed = mapped(lambda v: [Layout.of(v)] if isinstance(v, Tensor) else v, arguments)
    return _on_fake_tensors(_Call(op, boxed))


def _spares_the_last_dim(index: Any, rank: int) -> bool:
    items = index if isinstance(index, tuple) else (index,)
    if not items or any(isinstance(item, bool | tuple) for item in items):
        return False
    last = items[-1]
    if isinstance(last, slice) and last == slice(None):
        return True
    taken = sum(
        item.dim()
        if isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)
        else item is not None and item is not ...
        for item in items
    )
    return taken < rank and all(item is not ... for item in items[:-1])


def row_selection(
    name: str, args: Any, outcome: Outcome | None
) -> Callable[[Tensor], Tensor] | None:
    """If an op only picks or regroups rows, the same op for the head's input."""
    shape = args[0].shape if args and isinstance(args[0], Tensor) else ()
    if shape and name == "__getitem__" and _spares_the_last_dim(args[1], len(shape)):
        return lambda rows: rows[args[1]]
    layout = outcome and outcome.layout
    is_reshape = (
        shape and layout and name in _RESHAPES and layout.dtype == args[0].dtype
    )
    if layout and is_reshape and layout.shape[-1:] == shape[-1:]:
        return lambda rows: rows.reshape(*layout.shape[:-1], rows.size(-1))
    return None
