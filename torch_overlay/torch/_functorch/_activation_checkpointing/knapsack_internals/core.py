"""An exact 0/1 knapsack solver on integers, in O(capacity + n) memory.

The method is that of ``knapsack_hirschberg``. Four steps keep most items, and often
all of them, away from its rows:

1. ``Reduction`` takes free items, drops useless ones and groups identical ones.
2. ``branching`` solves most problems that have a few kinds of item in many copies.
3. ``short_row`` improves the best solution while the row is short enough for plain
   Python. It works outwards from the *split item*, the first that does not fit.
4. An item is fixed if changing it would lower the upper bound to the best value so
   far. The other items are the *core*. Small parts of the core are solved first, since
   a better solution fixes more items.

An item's *efficiency* is its value per weight. The worst case is O(n * capacity) time.
Ties fall the same way on every run: the greedy solution stands unless another is
strictly better, and of identical items the lowest indices are taken.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from .bits import solve_subset_sum, subset_sum_bytes
from .bounds import cardinality_bound, Item, Relaxation
from .branching import search_by_branching
from .limits import Limits
from .reduction import Reduction, sift
from .rows import INT64_ROOM, solve_with_table
from .short_row import Incumbent, Move, search_short_row
from .split import best_split, fits_int64, Split


# From this many items on, ``sift`` saves more time than its tensor ops take.
_LONG_LIST = 1024
# A core whose table of decisions fits in this many bytes needs no Hirschberg split.
_TABLE_BYTES = 2**21
# With this many light pieces, a row of up to this capacity soon becomes dense.
_MANY_PIECES, _WIDEST_DENSE = 64, 2**24
# A row of bits slides about this many capacities in the time of one dense cell.
_BITS_PER_CELL = 16
# A sparse row of k pieces has up to 2**k states. Each is touched on many steps of both
# halves, and again in the trace back, which adds up to about this many dense cells.
_CELLS_PER_STATE = 2000
# One pass of plain Python over an item, in dense cells.
_CELLS_PER_ITEM = 2000
# (size, skew) of the first cores. A skew of 1 takes the moves of least loss. Those tend
# to weigh alike, and filling the capacity exactly needs a variety of weights, so a
# higher skew samples from all the moves.
_FIRST_CORES = ((28, 1), (32, 4), (42, 6))


class _Core:
    """The 0/1 problem over ``moves``, with all else fixed as in the relaxation."""

    def __init__(self, relaxation: Relaxation, moves: Sequence[Move]) -> None:
        self.moves = sorted(moves)
        self.pieces = []
        # Make every removal up front, so that choosing its piece means undoing it.
        self.capacity, self.fixed_value = relaxation.room, relaxation.value
        for index, change in self.moves:
            weight, value, _ = relaxation.items[index]
            self.pieces.append((weight * abs(change), value * abs(change)))
            if change < 0:
                self.capacity -= weight * change
                self.fixed_value += value * change
        self.weights = [weight for weight, _ in self.pieces]
        self.capacity = min(self.capacity, sum(self.weights))
        self.is_subset_sum = not any(relaxation.loss(index) for index, _ in moves)
        order = sorted(range(len(moves)), key=lambda i: -self.weights[i])
        none_fixed = len(moves) >= max(len(relaxation.items), _MANY_PIECES)
        if none_fixed and 8 * self.weights[order[0]] < self.capacity <= _WIDEST_DENSE:
            # Bounds will not help, and light pieces keep both rows narrow for longest.
            self.halves = order[::-2], order[-2::-2]
        else:
            # Heavy pieces go first: they leave few states, and the bound prunes more.
            self.halves = order[: len(order) // 2], order[len(order) // 2 :]

    def fits_table(self, memory_limit: int) -> bool:
        # One byte per decision, and two rows of int64.
        needed = (len(self.pieces) + 16) * (self.capacity + 1)
        return needed <= min(_TABLE_BYTES, memory_limit) and fits_int64(self.pieces)

    def _sparse_work(self) -> int:
        return 2 ** (len(self.pieces) // 2) * _CELLS_PER_STATE

    def work(self) -> int:
        """Roughly the time to solve this core, in dense cells."""
        cells = len(self.pieces) * self.capacity
        dense_work = cells // _BITS_PER_CELL if self.is_subset_sum else cells
        return min(self._sparse_work(), dense_work)

    def solve_at_once(self, limits: Limits) -> list[int] | None:
        """An optimum, if one can be found without Hirschberg's split."""
        bits = len(self.pieces) * self.capacity
        if (
            self.is_subset_sum
            and bits < self._sparse_work() * _BITS_PER_CELL
            and subset_sum_bytes(self.weights, self.capacity) <= limits.memory
        ):
            limits.spend(bits // _BITS_PER_CELL)
            return solve_subset_sum(self.weights, self.capacity)
        if self.fits_table(limits.memory):
            return solve_with_table(self.pieces, self.capacity)
        return None

    def moves_made(self, chosen: Sequence[int]) -> list[Move]:
        taken = set(chosen)
        return [m for i, m in enumerate(self.moves) if (i in taken) == (m[1] > 0)]

    def solve_halves(self, split: Split, limits: Limits) -> list[int]:
        chosen: list[int] = []
        for half, (capacity, value) in zip(self.halves, (split[:2], split[2:])):
            usable = [i for i in sorted(half) if self.pieces[i][0] <= capacity]
            items = [(*self.pieces[i], 1) for i in usable]
            counts = _best_counts(items, capacity, limits, optimum=value)
            chosen += itertools.compress(usable, counts)
        return chosen


def _trial_cores(best: Incumbent, capacity: int) -> Iterator[_Core]:
    """Ever larger cores, until one has every move left or ``best`` meets the bound."""
    relaxation = best.relaxation

    def cheapness(move: Move) -> tuple[int, int]:
        index, change = move
        return relaxation.loss(index) * abs(change), abs(index - relaxation.split)

    wider = ((96 * 3**k, 1) for k in itertools.count())
    for trial, (size, skew) in enumerate(itertools.chain(_FIRST_CORES, wider)):
        if trial == 1:
            tighter = cardinality_bound(relaxation, capacity, best.value)
            best.bound = min(best.bound, tighter)
        moves = [*best.moves(1), *best.moves(-1)] if best.value < best.bound else []
        if not moves:
            return
        # Moves change the weight by multiples of their gcd, so the rest stays empty.
        unit = math.gcd(*(relaxation.items[index][0] for index, _ in moves))
        best.bound = min(best.bound, relaxation.bound_without(relaxation.room % unit))
        if best.value >= best.bound:
            return
        everything = _Core(relaxation, moves)
        if len(moves) > size and not everything.fits_table(_TABLE_BYTES):
            moves.sort(key=cheapness)
            spare = len(moves) - size if skew > 1 else 0
            ranks = (i + spare * i**skew // size**skew for i in range(size))
            core = _Core(relaxation, [moves[rank] for rank in ranks])
            # A partial core may find nothing, so try it only if it is far cheaper.
            if 16 * core.work() < everything.work():
                yield core
                continue
        yield everything
        return


def _widen(best: Incumbent, capacity: int, limits: Limits) -> None:
    """Make ``best`` optimal, once the row is too long for ``search_short_row``."""
    pending: tuple[_Core, Split] | None = None
    for core in _trial_cores(best, capacity):
        limits.spend(len(best.counts) * _CELLS_PER_ITEM)
        target = best.value + 1 - core.fixed_value
        if (chosen := core.solve_at_once(limits)) is not None:
            if (value := sum(core.pieces[i][1] for i in chosen)) >= target:
                pending, best.value = None, core.fixed_value + value
                best.take(core.moves_made(chosen))
        elif split := best_split(
            core.pieces, core.halves, core.capacity, target, limits
        ):
            # Only the last improvement is traced back to its items.
            pending = core, split
            best.value = core.fixed_value + split.left_value + split.right_value
    if pending is not None:
        core, split = pending
        best.take(core.moves_made(core.solve_halves(split, limits)))


def _best_counts(
    items: Sequence[Item], capacity: int, limits: Limits, optimum: int | None = None
) -> list[int]:
    """How many copies of each item an optimum holds; ``items`` are by efficiency."""
    found = search_by_branching(items, capacity)
    if found and found.is_optimal:
        return found.counts
    relaxation = Relaxation(items, capacity)
    if relaxation.split == len(items):
        return relaxation.counts
    best = Incumbent(relaxation, optimum)
    if found and found.value > best.value:
        best.value, best.counts = found.value, found.counts
    if not search_short_row(best):
        _widen(best, capacity, limits)
    return best.counts


def _counts_with_cheapest_last(
    items: Sequence[Item], capacity: int, limits: Limits
) -> list[int]:
    """Like ``_best_counts``, but leaves the least valuable items until last.

    The partitioner gives a runtime of 1 to every op with no FLOPs, and no bound can fix
    such items. If together they are worth less than any change to the other items,
    solve for the others first, and then fill the room that is left, lightest first.
    """
    least = min((value for _, value, _ in items), default=0)
    cheapest = [index for index, item in enumerate(items) if item[1] == least]
    others = [item for item in items if item[1] != least]
    step = math.gcd(*(value for _, value, _ in others))
    if least * sum(items[index][2] for index in cheapest) >= step:
        return _best_counts(items, capacity, limits)
    unit = math.gcd(*(weight for weight, _, _ in others))
    room = capacity // unit
    # Subtract the weight from a scaled value, so that of equally valuable solutions the
    # lightest wins. This keeps the order by efficiency.
    scaled = [(w // unit, v // step * (room + 1) - w // unit, n) for w, v, n in others]
    if sum(value * copies for _, value, copies in scaled) >= INT64_ROOM:
        return _best_counts(items, capacity, limits)
    counts = _best_counts(scaled, room, limits)
    capacity -= sum(item[0] * count for item, count in zip(others, counts))
    for index in cheapest:
        weight, _, copies = items[index]
        counts.insert(index, min(copies, capacity // weight))
        capacity -= weight * counts[index]
    return counts


def _solve_reduced(
    weights: Sequence[int], values: Sequence[float], capacity: int, limits: Limits
) -> list[int]:
    reduced = Reduction(weights, values, capacity)
    counts = _counts_with_cheapest_last(reduced.items, reduced.capacity, limits)
    return reduced.indices(counts)


def solve(
    weights: Sequence[int],
    values: Sequence[float],
    capacity: int,
    memory_limit: int,
    work_limit: float = math.inf,
) -> list[int]:
    """The ascending indices of an optimum. The caller has checked the arguments."""
    limits = Limits(memory_limit, work_limit)
    if len(weights) < _LONG_LIST or max(sum(weights), sum(map(abs, values))) >= 2**53:
        return _solve_reduced(weights, values, capacity, limits)
    taken, in_doubt = sift(weights, values, min(capacity, 2**53))
    chosen = _solve_reduced(
        [weights[index] for index in in_doubt],
        [values[index] for index in in_doubt],
        capacity - sum(map(weights.__getitem__, taken)),
        limits,
    )
    return sorted(taken + [in_doubt[index] for index in chosen])
