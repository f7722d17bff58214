"""The knapsack whose items all have one value per weight: a subset sum.

Matmuls that share an inner dimension tie in just this way, and no bound can tell them
apart. But the row then needs only one bit per capacity, to say that some subset weighs
exactly that much, and a Python integer slides all of its bits at once.
"""

from collections.abc import Sequence


# A row is kept at the start of this many blocks of items, to trace a subset back.
_BLOCKS = 16


def subset_sum_bytes(weights: Sequence[int], capacity: int) -> int:
    """The most memory that ``solve_subset_sum`` takes."""
    rows, count = 4, len(weights)
    while count > 1:
        rows, count = rows + min(count, _BLOCKS) + 1, -(-count // _BLOCKS)
    return rows * (capacity // 7 + 64)  # an integer holds 30 bits in 4 bytes


def _highest_total(weights: Sequence[int], row: int, capacity: int) -> list[int]:
    """The subset that comes closest to ``capacity``, added to a total in ``row``."""
    length, mask = -(-len(weights) // _BLOCKS), (2 << capacity) - 1
    blocks = []
    for start in range(0, len(weights), length):
        blocks.append((start, row))
        for weight in weights[start : start + length]:
            if weight <= capacity:
                row |= row << weight
            if row.bit_length() > capacity + 1:
                row &= mask
        if row.bit_length() > capacity:
            break  # an exact fill
    total, chosen = row.bit_length() - 1, []
    while blocks:
        start, row = blocks.pop()
        block = weights[start : start + length]
        # Trace back: this block added at most its own weight, so keep only those bits.
        reach = min(sum(block), total)
        row = (row >> (total - reach)) & ((2 << reach) - 1)
        if row.bit_length() <= reach:
            taken = _highest_total(block, row, reach) if len(block) > 1 else [0]
            total -= sum(block[index] for index in taken)
            chosen += [start + index for index in taken]
    return chosen


def solve_subset_sum(weights: Sequence[int], capacity: int) -> list[int]:
    """The indices of the heaviest subset that fits. ``weights`` may not be empty."""
    # Light items go first, which keeps the row short for longest.
    order = sorted(range(len(weights)), key=weights.__getitem__)
    return [order[i] for i in _highest_total([weights[i] for i in order], 1, capacity)]
