"""What a deferred tensor and its views have in place of their values."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._functorch._activation_checkpointing.units.tape.buffers import layout_of

from .computing import computing, one_at_a_time
from .planning import steps_behind
from .running import as_a_sink, narrowed, run
from .steps import Leaf, Step, Value
from .ways import RESHAPES


aten = torch.ops.aten
_unread: weakref.WeakKeyDictionary[Contents, None] = weakref.WeakKeyDictionary()


class Contents:
    """The recipe for one storage's values. The storage is empty until they are read."""

    def __init__(self, value: Value, meta: Tensor, is_large: bool) -> None:
        # None once they have been read.
        self.value: Value | None = value
        self.meta, self.is_large = meta, is_large
        with torch._C._DisableTorchDispatch():
            self.empty = torch.empty(0, dtype=meta.dtype, device=value.step.device)
        self.storage: UntypedStorage = self.empty.untyped_storage()
        _unread[self] = None

    def _allocate(self) -> Tensor:
        if not self.storage.nbytes():
            self.storage.resize_(self.meta.untyped_storage().nbytes())
        with torch.inference_mode(False):
            return layout_of(self.meta).on(self.storage)

    def read(self) -> None:
        with one_at_a_time, computing():
            if self.value is None:
                return
            behind = set(steps_behind([self.value.step]))
            group = {as_a_sink(self.value): self}
            # The small results of a backward wait so that several can share one run.
            for other in [other for other in list(_unread) if not other.is_large]:
                own = steps_behind([other.value.step]) if other.value else ()
                if other is not self and other.value and not behind.isdisjoint(own):
                    group.setdefault(as_a_sink(other.value), other)
            for sink in run({sink: [own._allocate()] for sink, own in group.items()}):
                group[sink].value = None
                _unread.pop(group[sink], None)


def read_all() -> None:
    for contents in list(_unread):
        contents.read()


def _places(square: Value) -> Leaf:
    """For each row, the column of its diagonal."""
    with computing():
        return Leaf(torch.arange(len(square.meta), device=square.step.device)[:, None])


class View:
    """The view ops that lead from some contents to one tensor."""

    def __init__(self, parent: View | None, op: Any = None, args: Any = ()) -> None:
        """``args`` are the view op's arguments after the tensor, by position."""
        self._parent, self._op, self._args = parent, op, args
        self._base: Value | None = None

    def value(self, base: Value) -> Value:
        """This view's recipe, given the contents' present one."""
        if self._parent is None:
            return base
        if base is not self._base:
            self._value, self._base = self._of(self._parent.value(base)), base
        return self._value

    def _of(self, parent: Value) -> Value:
        device, op, args = parent.step.device, self._op, self._args
        if op is aten.diagonal.default:
            column = Step.of(aten.gather.default, device, parent, 1, _places(parent))
            return Step.of(aten.select.int, device, column, 1, 0)
        value = Step.of(op, device, parent, *args)
        is_small = 0 < 2 * value.meta.numel() <= parent.meta.numel()
        if is_small and op in (aten.select.int, aten.slice.Tensor):
            # Only those rows need to be computed.
            dim = args[0] % parent.meta.dim()
            places = range(parent.meta.size(dim))
            if op is aten.select.int:
                span = range(start := places[args[1]], start + 1)
            else:
                span = places[slice(*args[1:])]
            if span.step == 1 and (part := narrowed(parent, dim, span)):
                return Step.of(aten.reshape.default, device, part, value.meta.shape)
        return value

    def written(self, base: Value, new: Value) -> Value | None:
        """The contents once this view has that value. None if that is not known."""
        if self._parent is None:
            return new
        parent, device = self._parent.value(base), base.step.device
        if self._op.overloadpacket in RESHAPES:
            new = Step.of(aten.reshape.default, device, new, parent.meta.shape)
        elif self._op is aten.select.int:
            new = Step.of(aten.select_scatter.default, device, parent, new, *self._args)
        elif self._op is aten.slice.Tensor:
            new = Step.of(aten.slice_scatter.default, device, parent, new, *self._args)
        elif self._op is aten.diagonal.default:
            new = Step.of(aten.unsqueeze.default, device, new, 1)
            new = Step.of(aten.scatter.src, device, parent, 1, _places(parent), new)
        else:
            return None
        return self._parent.written(base, new)
