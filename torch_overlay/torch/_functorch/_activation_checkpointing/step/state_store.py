"""Keep the optimizers' state on the device within an allowance, and the rest parked."""

import math
import weakref
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import optim, Tensor

from .link import link_of
from .messages import warn_of_held_state
from .optimizers import copies_of, size_of, why_indivisible
from .parking import (
    elementwise,
    is_parkable,
    is_parked,
    parked_state,
    ParkedState,
    unpark,
)
from .pieces import Reserved, stepping


class StateBytes(NamedTuple):
    """Of the state that can be parked."""

    on_device: int = 0
    parked: int = 0


def _bytes_for(optimizer: optim.Optimizer, param: Tensor) -> StateBytes:
    sizes = [0, 0]
    state = optimizer.state.get(param)
    # The tensors are let go first, or they would seem to be held.
    rows = [(k, is_parked(v), size_of(v)) for k, v in elementwise(param, state)]
    for key, is_away, size in rows:
        if not (isinstance(state, ParkedState) and state.is_held(key)):
            sizes[is_away] += size
    return StateBytes(*sizes)


def _total(parts: Iterable[StateBytes]) -> StateBytes:
    return StateBytes(*map(sum, zip(*parts)))


def _params(optimizer: optim.Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


class StateStore:
    def __init__(self, device: torch.device, may_park: bool) -> None:
        self.device, self.may_park = device, may_park
        # The most bytes that stay on the device, of the state that can be parked.
        self.allowance: float = math.inf
        # For each divisible optimizer, unless it is among those that have changed.
        self._known: weakref.WeakKeyDictionary[optim.Optimizer, StateBytes]
        self._known = weakref.WeakKeyDictionary()
        self._changed: weakref.WeakSet[optim.Optimizer] = weakref.WeakSet()

    def note(self, optimizer: optim.Optimizer) -> None:
        """Its state may have changed. A step with room to spare never counts it."""
        if self.may_park:
            self._changed.add(optimizer)

    @property
    def _bytes(self) -> Mapping[optim.Optimizer, StateBytes]:
        while self._changed:
            self._known.pop(optimizer := self._changed.pop(), None)
            if why_indivisible(optimizer, self.device) is None:
                parts = (_bytes_for(optimizer, param) for param in _params(optimizer))
                self._known[optimizer] = _total(parts)
        return self._known

    def parked(self) -> int:
        return self.count().parked if link_of(self.device).held else 0

    def is_idle(self) -> bool:
        """Whether all state is on the device, and may stay there."""
        return self.allowance == math.inf and not self.parked()

    def count(self) -> StateBytes:
        return _total(self._bytes.values())

    def parked_by(self, optimizer: optim.Optimizer) -> int:
        return self._bytes.get(optimizer, StateBytes()).parked

    def park(self, size: float) -> int:
        """Park at least ``size`` bytes, and little more. Returns the bytes freed."""
        if size <= 0 or not self.count().on_device:
            return 0
        before = self.count().parked
        rows = [
            (_bytes_for(optimizer, param).on_device, optimizer, param)
            for optimizer in list(self._bytes)
            for param in _params(optimizer)
        ]
        rows = sorted((row for row in rows if row[0]), key=lambda row: -row[0])
        rest = sum(row[0] for row in rows)
        try:
            for nbytes, optimizer, param in rows:
                rest -= nbytes
                # A large one stays if the smaller ones are enough.
                if size > 0 and (nbytes <= size or rest < size):
                    keys = [k for k, _ in elementwise(param, optimizer.state[param])]
                    parked = _bytes_for(optimizer, param).parked
                    state = parked_state(optimizer, param)
                    for key in keys:
                        if not state.park(key):
                            warn_of_held_state()
                    size -= _bytes_for(optimizer, param).parked - parked
        finally:
            for optimizer in {row[1] for row in rows}:
                self.note(optimizer)
        return self.count().parked - before

    def keep_allowance(self) -> None:
        if self.allowance < math.inf:
            self.park(self.count().on_device - self.allowance)

    def arrange(self, optimizer: optim.Optimizer, room: float) -> Reserved:
        """Before its step, decide where the state that it has or will make belongs.

        At most ``room`` more bytes come to the device. The host's buffers are allocated
        here, so that a full host is found before anything is updated.
        """
        if optimizer not in self._bytes:
            return {}
        room += self.park(max(self.count().on_device - self.allowance, -room))
        room = min(room, self.allowance - self.count().on_device)
        link, reserved = link_of(self.device), Reserved()
        rows = [(group, p) for group, p in stepping(optimizer) if is_parkable(p)]
        for group, param in sorted(rows, key=lambda row: -size_of(row[1])):
            if optimizer.state.get(param):
                if 0 < (size := _bytes_for(optimizer, param).parked) <= room:
                    room -= size
                    unpark(optimizer, param)
                continue
            sizes = [size_of(param)] * copies_of(optimizer, group)
            if sum(sizes) <= room:
                room -= sum(sizes)
            elif sizes:
                reserved[param] = list(map(link.allocate, sizes))
        self.note(optimizer)
        return reserved
