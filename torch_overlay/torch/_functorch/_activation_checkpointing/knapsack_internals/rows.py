"""The sliding row of the knapsack DP.

A row maps a capacity to the best value that the items seen so far reach within it. A
*state* is one such (weight, value). A *sparse* row lists only the *breakpoints*, the
states at which the value rises. When those are many, it becomes a *dense* row, with one
cell per weight. Both drop the states from which the target value is out of reach.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch

from .limits import Limits


# (weight, value) of an item that is taken whole or not at all.
Piece = tuple[int, int]

# Totals of weight and of value must be below this, so that int64 can add two of them.
INT64_ROOM = 2**61
# A breakpoint costs about as much time as this many dense cells.
_CELLS_PER_BREAKPOINT = 48
# The fixed cost of the tensor ops in one sparse step, in dense cells.
_SPARSE_STEP_CELLS = 2**16
# Working memory per breakpoint in one step, temporaries included.
_BREAKPOINT_BYTES = 160
# Dense rows are updated in chunks of this many bytes per thread, to stay in cache.
_CHUNK_BYTES = 2**18
# A dense row must leave this much of the memory limit for scratch space.
_LEAST_SPARE = 2**17
# A row is pruned every so many steps, or at each if it has more breakpoints than this.
_TRIM_EVERY, _FEW_BREAKPOINTS = 8, 256
# A dense row is pruned in this many blocks.
_TRIM_BLOCKS = 256
# Up to this many breakpoints, a step is faster on a list than on tensors.
_LIST_BREAKPOINTS = 64


def cpu_tensor(data: Sequence[int], dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.tensor(data, dtype=dtype, device="cpu")


def scratch_bytes(each: int, spare: int) -> int:
    """``each`` bytes for each of up to four threads, but at most ``spare``."""
    return min(each * min(torch.get_num_threads(), 4), spare)


def _narrowest(highest: int) -> torch.dtype:
    kinds = torch.int8, torch.int16, torch.int32
    return next((k for k in kinds if highest <= torch.iinfo(k).max), torch.int64)


class _Encoding(NamedTuple):
    """A dense row's cell holds its value minus ``rate`` times its weight.

    Rows are long when values are nearly proportional to weights, since no bound then
    prunes. The difference is then small, and narrow cells slide several times faster.
    """

    rate: int
    # A cell below ``lowest`` is empty: no subset has that weight.
    lowest: int
    empty: int
    dtype: torch.dtype

    @staticmethod
    def of(pieces: Sequence[Piece], rate: int) -> "_Encoding":
        rests = [value - rate * weight for weight, value in pieces]
        lowest, spread = sum(r for r in rests if r < 0), sum(map(abs, rests))
        # Values are added to empty cells too, which must still stay below ``lowest``.
        return _Encoding(rate, lowest, -spread - 1, _narrowest(spread - lowest + 1))

    @staticmethod
    def best(pieces: Sequence[Piece]) -> "_Encoding":
        weight, value = map(sum, zip((0, 0), *pieces))
        rates = 0, round(value / (weight or 1))
        return min(
            (_Encoding.of(pieces, r) for r in rates), key=lambda e: e.dtype.itemsize
        )


class Outlook:
    """Bounds on what the pieces that a row has not seen yet can add to it."""

    def __init__(self, pieces: Sequence[Piece], capacity: int, target: int) -> None:
        self.capacity = capacity
        self.target = target
        # The first entry starts the running sums at 0; the last one ends them.
        self.weights = cpu_tensor([0, *(w for w, _ in pieces), capacity + 1])
        self.values = cpu_tensor([0, *(v for _, v in pieces), 0])
        # Rounded up, since only a bound that is too low is wrong.
        self.rates = self.values[1:].double() / self.weights[1:] * (1 + 2**-48)

    def see(self, index: int) -> None:
        self.weights[index + 1] = 0
        self.values[index + 1] = 0

    def promising(self, weights: Tensor, values: Tensor, reached: bool) -> Tensor:
        """Which states may reach the target. Real ones (``reached``) may raise it."""
        room = self.capacity - weights
        used = self.weights.cumsum(0)
        whole = torch.searchsorted(used, room, right=True).sub_(1)
        total = self.values.cumsum(0).index_select(0, whole).add_(values)
        if reached:
            self.target = max(self.target, int(total.max()))
        room -= used.index_select(0, whole)
        total += self.rates.index_select(0, whole).mul_(room).long()
        return total >= self.target


def with_piece(row: list[Piece], piece: Piece, capacity: int) -> list[Piece]:
    """Add ``piece`` to a row that is held as a Python list of breakpoints."""
    merged = row + [(w + piece[0], v + piece[1]) for w, v in row]
    row = []
    for w, v in sorted(merged, key=lambda state: (state[0], -state[1])):
        if w <= capacity and (not row or v > row[-1][1]):
            row.append((w, v))
    return row


class _SparseRow:
    """Breakpoints, with weights and values both strictly ascending."""

    def __init__(self, breakpoints: Sequence[Piece]) -> None:
        self.weights, self.values = map(cpu_tensor, zip(*breakpoints))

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

    def prune(self, outlook: Outlook) -> bool:
        self._keep(outlook.promising(self.weights, self.values, reached=True))
        return len(self.weights) > 0

    def _keep(self, mask: Tensor) -> None:
        kept = mask.nonzero()[:, 0]
        self.weights = self.weights.index_select(0, kept)
        self.values = self.values.index_select(0, kept)

    def between(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """The weights in [start, stop), and the best value at each."""
        first, last = torch.searchsorted(
            self.weights, cpu_tensor([start, stop])
        ).tolist()
        return self.weights[first:last], self.values[first:last]

    def cuts(self, step: int) -> list[int]:
        return self.weights[::step].tolist()


class DenseRow:
    """One cell for each exact weight from ``origin`` on. [low, high) are in use."""

    def __init__(
        self, row: _SparseRow, size: int, encoding: _Encoding, spare: int
    ) -> None:
        self.origin, self.encoding = int(row.weights[0]), encoding
        self.low, self.high = 0, int(row.weights[-1]) - self.origin + 1
        self.cells = torch.empty(size, dtype=encoding.dtype, device="cpu")
        chunk = scratch_bytes(_CHUNK_BYTES, spare) // encoding.dtype.itemsize
        self.scratch = self.cells.new_empty(min(size, chunk))
        rests = (row.values - encoding.rate * row.weights).to(encoding.dtype)
        in_use = self.cells[: self.high].fill_(encoding.empty)
        in_use.scatter_(0, row.weights - self.origin, rests)

    def _weights(self, start: int, stop: int, step: int = 1) -> Tensor:
        return torch.arange(self.origin + start, self.origin + stop, step, device="cpu")

    def _decode(self, cells: Tensor, weights: Tensor) -> Tensor:
        values = torch.add(cells, weights, alpha=self.encoding.rate)
        return values.masked_fill_(cells < self.encoding.lowest, -INT64_ROOM)

    def add(self, weight: int, value: int, capacity: int) -> None:
        cells, first, chunk = self.cells, self.low + weight, len(self.scratch)
        high = min(self.high + weight, capacity - self.origin + 1)
        cells[self.high : high] = self.encoding.empty
        self.high = high
        # A Python number would be converted for each chunk.
        gain = cells.new_tensor(value - self.encoding.rate * weight)
        # Top down: a chunk then reads only cells that do not hold this piece yet.
        for stop in range(high, first, -chunk):
            start = max(stop - chunk, first)
            taken, target = self.scratch[: stop - start], cells[start:stop]
            torch.add(cells[start - weight : stop - weight], gain, out=taken)
            torch.maximum(target, taken, out=target)

    def prune(self, outlook: Outlook) -> bool:
        # A block is judged by its lowest weight together with its highest value.
        step = (self.high - self.low) // _TRIM_BLOCKS + 1
        last = self.high - (self.high - self.low - 1) % step - 1
        tops = self.cells[self.low : last].view(-1, step).amax(1)
        tops = torch.cat([tops, self.cells[last : self.high].amax(0, keepdim=True)])
        starts = self._weights(self.low, self.high, step)
        values = self._decode(tops, starts + (step - 1))
        blocks = outlook.promising(starts, values, False).nonzero()[:, 0].tolist()
        if blocks:
            self.high = min(self.high, self.low + (blocks[-1] + 1) * step)
            self.low += blocks[0] * step
        return bool(blocks)

    def nbytes(self) -> int:
        return self.cells.nbytes

    def between(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """The weights in [start, stop), and the best value at each."""
        start = min(max(start - self.origin, self.low), self.high)
        stop = max(min(stop - self.origin, self.high), start)
        weights = self._weights(start, stop)
        return weights, self._decode(self.cells[start:stop], weights)

    def cuts(self, step: int) -> list[int]:
        return list(range(self.origin + self.low, self.origin + self.high, step))


Row = _SparseRow | DenseRow


def slide(
    pieces: Sequence[Piece],
    half: Sequence[int],
    outlook: Outlook,
    held: int,
    limits: Limits,
) -> Row | None:
    """The row of ``half``, or None if no state of it can reach the target.

    ``held`` bytes of the memory limit are already in use.
    """
    capacity = outlook.capacity
    encoding = _Encoding.best([pieces[i] for i in half])
    cell_bytes = encoding.dtype.itemsize
    start, seen = [(0, 0)], 0
    while seen < len(half) and len(start) <= _LIST_BREAKPOINTS:
        start = with_piece(start, pieces[half[seen]], capacity)
        outlook.see(half[seen])
        seen += 1
    weight_left = sum(pieces[i][0] for i in half[seen:])
    row: Row = _SparseRow(start)
    for step, index in enumerate(half[seen:]):
        weight, value = pieces[index]
        if isinstance(row, _SparseRow):
            low, high = int(row.weights[0]), int(row.weights[-1])
            count, size = len(row.weights), min(high + weight_left, capacity) - low + 1
            dense_work = (min(high + weight, capacity) - low) * cell_bytes // 8
            sparse_work = count * _CELLS_PER_BREAKPOINT + _SPARSE_STEP_CELLS
            spare = limits.memory - held - size * cell_bytes - 3 * row.nbytes()
            if dense_work < sparse_work and spare >= _LEAST_SPARE:
                row = DenseRow(row, size, encoding, spare)
            else:
                limits.reserve(held + count * _BREAKPOINT_BYTES)
                limits.spend(sparse_work)
        limits.spend(_SPARSE_STEP_CELLS + len(pieces))
        if isinstance(row, DenseRow):
            limits.spend((row.high - row.low) * cell_bytes // 8)
        row.add(weight, value, capacity)
        weight_left -= weight
        outlook.see(index)
        is_long = isinstance(row, _SparseRow) and len(row.weights) > _FEW_BREAKPOINTS
        if (is_long or step % _TRIM_EVERY == 0) and not row.prune(outlook):
            return None
    if isinstance(row, DenseRow):
        del row.scratch
    return row


def solve_with_table(pieces: Sequence[Piece], capacity: int) -> list[int]:
    """The indices of an optimum, from one row and one byte per piece and capacity."""
    # A row need only reach the weight seen so far, so light pieces go first.
    order = sorted(range(len(pieces)), key=pieces.__getitem__)
    order = [index for index in order if pieces[index][0] <= capacity]
    weights, values = ([pieces[index][k] for index in order] for k in (0, 1))
    widths = [min(total, capacity) + 1 for total in itertools.accumulate(weights)]
    starts = [0, *itertools.accumulate(map(operator.sub, widths, weights))]
    decisions = bytearray(starts[-1] + 1)
    with no_dispatch(), torch.inference_mode():
        table = torch.frombuffer(decisions, dtype=torch.bool)
        row = torch.zeros(capacity + 1, dtype=_narrowest(sum(values)), device="cpu")
        gains, filled = row.new_tensor(values).unbind(), 1
        for weight, gain, width, start in zip(weights, gains, widths, starts):
            if filled < width:
                row[filled:width], filled = row[filled - 1], width
            taken, target = row[: width - weight] + gain, row[weight:width]
            torch.gt(taken, target, out=table[start : start + width - weight])
            torch.maximum(target, taken, out=target)
    chosen = []
    for index, weight, width, start in reversed([*zip(order, weights, widths, starts)]):
        capacity = min(capacity, width - 1)
        if capacity >= weight and decisions[start + capacity - weight]:
            chosen.append(index)
            capacity -= weight
    return chosen
