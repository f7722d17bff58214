"""Improve on the greedy solution in plain Python, while the DP row is short.

A solution is the relaxation's prefix with some moves made: copies added after the split
item, or taken out before it. Moves near the split lose the least, so they go first, and
the bound usually empties the row long before the items run out. A state records its
moves as bits, which is O(n) memory in all because the row's length is capped.
"""

from collections.abc import Iterator, Sequence

from .bounds import Relaxation


# With more copies of the split item than this, a scan to limit their moves pays off.
_MANY_COPIES = 16
# The length of a row at which tensors overtake lists.
_LONGEST = 256

# (index of an item, copies added to the relaxation's; negative if taken out)
Move = tuple[int, int]


def _bundles(copies: int) -> Iterator[int]:
    """1, 2, 4, ... and a remainder: any count up to ``copies`` is a sum of some."""
    size = 1
    while copies > 0:
        yield min(size, copies)
        copies -= size
        size *= 2


class Incumbent:
    """The best solution so far, and the moves that could still be in a better one."""

    def __init__(self, relaxation: Relaxation, optimum: int | None) -> None:
        self.relaxation = relaxation
        self.value, self.counts = relaxation.greedy()
        self.bound = relaxation.bound if optimum is None else optimum
        if optimum is not None and self.value < optimum:
            self.value = optimum - 1  # ``counts`` is sure to be replaced

    def take(self, moves: Sequence[Move]) -> None:
        self.counts = self.relaxation.counts.copy()
        for index, change in moves:
            self.counts[index] += change

    def moves(self, sign: int) -> Iterator[Move]:
        """Additions (1) or removals (-1), from the split item outwards."""
        relaxation = self.relaxation
        split = relaxation.split
        weight, _, copies = relaxation.items[split]
        taken = relaxation.counts[split]
        copies = copies - taken if sign > 0 else taken
        if copies > _MANY_COPIES:
            # These moves have no loss, so the slack does not limit them. But they are
            # needed only to offset the weight that other items move the opposite way.
            others = self._other_moves(-sign)
            offset = sum(relaxation.items[i][0] * abs(n) for i, n in others)
            copies = min(copies, -(-offset // weight))
        for size in _bundles(copies):
            yield split, sign * size
        yield from self._other_moves(sign)

    def _other_moves(self, sign: int) -> Iterator[Move]:
        relaxation = self.relaxation
        items = relaxation.items
        price_weight, price_value = relaxation.price
        # Items of equal weight are added best first and removed worst first, so a move
        # also incurs the loss of the earlier moves of that weight.
        paid: dict[int, int] = {}
        known, slack = self.value, relaxation.slack(self.value)
        stop = len(items) if sign > 0 else -1
        for index in range(relaxation.split + sign, stop, sign):
            weight, value, copies = items[index]
            loss = abs(value * price_weight - weight * price_value)
            if loss > slack:
                continue
            if known != self.value:
                known, slack = self.value, relaxation.slack(self.value)
            before = paid.get(weight, 0)
            paid[weight] = before + loss * copies
            if loss:
                copies = min(copies, (slack - before) // loss)
            for size in _bundles(copies):
                yield index, sign * size


def search_short_row(best: Incumbent) -> bool:
    """Improve ``best`` while the row stays short; True once it is proved optimal."""
    relaxation = best.relaxation
    items = relaxation.items
    additions, removals = best.moves(1), best.moves(-1)
    addition, removal = next(additions, None), next(removals, None)
    # (weight over the capacity, -value, one bit per move made)
    row = [(-relaxation.room, -relaxation.value, 0)]
    moves: list[Move] = []
    while row and best.value < best.bound:
        if len(row) > _LONGEST:
            return False
        if addition and (len(moves) % 2 == 0 or not removal):
            move, addition = addition, next(additions, None)
        elif removal:
            move, removal = removal, next(removals, None)
        else:
            break
        weight, value, _ = items[move[0]]
        weight, value, bit = weight * move[1], value * move[1], 1 << len(moves)
        moves.append(move)
        merged = row + [(w + weight, v - value, made | bit) for w, v, made in row]
        merged.sort()

        # Prune with a bound: spare room gains at most the efficiency of the next
        # addition, and excess weight costs at least that of the next removal.
        fill_weight, fill_value, _ = items[addition[0]] if addition else (1, 0, 0)
        shed_weight, shed_value, _ = items[removal[0]] if removal else (0, 1, 0)
        row, lowest, goal, winner = [], 1, -best.value - 1, None
        for state in merged:
            w, v, made = state
            if v < lowest:
                lowest = v
                if w > 0:
                    if (goal - v) * shed_weight >= w * shed_value:
                        row.append(state)
                    continue
                if v <= goal:
                    goal, winner = v - 1, made
                if (goal - v) * fill_weight >= w * fill_value:
                    row.append(state)
        if winner is not None:
            best.value = -goal - 1
            best.take([m for i, m in enumerate(moves) if winner >> i & 1])
    return True
