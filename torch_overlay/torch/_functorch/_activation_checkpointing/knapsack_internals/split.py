"""Hirschberg's split: where the rows of two halves of the items sum highest."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.utils._mode_utils import no_dispatch

from .limits import Limits
from .rows import (
    cpu_tensor,
    DenseRow,
    INT64_ROOM,
    Outlook,
    Piece,
    Row,
    scratch_bytes,
    slide,
    with_piece,
)


# The time of a breakpoint in Python integers, in dense cells.
_CELLS_PER_PYTHON_BREAKPOINT = 1000
# The bytes of such a breakpoint in one step, temporaries included.
_PYTHON_BREAKPOINT_BYTES = 512
# ``_meet`` takes this many cells per thread at a time, and needs these bytes for each.
_LOOKUPS, _BYTES_PER_LOOKUP = 2**15, 96

# The indices of the pieces in each half, in the order to visit them.
_Halves = tuple[Sequence[int], Sequence[int]]


class Split(NamedTuple):
    """An optimum as the capacity and the value that fall to each half."""

    left_capacity: int
    left_value: int
    right_capacity: int
    right_value: int


def _meet(
    left: Row, right: Row, capacity: int, target: int, spare: int
) -> Split | None:
    """The best split that reaches ``target``, found in chunks to bound the memory."""
    step = scratch_bytes(_LOOKUPS * _BYTES_PER_LOOKUP, spare) // _BYTES_PER_LOOKUP + 1
    cuts = {0, capacity + 1, *right.cuts(step)}
    cuts.update(capacity + 1 - cut for cut in left.cuts(step))
    best, lighter = None, -INT64_ROOM
    for start, stop in itertools.pairwise(sorted(cuts)):
        weights, values = left.between(capacity + 1 - stop, capacity + 1 - start)
        others, worths = right.between(start, stop)
        top = max(lighter, int(worths.amax())) if len(worths) else lighter
        if len(weights) and int(values.amax()) + top >= target:
            # A running maximum of the right row, starting from that of earlier chunks.
            worths = torch.cat([cpu_tensor([lighter]), worths]).cummax(0).values
            if isinstance(right, DenseRow) and len(others):
                places = capacity + 1 - int(others[0]) - weights
                places.clamp_(0, len(others))
            else:
                places = torch.searchsorted(others, capacity - weights, right=True)
            totals = worths.index_select(0, places).add_(values)
            if (total := int(totals.amax())) >= target:
                # Break ties by the heaviest left half, so chunk size has no effect.
                index = len(totals) - 1 - int(totals.flip(0).argmax())
                weight, value = int(weights[index]), int(values[index])
                best = Split(weight, value, capacity - weight, total - value)
                target = total + 1
        lighter = top
    return best


def _split_tensors(
    pieces: Sequence[Piece], halves: _Halves, capacity: int, target: int, limits: Limits
) -> Split | None:
    rows, held = [], 0
    for half in halves:
        outlook = Outlook(pieces, capacity, target)
        row = slide(pieces, half, outlook, held, limits)
        if row is None:
            return None
        rows.append(row)
        target = outlook.target
        held += row.nbytes()
    limits.spend(held * 4)
    return _meet(rows[0], rows[1], capacity, target, limits.memory - held)


def _split_lists(
    pieces: Sequence[Piece], halves: _Halves, capacity: int, target: int, limits: Limits
) -> Split | None:
    """The same split in Python integers, for sums that int64 cannot hold."""
    rows = []
    for half in halves:
        row = [(0, 0)]
        for index in half:
            limits.reserve(2 * len(row) * _PYTHON_BREAKPOINT_BYTES)
            limits.spend(len(row) * _CELLS_PER_PYTHON_BREAKPOINT)
            row = with_piece(row, pieces[index], capacity)
        rows.append(row)
    left, right = rows
    best = None
    for w, v in left:
        rest = right[bisect.bisect_left(right, (capacity - w + 1,)) - 1]
        if v + rest[1] >= target:
            best, target = Split(w, v, *rest), v + rest[1] + 1
    return best


def fits_int64(pieces: Sequence[Piece]) -> bool:
    return all(sum(column) < INT64_ROOM for column in zip(*pieces))


def best_split(
    pieces: Sequence[Piece], halves: _Halves, capacity: int, target: int, limits: Limits
) -> Split | None:
    """Share ``capacity`` between two halves of ``pieces`` for the highest value.

    ``pieces`` are sorted by efficiency. None means that no split reaches ``target``.
    """
    split = _split_tensors if fits_int64(pieces) else _split_lists
    with no_dispatch(), torch.inference_mode():
        return split(pieces, halves, capacity, target, limits)
