"""The ``"exact"`` solver: the knapsack on true byte sizes, with no grid."""

import logging
import math

from .knapsack_hirschberg import sliding_hirschberg
from .knapsack_internals.arguments import as_solver_result
from .knapsack_internals.limits import WorkLimitError
from .knapsack_internals.solver import solve_knapsack


log = logging.getLogger(__name__)

# Lower than a direct call's limit: a compile shares the host with the model.
COMPILE_MEMORY_LIMIT = 2**28
# A few seconds.
COMPILE_WORK_LIMIT = 2**30
# The rows of this many cells take 6 MiB, and round a size up by 0.0004% of the budget.
_FALLBACK_CELLS = 2**18


def _solve_roughly(sizes: list[int], runtimes: list[float], capacity: int) -> list[int]:
    """The better of the greedy answer and that on a grid, which rounds sizes up."""
    useful = [index for index, runtime in enumerate(runtimes) if runtime > 0]
    useful.sort(key=lambda index: sizes[index] / runtimes[index])

    def filled(start: list[int]) -> list[int]:
        saved, room = set(start), capacity - sum(sizes[index] for index in start)
        for index in useful:
            if index not in saved and sizes[index] <= room:
                saved.add(index)
                room -= sizes[index]
        return sorted(saved)

    # The plain method's work is known beforehand: each item meets each cell twice,
    # over all the levels of the split.
    cells = min(_FALLBACK_CELLS, COMPILE_WORK_LIMIT // (4 * len(sizes)) + 1)
    unit = capacity // cells + 1
    weights = [-(-size // unit) for size in sizes]
    on_grid = sliding_hirschberg(weights, runtimes, capacity // unit)
    return max(map(filled, (on_grid, [])), key=lambda s: sum(runtimes[i] for i in s))


def solve_in_bytes(sizes: list[int], runtimes: list[float], capacity: int) -> list[int]:
    """Like ``solve_knapsack``, but gives up optimality, never fit, at its limits."""
    try:
        return solve_knapsack(
            sizes,
            runtimes,
            capacity,
            memory_limit=COMPILE_MEMORY_LIMIT,
            work_limit=COMPILE_WORK_LIMIT,
        )
    except (MemoryError, WorkLimitError) as error:
        log.warning(
            "An exact activation memory plan takes too much %s to solve. Sizes are "
            "rounded up to a grid: the plan fits, but may recompute more.",
            "memory" if isinstance(error, MemoryError) else "time",
        )
    return _solve_roughly(sizes, runtimes, capacity)


def exact_knapsack(
    sizes: list[int], runtimes: list[float], budget: float, full_bytes: int
) -> tuple[float, list[int], list[int]]:
    """Save ``sizes`` up to the share ``budget`` of ``full_bytes``, all in bytes."""
    # The float nearest to 0.3 is a little under it, which must not cost a byte.
    capacity = math.floor(round(budget * full_bytes, 3))
    return as_solver_result(runtimes, solve_in_bytes(sizes, runtimes, capacity))
