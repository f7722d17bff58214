"""``solve_knapsack``: the reductions and the paper's method, on whole-number sizes."""

import math
import operator
from collections.abc import Iterable

from .arguments import checked, DEFAULT_MEMORY_LIMIT
from .core import solve


def solve_knapsack(
    weights: Iterable[int],
    values: Iterable[float],
    capacity: float,
    *,
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
    work_limit: float = math.inf,
) -> list[int]:
    """Choose the items of the highest total value that weigh at most ``capacity``.

    Takes O(n * capacity) time at worst, and O(capacity + n) memory. An item whose
    value is 0 or less is never chosen, a weightless one of positive value always is,
    and of identical items the lowest indices are.

    Args:
        weights: Whole numbers, at least 0.
        values: Integers, which are summed exactly, or floats, which are summed at
            least as finely as in float64.
        capacity: At least 0; may be infinite.
        memory_limit: The most bytes that the DP rows may take, 1 GiB by default.
            The O(n) lists that describe the items are not counted.
        work_limit: The most work on those rows, in steps of roughly a nanosecond.
            It is a count, so the outcome is the same on any machine.

    Returns:
        The chosen indices, ascending.

    Raises:
        ValueError: A number is out of range, or the lengths differ.
        MemoryError: The rows would pass ``memory_limit``. They are not allocated.
        WorkLimitError: No optimum was proved within ``work_limit``.
    """
    sizes, worths, capacity = checked(
        ("weights", "values", "capacity"), weights, values, capacity
    )
    whole = list(map(int, sizes))
    if whole != sizes:
        index = operator.indexOf(map(operator.eq, whole, sizes), False)
        raise ValueError(f"weights[{index}] must be a whole number, got {sizes[index]}")
    return solve(
        whole, worths, int(min(capacity, sum(whole))), memory_limit, work_limit
    )
