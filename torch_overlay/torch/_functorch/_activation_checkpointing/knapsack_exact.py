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
# A few seconds. The unit is described in ``Limits``.
COMPILE_WORK_LIMIT = 2**30
# A grid this fine takes 6 MiB, and rounds a size up by at most 0.0004% of the budget.
_FALLBACK_CELLS = 2**18


def _solve_roughly(sizes: list[int], runtimes: list[float], capacity: int) -> list[int]:
    """The better of the greedy solution and the optimum with sizes rounded up."""
    useful = [index for index, runtime in enumerate(runtimes) if runtime > 0]
    useful.sort(key=lambda index: sizes[index] / runtimes[index])

    def filled(start: list[int]) -> list[int]:
        saved, room = set(start), capacity - sum(sizes[index] for index in start)
        for index in useful:
            if index not in saved and sizes[index] <= room:
                saved.add(index)
                room -= sizes[index]
        return sorted(saved)

    # The work of ``sliding_hirschberg`` is known in advance: an add and a max for each
    # item and cell, doubled by the recursion. Choose a grid that keeps it in the limit.
    cells = min(_FALLBACK_CELLS, COMPILE_WORK_LIMIT // (4 * len(sizes)) + 1)
    unit = capacity // cells + 1
    weights = [-(-size // unit) for size in sizes]
    on_grid = sliding_hirschberg(weights, runtimes, capacity // unit)
    return max(map(filled, (on_grid, [])), key=lambda s: sum(runtimes[i] for i in s))


def solve_in_bytes(sizes: list[int], runtimes: list[float], capacity: int) -> list[int]:
    """``solve_knapsack``, or past its limits a solution that fits but may be worse."""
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
    """Choose the ``sizes`` to save, within ``budget * full_bytes`` bytes."""
    # The float nearest to 0.3 is a little under it, which must not cost a byte.
    capacity = math.floor(round(budget * full_bytes, 3))
    return as_solver_result(runtimes, solve_in_bytes(sizes, runtimes, capacity))
