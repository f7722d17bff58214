"""Exact knapsack solvers for the activation memory budget, in O(capacity + n) memory.

This module checks and quantizes the arguments; ``knapsack_internals`` solves.
"""

import itertools
import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any

from .knapsack_internals.core import solve
from .knapsack_internals.limits import Limits


# The grid of ``dp_knapsack``: sizes are rounded to the nearest 1 / GRID.
GRID = 10_000
DEFAULT_MEMORY_LIMIT = 2**30


def _plain(number: Any, name: str) -> float:
    """A Python int or float, from a NumPy scalar, a 0-d tensor or any real number."""
    plain = number.tolist() if hasattr(number, "tolist") else number
    if isinstance(plain, numbers.Integral):
        return int(plain)
    if not hasattr(plain, "__float__"):
        raise TypeError(f"{name} must be a real number, got {number!r}")
    return float(plain)


def _numbers(sequence: Any, name: str, *, signed: bool) -> list[Any]:
    items = sequence.tolist() if hasattr(sequence, "tolist") else sequence
    if not isinstance(items, Iterable):
        raise TypeError(f"{name} must be a sequence of numbers, got {sequence!r}")
    items = list(items)
    types = set(map(type, items))
    if not types <= {int, float}:
        items = [_plain(item, f"{name}[{i}]") for i, item in enumerate(items)]
    # One pass in C clears almost every input; a sum can overflow, so it cannot accuse.
    try:
        finite = types <= {int} or math.isfinite(sum(items))
    except OverflowError:
        finite = False
    if not finite or (not signed and min(items, default=0) < 0):
        for index, item in enumerate(items):
            if not -math.inf < item < math.inf or (not signed and item < 0):
                wanted = "finite" if signed else "finite and at least 0"
                raise ValueError(f"{name}[{index}] must be {wanted}, got {item}")
    return items


def _checked(
    names: tuple[str, str, str], sizes: Any, values: Any, budget: Any
) -> tuple[list[Any], list[Any], float]:
    sizes = _numbers(sizes, names[0], signed=False)
    values = _numbers(values, names[1], signed=True)
    if len(sizes) != len(values):
        longer = names[0] if len(sizes) > len(values) else names[1]
        raise ValueError(
            f"{names[0]} and {names[1]} must have the same length, got {len(sizes)} "
            f"and {len(values)}: {longer}[{min(len(sizes), len(values))}] is unpaired"
        )
    budget = _plain(budget, names[2])
    if not budget >= 0:
        raise ValueError(f"{names[2]} must be at least 0, got {budget}")
    return sizes, values, budget


def _on_grid(size: float) -> int:
    scaled = size * GRID
    return int(size) * GRID if scaled == math.inf else round(scaled)


def as_solver_result(
    runtime: list[float], saved: list[int]
) -> tuple[float, list[int], list[int]]:
    """The triple that the partitioner expects from a solver."""
    is_left = [True] * len(runtime)
    for index in saved:
        is_left[index] = False
    recomputable = list(itertools.compress(range(len(runtime)), is_left))[::-1]
    total = sum(map(runtime.__getitem__, saved))
    # A float, as from the other solvers, unless that would round an integer sum.
    return float(total) if total < 2**53 else total, saved, recomputable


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
    sizes, worths, capacity = _checked(
        ("weights", "values", "capacity"), weights, values, capacity
    )
    whole = list(map(int, sizes))
    if whole != sizes:
        index = operator.indexOf(map(operator.eq, whole, sizes), False)
        raise ValueError(f"weights[{index}] must be a whole number, got {sizes[index]}")
    limits = Limits(memory_limit, work_limit)
    return solve(whole, worths, int(min(capacity, sum(whole))), limits)


def dp_knapsack_sliding_hirschberg(
    memory: Iterable[float],
    runtime: Iterable[float],
    max_memory: float,
    *,
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
) -> tuple[float, list[int], list[int]]:
    """A drop-in for ``dp_knapsack`` that needs no (n + 1) x (W + 1) table.

    ``memory`` and ``max_memory`` are rounded to the nearest 1/10,000, as there, so the
    unrounded sizes of the saved items can sum to slightly more than ``max_memory``.
    See ``solve_knapsack`` for ties, ``memory_limit`` and the errors raised.

    Returns:
        The runtime saved, the saved indices (ascending) and the recomputable indices
        (descending).
    """
    sizes, runtimes, max_memory = _checked(
        ("memory", "runtime", "max_memory"), memory, runtime, max_memory
    )
    rounded = {size: _on_grid(size) for size in set(sizes)}  # layers repeat
    weights = list(map(rounded.__getitem__, sizes))
    capacity = sum(weights) if max_memory == math.inf else _on_grid(max_memory)
    limits = Limits(memory_limit, math.inf)
    return as_solver_result(runtimes, solve(weights, runtimes, capacity, limits))
