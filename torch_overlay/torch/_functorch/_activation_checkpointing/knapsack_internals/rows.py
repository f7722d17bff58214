"""The sliding row of the knapsack DP, and Hirschberg's split of two rows.

A row maps a capacity to the best value that the items seen so far reach within it.
It is held as its breakpoints while they are few, and as one cell per capacity once
they fill it. Either way it is cut down to the capacities from which the remaining
items could still reach the target.
"""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes


# (weight, value) of an item that is taken whole or not at all.
Piece = tuple[int, int]

# Sums of weights, and of values, below this fit tensors with room to add two.
INT64_ROOM = 2**61
# A breakpoint costs about as much time as this many dense cells.
_CELLS_PER_BREAKPOINT = 48
# The fixed cost of the tensor ops in one sparse step, in dense cells.
_SPARSE_STEP_CELLS = 2**16
# Working memory per breakpoint in one step, temporaries included.
_BREAKPOINT_BYTES = 160
_PYTHON_BREAKPOINT_BYTES = 512
# Dense rows are updated in chunks, so that the temporary stays in cache.
_CHUNK = 2**17
_TRIM_EVERY = 8
_TRIM_BLOCKS = 256


class Split(NamedTuple):
    """An optimum as the capacity and the value that fall to each half."""

    left_capacity: int
    left_value: int
    right_capacity: int
    right_value: int


def _reserve(needed: int, limit: int) -> None:
    if needed > limit:
        raise MemoryError(
            f"this knapsack needs more working memory than memory_limit={limit} "
            "bytes; raise memory_limit, or round the weights to a coarser unit"
        )


def _tensor(data: Sequence[int], dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.tensor(data, dtype=dtype, device="cpu")


def _cell_type(pieces: Sequence[Piece]) -> torch.dtype:
    return torch.int32 if sum(v for _, v in pieces) < 2**31 else torch.int64


class _Outlook:
    """Bounds on what the pieces that a row has not seen yet can add to it."""

    def __init__(self, pieces: Sequence[Piece], capacity: int, target: int) -> None:
        self.capacity = capacity
        self.target = target
        # The first entry starts the running sums at 0; the last one ends them.
        self.weights = _tensor([0, *(w for w, _ in pieces), capacity + 1])
        self.values = _tensor([0, *(v for _, v in pieces), 0])
        # Rounded up, since only a bound that is too low is wrong.
        self.rates = self.values[1:].double() / self.weights[1:] * (1 + 2**-48)

    def see(self, index: int) -> None:
        self.weights[index + 1] = 0
        self.values[index + 1] = 0

    def promising(self, weights: Tensor, values: Tensor, reached: bool) -> Tensor:
        """Which states may reach the target. ``reached`` states also raise it."""
        room = self.capacity - weights
        used = self.weights.cumsum(0)
        whole = torch.searchsorted(used, room, right=True).sub_(1)
        total = self.values.cumsum(0).index_select(0, whole).add_(values)
        if reached:
            self.target = max(self.target, int(total.max()))
        room -= used.index_select(0, whole)
        total += self.rates.index_select(0, whole).mul_(room).long()
        return total >= self.target


class _SparseRow:
    """Breakpoints, with weights and values both strictly ascending."""

    def __init__(self) -> None:
        self.weights, self.values = _tensor([0]), _tensor([0])

    def nbytes(self) -> int:
        return self.weights.nbytes + self.values.nbytes

    def add(self, weight: int, value: int, capacity: int) -> None:
        fit = int(torch.searchsorted(self.weights, capacity - weight, right=True))
        weights, values = self.weights[:fit] + weight, self.values[:fit] + value
        after = torch.searchsorted(self.weights, weights, right=True)
        better = (values > self.values.index_select(0, after - 1)).nonzero()[:, 0]
        if len(better) == 0:
            return
        # Both lists are sorted, so they are interleaved rather than sorted again.
        places = after.index_select(0, better)
        places += torch.arange(len(places), device="cpu")
        source = places.new_ones(len(self.weights) + len(places))
        source = source.index_fill_(0, places, 0).cumsum(0).sub_(1)
        weights, values = (
            old.index_select(0, source).scatter_(0, places, new.index_select(0, better))
            for old, new in ((self.weights, weights), (self.values, values))
        )
        keep = torch.ones_like(weights, dtype=torch.bool)
        torch.gt(values[1:], values.cummax(0).values[:-1], out=keep[1:])
        keep[:-1] &= weights[:-1] != weights[1:]
        self.weights, self.values = weights, values
        self._keep(keep)

    def prune(self, outlook: _Outlook) -> bool:
        self._keep(outlook.promising(self.weights, self.values, reached=True))
        return len(self.weights) > 0

    def _keep(self, mask: Tensor) -> None:
        kept = mask.nonzero()[:, 0]
        self.weights = self.weights.index_select(0, kept)
        self.values = self.values.index_select(0, kept)

    def chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self.weights.split(_CHUNK), self.values.split(_CHUNK))

    def at(self, capacities: Tensor) -> Tensor:
        index = torch.searchsorted(self.weights, capacities, right=True) - 1
        return self.values[index].masked_fill_(index < 0, -INT64_ROOM)


class _DenseRow:
    """One cell per capacity from ``origin`` on, of which [low, high) are in use."""

    def __init__(self, row: _SparseRow, size: int, dtype: torch.dtype) -> None:
        self.origin = int(row.weights[0])
        self.low, self.high = 0, int(row.weights[-1]) - self.origin + 1
        self.cells = torch.empty(size, dtype=dtype, device="cpu")
        self.scratch = self.cells.new_empty(min(size, _CHUNK))
        rises = row.values.diff(prepend=row.values.new_zeros(1)).to(dtype)
        in_use = self.cells[: self.high].zero_()
        in_use.scatter_(0, row.weights - self.origin, rises).cumsum_(0)

    def nbytes(self) -> int:
        return self.cells.nbytes

    def _capacities(self, start: int, stop: int, step: int = 1) -> Tensor:
        return torch.arange(self.origin + start, self.origin + stop, step, device="cpu")

    def add(self, weight: int, value: int, capacity: int) -> None:
        cells, first = self.cells, self.low + weight
        high = min(self.high + weight, capacity - self.origin + 1)
        if high > self.high:
            cells[self.high : high] = cells[self.high - 1]
            self.high = high
        gain = cells.new_tensor(value)  # a Python number would be converted per chunk
        # Top down: a chunk then reads only cells that do not hold this piece yet.
        for stop in range(high, first, -_CHUNK):
            start = max(stop - _CHUNK, first)
            taken, target = self.scratch[: stop - start], cells[start:stop]
            torch.add(cells[start - weight : stop - weight], gain, out=taken)
            torch.maximum(target, taken, out=target)

    def prune(self, outlook: _Outlook) -> bool:
        # A block is judged by its lowest weight together with its highest value.
        step = (self.high - self.low) // _TRIM_BLOCKS + 1
        starts = self._capacities(self.low, self.high, step)
        hopeful = outlook.promising(starts, self.at(starts + (step - 1)), reached=False)
        blocks = hopeful.nonzero()[:, 0].tolist()
        if blocks:
            self.high = min(self.high, self.low + (blocks[-1] + 1) * step)
            self.low += blocks[0] * step
        return bool(blocks)

    def chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        step = _CHUNK // 4  # a lookup makes several int64 temporaries
        for start in range(self.low, self.high, step):
            stop = min(start + step, self.high)
            yield self._capacities(start, stop), self.cells[start:stop].long()

    def at(self, capacities: Tensor) -> Tensor:
        index = capacities - self.origin
        values = self.cells.index_select(0, index.clamp(self.low, self.high - 1))
        return values.long().masked_fill_(index < self.low, -INT64_ROOM)


def _slide(
    pieces: Sequence[Piece],
    half: Sequence[int],
    outlook: _Outlook,
    held: int,
    memory_limit: int,
) -> _SparseRow | _DenseRow | None:
    """The row of ``half``, or None if no state of it can reach the target.

    ``held`` bytes of ``memory_limit`` are taken already.
    """
    capacity = outlook.capacity
    dtype = _cell_type([pieces[i] for i in half])
    weight_left = sum(pieces[i][0] for i in half)
    row: _SparseRow | _DenseRow = _SparseRow()
    for step, index in enumerate(half):
        weight, value = pieces[index]
        if isinstance(row, _SparseRow):
            low, high = int(row.weights[0]), int(row.weights[-1])
            count, size = len(row.weights), min(high + weight_left, capacity) - low + 1
            width = min(high + weight, capacity) - low
            if (
                width < count * _CELLS_PER_BREAKPOINT + _SPARSE_STEP_CELLS
                and (size + min(size, _CHUNK) * 4) * dtype.itemsize + 3 * row.nbytes()
                <= memory_limit - held
            ):
                row = _DenseRow(row, size, dtype)
            else:
                _reserve(held + count * _BREAKPOINT_BYTES, memory_limit)
        row.add(weight, value, capacity)
        weight_left -= weight
        outlook.see(index)
        due = isinstance(row, _SparseRow) or step % _TRIM_EVERY == 0
        if due and not row.prune(outlook):
            return None
    return row


def _split_tensors(
    pieces: Sequence[Piece],
    halves: tuple[Sequence[int], Sequence[int]],
    capacity: int,
    target: int,
    memory_limit: int,
) -> Split | None:
    rows, held = [], 0
    for half in halves:
        outlook = _Outlook(pieces, capacity, target)
        row = _slide(pieces, half, outlook, held, memory_limit)
        if row is None:
            return None
        rows.append(row)
        target = outlook.target
        held += row.nbytes()
    left, right = rows
    best = None
    for weights, values in left.chunks():
        totals = right.at(capacity - weights).add_(values)
        if (total := int(totals.amax())) >= target:
            index = int(totals.argmax())
            weight, value = int(weights[index]), int(values[index])
            best = Split(weight, value, capacity - weight, total - value)
            target = total + 1
    return best


def _split_lists(
    pieces: Sequence[Piece],
    halves: tuple[Sequence[int], Sequence[int]],
    capacity: int,
    target: int,
    memory_limit: int,
) -> Split | None:
    """The same split in Python integers, for sums that int64 cannot hold."""
    rows = []
    for half in halves:
        row = [(0, 0)]
        for weight, value in (pieces[i] for i in half):
            _reserve(2 * len(row) * _PYTHON_BREAKPOINT_BYTES, memory_limit)
            merged = row + [(w + weight, v + value) for w, v in row]
            row = []
            for w, v in sorted(merged, key=lambda state: (state[0], -state[1])):
                if w <= capacity and (not row or v > row[-1][1]):
                    row.append((w, v))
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
    pieces: Sequence[Piece],
    halves: tuple[Sequence[int], Sequence[int]],
    capacity: int,
    target: int,
    memory_limit: int,
) -> Split | None:
    """Share ``capacity`` between two halves of ``pieces`` for the highest value.

    ``pieces`` are sorted by efficiency, and each half lists indices into them in the
    order to visit. Returns None if the optimum is below ``target``.
    """
    split = _split_tensors if fits_int64(pieces) else _split_lists
    with _disable_current_modes():
        return split(pieces, halves, capacity, target, memory_limit)


def solve_with_table(pieces: Sequence[Piece], capacity: int) -> list[int]:
    """The indices of an optimum, from one row and one byte per piece and capacity."""
    width = capacity + 1
    decisions = bytearray(len(pieces) * width)
    with _disable_current_modes():
        table = torch.frombuffer(decisions, dtype=torch.bool)
        row = torch.zeros(width, dtype=_cell_type(pieces), device="cpu")
        for index, (weight, value) in enumerate(pieces):
            if weight < width:
                taken, target = row[:-weight] + value, row[weight:]
                start = index * width
                torch.gt(taken, target, out=table[start + weight : start + width])
                torch.maximum(target, taken, out=target)
    chosen = []
    for index in reversed(range(len(pieces))):
        if decisions[index * width + capacity]:
            chosen.append(index)
            capacity -= pieces[index][0]
    return chosen
