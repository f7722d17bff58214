"""Run a divisible optimizer's own step on a few parameters, or rows, at a time.

Each piece gets a stand-in for the optimizer, so the real one's groups never change.
Parked state is fetched one piece ahead, and is sent back while the next piece runs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import optim, Tensor

from .link import laid_out_like, link_of, Transfer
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
from .parking import elementwise, is_parkable, is_parked, parked_state


# A parameter is cut at multiples of this many elements. A kernel then takes each
# element through the same vector instructions as it would uncut, for the same bits.
_ALIGNMENT = 2**10
# The state of this many pieces is on the device: coming, being updated, and leaving.
_IN_FLIGHT = 3
# The smallest piece is this share of the parameters, within these bounds.
_LEAST_SHARE, _LEAST_BOUNDS = 1 / 256, (2**13, 2**25)

# For each parameter whose state is yet to be made, the host's buffers for that state.
Reserved = dict[Tensor, list[Tensor]]


def stepping(optimizer: optim.Optimizer) -> Iterator[tuple[Group, Tensor]]:
    for group in optimizer.param_groups:
        yield from ((group, p) for p in group["params"] if p.grad is not None)


def _trainable(optimizer: optim.Optimizer) -> Iterator[Tensor]:
    params = (p for group in optimizer.param_groups for p in group["params"])
    return (p for p in params if p.requires_grad or p.grad is not None)


def _can_cut(optimizer: optim.Optimizer, param: Tensor) -> bool:
    kind, state = kind_of(optimizer), optimizer.state.get(param, {})
    grad = param if param.grad is None else param.grad
    large = [v for v in dict.values(state) if isinstance(v, Tensor) and v.dim()]
    # A CPU's threads end their runs of elements at other places once a tensor is cut.
    # In 16 bits, the last few elements of a run are rounded in another way.
    is_threaded = param.device.type == "cpu" and torch.get_num_threads() > 1
    return (
        kind is not None
        and not (is_threaded and param.element_size() < 4)
        and kind.is_elementwise
        and is_parkable(param)
        and len(large) == len(list(elementwise(param, state)))
        and grad.dtype == param.dtype
        and all(local(t).is_contiguous() for t in (param, grad, *large))
    )


def _bytes_per_byte(optimizer: optim.Optimizer, moves: bool) -> int:
    """What a piece takes while it runs, for each byte of its parameters."""
    # The state of a cut parameter is first made piece by piece, and then copied.
    in_flight = _IN_FLIGHT if moves else 1
    groups = optimizer.param_groups
    sizes = (
        temporaries_of(optimizer, g) + in_flight * copies_of(optimizer, g)
        for g in groups
    )
    return max(1, *sizes)


def _least_size(optimizer: optim.Optimizer) -> int:
    total = sum(map(size_of, _trainable(optimizer)))
    return min(max(int(total * _LEAST_SHARE), _LEAST_BOUNDS[0]), _LEAST_BOUNDS[1])


def least_needs(optimizer: optim.Optimizer, moves: bool) -> int:
    """The bytes that a step in the smallest pieces takes, beside its resident state."""
    uncut = (size_of(p) for p in _trainable(optimizer) if not _can_cut(optimizer, p))
    size = max(_least_size(optimizer), max(uncut, default=0))
    return size * _bytes_per_byte(optimizer, moves)


class _Part:
    """A parameter, or a run of its elements, and the state that goes with that."""

    def __init__(
        self,
        optimizer: optim.Optimizer,
        param: Tensor,
        span: slice | None,
        made: dict[Any, Tensor],
    ) -> None:
        """The parts of one parameter gather its new tensors in ``made``."""
        self._optimizer, self._param, self._span = optimizer, param, span
        self._made, self._link = made, link_of(param.device)
        self.tensor, self.state = param, dict[Any, Any]()
        self.size = self._cut(param).nbytes
        # Where each elementwise entry of ``state`` is kept between steps.
        self._homes: dict[Any, Tensor] = {}

    def _cut(self, tensor: Any) -> Tensor:
        tensor = local(tensor).detach()
        return tensor if self._span is None else tensor.view(-1)[self._span]

    def fetch(self) -> list[Transfer]:
        param, transfers = self._param, []
        if self._span is not None or is_sharded(param):
            self.tensor = self._cut(param)
            self.tensor.grad = self._cut(param.grad)
        state = self._optimizer.state.get(param, {})
        for key, value in dict.items(state):
            # Every part has to count its step from the same number.
            is_shared = self._span is not None and isinstance(value, Tensor)
            is_scalar = is_shared and not value.dim()
            self.state[key] = value.clone() if is_scalar else local(value)
        for key, value in elementwise(param, state):
            home = given = self._cut(value)
            if is_parked(value):
                given = torch.empty_like(home, device=param.device)
                transfers.append(self._link.copy(given, home))
            self.state[key], self._homes[key] = given, home
        return transfers

    def _new_home(self, key: Any, value: Tensor, reserved: Reserved) -> Tensor:
        if key not in self._made:
            like = value
            if self._span is not None:
                like = value.new_empty(local(self._param).shape, device="meta")
            buffers = reserved.get(self._param)
            if buffers and buffers[-1].nbytes == like.nbytes:
                self._made[key] = laid_out_like(buffers.pop(), like)
            else:
                self._made[key] = (
                    value if like is value else value.new_empty(like.shape)
                )
        return self._cut(self._made[key])

    def store(self, reserved: Reserved) -> list[Transfer]:
        """The real state gets its new entries only once the last part has run."""
        param, transfers, rest = self._param, [], {}
        for key, value in self.state.items():
            is_large = isinstance(value, Tensor) and value.shape == self.tensor.shape
            if key not in self._homes and not (is_large and value.dim()):
                rest[key] = value
                continue
            if (home := self._homes.get(key)) is None:
                home = self._new_home(key, value, reserved)
            if is_parked(home):
                transfers.append(self._link.copy(home, value))
            elif home.data_ptr() != value.data_ptr():
                home.copy_(value)
        if self.state and (
            self._span is None or self._span.stop >= local(param).numel()
        ):
            self._commit(rest)
        self.state, self._homes, self.tensor = {}, {}, param
        return transfers

    def _commit(self, rest: dict[Any, Any]) -> None:
        param, optimizer = self._param, self._optimizer
        if any(map(is_parked, self._made.values())):
            parked_state(optimizer, param)
        state, changes = optimizer.state[param], {}
        for key in self.state:  # in the order that the step would have given them
            old = dict.get(state, key)
            if key in self._made and (old is None or local(old) is not self._made[key]):
                changes[key] = with_local(param, self._made[key])
            elif key in rest and rest[key] is not local(old):
                is_ours = isinstance(old, Tensor) and self._span is not None
                changes[key] = old.copy_(rest[key]) if is_ours else rest[key]  # type: ignore[union-attr]
        state.update(changes)


def _parts(optimizer: optim.Optimizer, param: Tensor, size: int) -> Iterator[_Part]:
    made: dict[Any, Tensor] = {}
    if size_of(param) <= size or not _can_cut(optimizer, param):
        yield _Part(optimizer, param, None, made)
        return
    length = max(size // param.element_size() // _ALIGNMENT, 1) * _ALIGNMENT
    for start in range(0, local(param).numel(), length):
        yield _Part(optimizer, param, slice(start, start + length), made)


def _pieces(optimizer: optim.Optimizer, size: int) -> list[tuple[Group, list[_Part]]]:
    pieces: list[tuple[Group, list[_Part]]] = []
    used = 0
    for group, param in stepping(optimizer):
        for part in _parts(optimizer, param, size):
            if not pieces or pieces[-1][0] is not group or used + part.size > size:
                pieces.append((group, []))
                used = 0
            pieces[-1][1].append(part)
            used += part.size
    return pieces


def _run(
    optimizer: optim.Optimizer,
    step: Callable[..., object],
    group: Group,
    parts: list[_Part],
) -> None:
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer))  # with what a GradScaler has set
    stand_in.param_groups = [{**group, "params": [part.tensor for part in parts]}]
    stand_in.state = defaultdict(dict, {part.tensor: part.state for part in parts})
    step(stand_in)


def step_in_pieces(
    optimizer: optim.Optimizer,
    step: Callable[..., object],
    device: torch.device,
    room: float,
    reserved: Reserved,
) -> None:
    """``step`` is the class's own, with no hooks. Pieces take about ``room`` bytes."""
    size = int(room / _bytes_per_byte(optimizer, moves=True))
    pieces = _pieces(optimizer, max(size, _least_size(optimizer)))

    def fetch(index: int) -> list[Transfer]:
        parts = pieces[index][1] if index < len(pieces) else ()
        return [transfer for part in parts for transfer in part.fetch()]

    def wait(transfers: list[Transfer]) -> None:
        while transfers:
            transfers.pop().wait()

    coming, leaving = fetch(0), list[Transfer]()
    try:
        for index, (group, parts) in enumerate(pieces):
            wait(coming)
            coming = fetch(index + 1)
            _run(optimizer, step, group, parts)
            wait(leaving)
            leaving = [t for part in parts for t in part.store(reserved)]
    finally:
        wait(coming + leaving)
        if link_of(device).held:
            link_of(device).synchronize()
