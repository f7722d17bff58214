"""Upper bounds for the knapsack, and the items that they decide.

All arithmetic here is on Python integers. A float ratio cannot tell 1e18 from
1e18 + 1, and a bound that is one too low prunes the optimum.
"""

from collections.abc import Sequence


# (weight, value, number of copies); the weight and the value are positive.
Item = tuple[int, int, int]


def by_efficiency(items: Sequence[Item], capacity: int) -> list[int]:
    """The indices of ``items`` by value per weight, best first; a stable sort."""
    # Two different ratios differ by at least 1 / capacity**2, so this key is exact.
    shift = 2 * capacity.bit_length()
    keys = [(value << shift) // weight for weight, value, _ in items]
    return sorted(range(len(items)), key=keys.__getitem__, reverse=True)


class Relaxation:
    """The optimum when one item may be taken in part (Dantzig's bound).

    ``items`` are sorted by efficiency. The items before ``split`` fit whole, and
    ``counts`` is that prefix with as many copies of ``items[split]`` as fit.
    """

    def __init__(self, items: Sequence[Item], capacity: int) -> None:
        self.items = items
        self.counts = [0] * len(items)
        room, total = capacity, 0
        self.split = len(items)
        self.price = (1, 0)  # the weight and value of the split item
        for index, (weight, value, copies) in enumerate(items):
            if weight * copies > room:
                self.split, self.price = index, (weight, value)
                copies = room // weight
            self.counts[index] = copies
            room -= copies * weight
            total += copies * value
            if self.split == index:
                break
        self.room, self.value = room, total
        self.bound = self.bound_without(0)

    def bound_without(self, unused: int) -> int:
        """The bound on solutions that leave at least ``unused`` of the room empty."""
        return self.value + (self.room - unused) * self.price[1] // self.price[0]

    def loss(self, index: int) -> int:
        """What the bound loses per copy added or removed, times ``price[0]``."""
        weight, value, _ = self.items[index]
        return abs(value * self.price[0] - weight * self.price[1])

    def slack(self, value: int) -> int:
        """The total loss that a solution worth more than ``value`` can afford."""
        return (self.value - value - 1) * self.price[0] + self.room * self.price[1]

    def greedy(self) -> tuple[int, list[int]]:
        """A first solution: ``counts``, and then whatever still fits."""
        counts, room, total = self.counts.copy(), self.room, self.value
        for index in range(self.split + 1, len(counts)):
            weight, value, copies = self.items[index]
            if weight <= room:
                counts[index] = count = min(copies, room // weight)
                room -= count * weight
                total += count * value
        return total, counts


def cardinality_bound(relaxation: Relaxation, capacity: int, to_beat: int) -> int:
    """A bound on solutions worth more than ``to_beat``, from how many items they hold.

    When value follows weight closely, Dantzig's bound is loose because it takes
    part of an item for which no solution has room. Charging a fee per item, and
    refunding it for the number that a solution can hold, closes that gap.
    """
    items, whole = relaxation.items, sum(relaxation.counts)
    most = sum(Relaxation(sorted(items), capacity).counts)
    # More than this many items are needed to beat ``to_beat``.
    dearest = sorted(((v, w, copies) for w, v, copies in items), reverse=True)
    too_few = sum(Relaxation(dearest, to_beat).counts)
    if most <= whole:
        sign, number, high = 1, most, dearest[0][0]
    elif too_few >= whole:
        sign, number, high = -1, too_few + 1, max(dearest[0][0], max(items)[0])
    else:
        return relaxation.bound

    # Bisect on the fee. The bound is convex in it, with a slope of ``number`` less the
    # items that the relaxation takes.
    best, low = relaxation.bound, 1
    while low <= high and best > to_beat:
        size = (low + high) // 2
        fee = sign * size
        charged = [(w, v - fee, copies) for w, v, copies in items if v > fee]
        order = by_efficiency(charged, capacity)
        relaxed = Relaxation([charged[index] for index in order], capacity)
        best = min(best, relaxed.bound + fee * number)
        taken = sum(relaxed.counts) * relaxed.price[0]
        taken += relaxed.room if relaxed.split < len(charged) else 0
        if sign * (taken - number * relaxed.price[0]) > 0:
            low = size + 1
        else:
            high = size - 1
    return best
