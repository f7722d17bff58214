"""The ``"exact"`` solver: the knapsack on true byte sizes, with no grid."""

import logging
import math
from fractions import Fraction

from .knapsack_hirschberg import as_solver_result, solve_knapsack


log = logging.getLogger(__name__)

# Lower than a direct call's limit: a compile shares the host with the model.
COMPILE_MEMORY_LIMIT = 2**28
_FALLBACK_CELLS = 2**18


def solve_in_bytes(sizes: list[int], runtimes: list[float], capacity: int) -> list[int]:
    """Like ``solve_knapsack``, but trades optimality, never fit, for a MemoryError."""
    try:
        return solve_knapsack(
            sizes, runtimes, capacity, memory_limit=COMPILE_MEMORY_LIMIT
        )
    except MemoryError:
        unit = capacity // _FALLBACK_CELLS + 1
    log.warning(
        "An exact activation memory plan needs more than %d bytes to solve. Sizes are "
        "rounded up to multiples of %d bytes: the plan fits, but may recompute more.",
        COMPILE_MEMORY_LIMIT,
        unit,
    )
    return solve_knapsack([-(-s // unit) for s in sizes], runtimes, capacity // unit)


def budget_in_bytes(sizes: list[int], memory: list[float], max_memory: float) -> int:
    """Undo the partitioner's scaling: ``memory`` is ``sizes`` over a whole number."""
    if not any(sizes):
        return 0
    whole = round(max(sizes) / max(memory))
    # As the decimal that was typed: the float nearest to 0.3 is a little under it.
    return math.floor(Fraction(str(float(max_memory))) * whole)


def exact_knapsack(
    sizes: list[int], memory: list[float], runtimes: list[float], max_memory: float
) -> tuple[float, list[int], list[int]]:
    """Solve on ``sizes``, the bytes of which ``memory`` holds the normalized form."""
    capacity = budget_in_bytes(sizes, memory, max_memory)
    return as_solver_result(runtimes, solve_in_bytes(sizes, runtimes, capacity))
