"""Branch and bound on how many copies to take of each kind of item.

A transformer has a dozen kinds of matmul, in dozens of copies and of almost the same
efficiency. No bound tells those apart, so a DP row lists every weight that the copies
add up to. Branching fills the room with a kind in one division, which is quicker while
the kinds are few. Its worst case is exponential, so the branches are capped.
"""

import bisect
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from .bounds import Item, Relaxation


_MOST_KINDS = 32
# This many take about as long as the DP rows that they would spare.
_MOST_BRANCHES = 800


class Branched(NamedTuple):
    """The best solution found: its value, and its copies of each item."""

    value: int
    counts: list[int]
    is_optimal: bool


def _search(items: Sequence[Item], capacity: int, to_beat: int) -> Branched:
    """The best solution worth more than ``to_beat``, or else the empty one."""
    # A last item that never fits spares the search its checks for the end of the list.
    weights, values, copies = zip(*items, (capacity + 1, 0, 1))
    # The weight and the value of all the items before each one, and the least weight
    # from each one on.
    weight_before = [0, *itertools.accumulate(map(operator.mul, weights, copies))]
    value_before = [0, *itertools.accumulate(map(operator.mul, values, copies))]
    lightest = [*itertools.accumulate(reversed(weights), min)][::-1]
    counts, best_counts = [0] * len(items), [0] * len(items)
    best, branches = max(to_beat, 0), _MOST_BRANCHES
    # The most value with which a branch has reached each (index, room).
    seen: dict[tuple[int, int], int] = {}

    def branch(index: int, room: int, total: int) -> None:
        """Try each count of the first item that fits from ``index`` on, most first."""
        nonlocal best, best_counts, branches
        while weights[index] > room:
            index += 1
        weight, value, most = items[index]
        rest = index + 1
        for count in range(min(most, room // weight), -1, -1):
            if (branches := branches - 1) < 0:
                break
            left, worth = room - count * weight, total + count * value
            counts[index] = count
            if worth > best:
                best, best_counts = worth, counts.copy()
            # Dantzig's bound. The later items are less efficient, so if this count
            # cannot beat ``best``, no lower count can.
            reach = weight_before[rest] + left
            split = bisect.bisect_right(weight_before, reach) - 1
            part = (reach - weight_before[split]) * values[split] // weights[split]
            if worth + value_before[split] - value_before[rest] + part <= best:
                break
            if left >= lightest[rest] and worth > seen.get((rest, left), -1):
                seen[rest, left] = worth
                branch(rest, left, worth)
        counts[index] = 0

    if capacity >= lightest[0]:
        branch(0, capacity, 0)
    return Branched(best if any(best_counts) else 0, best_counts, branches >= 0)


def search_by_branching(items: Sequence[Item], capacity: int) -> Branched | None:
    """None unless the kinds are few and repeated. ``items`` are by efficiency."""
    if not 0 < len(items) <= _MOST_KINDS or sum(n for _, _, n in items) < 2 * len(
        items
    ):
        return None
    heaviest = items.index(max(items))
    weight, value, copies = items[heaviest]
    if copies != 1 or weight > capacity:
        return _search(items, capacity, 0)
    # One huge item, such as the logits, loosens every bound that takes a part of it.
    # So decide that item first, starting with the choice whose bound is higher.
    others = [*items[:heaviest], *items[heaviest + 1 :]]
    bounds = [
        Relaxation(others, capacity - n * weight).bound + n * value for n in (0, 1)
    ]
    best, counts, is_optimal = 0, [0] * len(items), True
    for taken in sorted((0, 1), key=bounds.__getitem__, reverse=True):
        if bounds[taken] > best:
            found = _search(others, capacity - taken * weight, best - taken * value)
            is_optimal &= found.is_optimal
            if found.value + taken * value > best:
                best, counts = found.value + taken * value, found.counts
                counts.insert(heaviest, taken)
    return Branched(best, counts, is_optimal)
