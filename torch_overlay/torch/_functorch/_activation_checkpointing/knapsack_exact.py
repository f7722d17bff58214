"""The ``"exact"`` solver: the knapsack on true byte sizes, with no grid."""

import logging
import math

from .knapsack_hirschberg import as_solver_result, solve_knapsack


log = logging.getLogger(__name__)

# Lower than a direct call's limit: a compile shares the host with the model.
COMPILE_MEMORY_LIMIT = 2**28
# Two rows of this many cells take 4 MiB, and round a size up by 0.0004% of the budget.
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


def exact_knapsack(
    sizes: list[int], runtimes: list[float], budget: float, full_bytes: int
) -> tuple[float, list[int], list[int]]:
    """Save ``sizes`` up to the share ``budget`` of ``full_bytes``, all in bytes."""
    # The float nearest to 0.3 is a little under it, which must not cost a byte.
    capacity = math.floor(round(budget * full_bytes, 3))
    return as_solver_result(runtimes, solve_in_bytes(sizes, runtimes, capacity))
