"""Run a divisible optimizer's own step on a few parameters, or rows, at a time.

Each piece gets a stand-in for the optimizer, so the real one's groups never change.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import optim, Tensor

from ..memory.pager import Pager
from ..memory.pages import Page
from .optimizers import (
    copies_of,
    Group,
    is_sharded,
    kind_of,
    local,
    size_of,
    temporaries_of,
    with_local,
)


# A parameter is cut at multiples of this many elements. A kernel then takes each
# element through the same vector instructions as it would uncut, for the same bits.
_ALIGNMENT = 2**10
# The smallest piece is this share of the parameters, within these bounds.
_LEAST_SHARE, _LEAST_BOUNDS = 1 / 256, (2**13, 2**25)


def _stepping(optimizer: optim.Optimizer) -> Iterator[tuple[Group, Tensor]]:
    for group in optimizer.param_groups:
        yield from ((group, p) for p in group["params"] if p.grad is not None)


def _is_large(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _can_cut(optimizer: optim.Optimizer, param: Tensor) -> bool:
    kind, state = kind_of(optimizer), optimizer.state.get(param, {})
    tensors: list[Any] = [param, param.grad, *filter(_is_large, state.values())]
    # A CPU's threads end their runs of elements at other places once a tensor is cut.
    # In 16 bits, the last few elements of a run are rounded in another way.
    is_threaded = param.is_cpu and torch.get_num_threads() > 1
    return (
        kind is not None
        and kind.is_elementwise
        and not (is_threaded and param.element_size() < 4)
        and tensors[1].dtype == param.dtype
        and all(t.shape == param.shape and local(t).is_contiguous() for t in tensors)
    )


def _bytes_per_byte(optimizer: optim.Optimizer) -> int:
    """What a piece takes while it runs, for each byte of its parameters."""
    # The state of a cut parameter is first made piece by piece, and then copied.
    groups = optimizer.param_groups
    return max(
        1, *(temporaries_of(optimizer, g) + copies_of(optimizer, g) for g in groups)
    )


def _least_size(optimizer: optim.Optimizer) -> int:
    total = sum(size_of(param) for _, param in _stepping(optimizer))
    return min(max(int(total * _LEAST_SHARE), _LEAST_BOUNDS[0]), _LEAST_BOUNDS[1])


def least_needs(optimizer: optim.Optimizer) -> int:
    """The bytes that a step in the smallest pieces takes, beside its state."""
    params = (param for _, param in _stepping(optimizer))
    uncut = (size_of(param) for param in params if not _can_cut(optimizer, param))
    return max(_least_size(optimizer), *uncut, 0) * _bytes_per_byte(optimizer)


class _Part:
    """A parameter, or a run of its elements, and the state that goes with that."""

    def __init__(
        self,
        optimizer: optim.Optimizer,
        param: Tensor,
        span: slice | None,
        made: dict[Any, Tensor],
    ) -> None:
        """The parts of one parameter gather its new state tensors in ``made``."""
        self._optimizer, self._param, self._span = optimizer, param, span
        self._made, self.size = made, self._cut(param).nbytes
        self.tensor, self.state = param, dict[Any, Any]()

    @property
    def is_last(self) -> bool:
        """Whether no part of its parameter comes after it."""
        return self._span is None or self._span.stop >= local(self._param).numel()

    def _cut(self, tensor: Any) -> Tensor:
        tensor = local(tensor)
        if self._span is None:
            return tensor.detach()
        # Only the first part shares the tensor's version, which then grows as it would.
        return (tensor.data if self._span.start else tensor.detach()).view(-1)[
            self._span
        ]

    def open(self) -> None:
        param = self._param
        if self._span is None and not is_sharded(param):
            self.state = self._optimizer.state[param]
            return
        self.tensor = self._cut(param)
        self.tensor.grad = self._cut(param.grad)
        for key, value in self._optimizer.state.get(param, {}).items():
            if _is_large(value):
                value = self._cut(value)
            elif isinstance(value, Tensor):  # each part counts from the same step
                value = local(value).clone()
            self.state[key] = value

    def close(self) -> None:
        """Store this part's state. New entries appear only after the last part."""
        param, state = self._param, self._optimizer.state[self._param]
        if self.state is state:
            if not state:  # as for SGD with no momentum
                del self._optimizer.state[param]
            return
        for key, value in self.state.items():
            if _is_large(value) and state.get(key) is None:
                if self._span is None:
                    self._made[key] = value
                    continue
                if key not in self._made:
                    self._made[key] = value.new_empty(local(param).shape)
                self._cut(self._made[key]).copy_(value)
        if self.is_last:
            for key, value in self.state.items():
                if key in self._made:
                    state[key] = with_local(param, self._made[key])
                elif not isinstance(old := state.get(key), Tensor):
                    state[key] = value
                elif not _is_large(value):
                    local(old).copy_(value)
        if not state:
            del self._optimizer.state[param]
        self.tensor, self.state = param, {}

    def own_state(self) -> list[Any]:
        state = self._optimizer.state.get(self._param, {})
        return [local(value) for value in (*state.values(), *self._made.values())]

    def operands(self) -> list[Any]:
        return [local(self._param), local(self._param.grad), *self.own_state()]


def _parts(optimizer: optim.Optimizer, param: Tensor, size: int) -> Iterator[_Part]:
    made: dict[Any, Tensor] = {}
    if size_of(param) <= size or not _can_cut(optimizer, param):
        yield _Part(optimizer, param, None, made)
        return
    length = max(size // param.element_size() // _ALIGNMENT, 1) * _ALIGNMENT
    for start in range(0, local(param).numel(), length):
        yield _Part(optimizer, param, slice(start, start + length), made)


_Piece = tuple[Group, list[_Part]]


def _pieces(optimizer: optim.Optimizer, size: int) -> list[_Piece]:
    pieces: list[_Piece] = []
    used = 0
    for group, param in _stepping(optimizer):
        for part in _parts(optimizer, param, size):
            if not pieces or pieces[-1][0] is not group or used + part.size > size:
                pieces.append((group, []))
                used = 0
            pieces[-1][1].append(part)
            used += part.size
    return pieces


def _step_piece(
    optimizer: optim.Optimizer,
    step: Callable[..., object],
    group: Group,
    parts: list[_Part],
) -> None:
    for part in parts:
        part.open()
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer))  # with what a GradScaler has set
    stand_in.param_groups = [{**group, "params": [part.tensor for part in parts]}]
    stand_in.state = defaultdict(dict, {part.tensor: part.state for part in parts})
    step(stand_in)
    del stand_in
    for part in parts:
        part.close()


def step_in_pieces(
    optimizer: optim.Optimizer, step: Callable[..., object], pager: Pager, room: int
) -> None:
    """Run the class's own ``step``, with no hooks, on pieces of ``room`` bytes."""

    def pages(parts: list[_Part], of: Callable[[_Part], list[Any]]) -> list[Page]:
        return pager.pages_of(tensor for part in parts for tensor in of(part))

    size = max(room // _bytes_per_byte(optimizer), _least_size(optimizer))
    new = [param for _, param in _stepping(optimizer) if param not in optimizer.state]
    for group, parts in _pieces(optimizer, size):
        if pager.device.type != "cpu":
            # An update goes over each tensor several times, so it is worth a fetch.
            pager.fetch_all(pages(parts, _Part.operands))
        _step_piece(optimizer, step, group, parts)
        if pager.guide is None:  # state is not needed again until the next update
            pager.demote(pages(parts, _Part.own_state))
    for param in new:  # a cut parameter's entry was made later than it would have been
        if param in optimizer.state:
            optimizer.state[param] = optimizer.state.pop(param)
