"""Where a tensor holds the axis that is sliced, and which part of it a slice has."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


@dataclass(eq=False)
class Counts:
    """How many elements a mask picks before each place along its ``dim``."""

    dim: int
    before: Sequence[int]


_counts: weakref.WeakValueDictionary[object, Counts] = weakref.WeakValueDictionary()


def counts_of(mask: Tensor) -> Counts:
    """A mask's counts. Equal masks get the same object. The host waits for them."""
    dim = next((dim for dim, size in enumerate(mask.shape) if size > 1), 0)
    before = (0, *mask.reshape(mask.size(dim), -1).sum(1).cumsum(0).tolist())
    return _counts.setdefault((dim, before), Counts(dim, before))


class Cut(NamedTuple):
    """Dimension ``dim`` is ``outer`` runs of places, with ``inner`` elements in each.

    Place p of the axis is place ``p + shift`` here, if that is from ``low`` to
    ``high``. With ``counts``, the tensor has only the rows that a mask picks from those
    places.
    """

    dim: int
    high: int
    outer: int = 1
    inner: int = 1
    low: int = 0
    shift: int = 0
    counts: Counts | None = None

    @property
    def is_simple(self) -> bool:
        return self.outer == self.inner == 1 and self.counts is None

    def places(self, span: range) -> range:
        start, stop = (
            min(max(end + self.shift, self.low), self.high)
            for end in (span.start, span.stop)
        )
        if self.counts is None:
            return range(start, stop)
        return range(self.counts.before[start], self.counts.before[stop])

    def within(self, start: int, length: int) -> Cut:
        """The cut of a tensor with only ``length`` of these places, from ``start``."""
        low, high = (min(max(end - start, 0), length) for end in (self.low, self.high))
        return self._replace(low=low, high=high, shift=self.shift - start)

    def shape(self, whole: Sequence[int], span: range) -> list[int]:
        shape = list(whole)
        shape[self.dim] = self.outer * len(self.places(span)) * self.inner
        return shape

    def view(self, tensor: Tensor, span: range) -> Tensor:
        """The slice. If there are several runs, they get a dimension of their own."""
        places, dim = self.places(span), self.dim
        if self.outer > 1:
            tensor, dim = tensor.unflatten(dim, (self.outer, -1)), dim + 1
        return tensor.narrow(dim, places.start * self.inner, len(places) * self.inner)

    def take(self, tensor: Tensor, span: range) -> Tensor:
        part = self.view(tensor, span)
        return part.flatten(self.dim, self.dim + 1) if self.outer > 1 else part


def possible_cuts(
    shape: Sequence[int], others: Iterable[Sequence[int]], masks: Iterable[Counts]
) -> Iterator[Cut]:
    """The cuts that a tensor of ``shape`` could have.

    One of its dimensions may be several of another tensor's, merged by a reshape.
    """
    runs = {
        tuple(other[start:stop])
        for other in others
        for stop in range(len(other) + 1)
        for start in range(stop - 1)
    }
    for dim, size in enumerate(shape):
        for run in [(size,), *sorted(run for run in runs if math.prod(run) == size)]:
            for place, length in enumerate(run):
                if length > 1:
                    outer, inner = math.prod(run[:place]), math.prod(run[place + 1 :])
                    yield Cut(dim, length, outer, inner)
        for counts in masks:
            if counts.before[-1] == size:
                yield Cut(dim, len(counts.before) - 1, counts=counts)
