"""The 0/1 knapsack in O(n * W) time and O(n + W) memory, as in arXiv 2608.08740.

There are n items, each with a weight and a value, and a capacity W. ``dp_knapsack``
fills a table of n rows, in which cell c of row i is the best value that the first i
items reach within capacity c. It then walks the table backwards to find the items.

*The sliding row.* Each row depends only on the one before, so one row is enough to
find the best value. It does not say which items reach that value.

*Hirschberg's split.* Slide one row over each half of the items. An optimum gives the
left half some capacity c and the right half W - c, so the best c is the one at which
the two rows sum highest. Each half is then a knapsack of its own. A level of that
recursion does half of the work of the level above, so all levels take twice the first.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch.utils._mode_utils import no_dispatch

from .knapsack_internals.arguments import (
    as_solver_result,
    checked,
    DEFAULT_MEMORY_LIMIT,
)
from .knapsack_internals.core import solve


# The grid of ``dp_knapsack``: sizes are rounded to the nearest 1 / GRID.
GRID = 10_000
# The two halves' rows and one temporary, in cells of 8 bytes.
_BYTES_PER_CAPACITY = 3 * 8

# (weight, value, index in the caller's list)
_Item = tuple[int, float, int]


def _slide(items: Sequence[_Item], capacity: int, dtype: torch.dtype) -> torch.Tensor:
    """The last row of the table: the best value within each capacity from 0 on."""
    row = torch.zeros(capacity + 1, dtype=dtype, device="cpu")
    for weight, value, _ in items:
        # row[c] = max(row[c], row[c - weight] + value). The sum is a copy of the old
        # row, so no item is taken twice.
        row[weight:].clamp_(min=row[: len(row) - weight] + value)
    return row


def _choose(items: Sequence[_Item], capacity: int, dtype: torch.dtype) -> list[int]:
    items = [item for item in items if item[0] <= capacity]
    if sum(weight for weight, _, _ in items) <= capacity:
        return [index for _, _, index in items]
    left, right = items[: len(items) // 2], items[len(items) // 2 :]
    # Cell c is the optimum if the right half gets c, and the left half the rest.
    totals = _slide(left, capacity, dtype).flip(0)
    totals += _slide(right, capacity, dtype)
    share = int(totals.argmax())  # the first of equals, which favours low indices
    del totals  # or every level of the recursion would hold a row
    return _choose(left, capacity - share, dtype) + _choose(right, share, dtype)


def sliding_hirschberg(
    weights: Sequence[int],
    values: Sequence[float],
    capacity: int,
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
) -> list[int]:
    """The ascending indices of an optimum, by the paper's method and nothing else.

    Integer values are summed exactly if their total fits int64, and all others in
    float64. Raises ``MemoryError`` if the rows would take over ``memory_limit`` bytes.
    """
    items = [item for item in zip(weights, values, range(len(weights))) if item[1] > 0]
    is_trivial = sum(weight for weight, _, _ in items) <= capacity
    if not is_trivial and _BYTES_PER_CAPACITY * (capacity + 1) > memory_limit:
        raise MemoryError(f"this knapsack needs over memory_limit={memory_limit} bytes")
    total = sum(value for _, value, _ in items)
    dtype = torch.int64 if isinstance(total, int) and total < 2**63 else torch.float64
    if dtype.is_floating_point:
        items = [(weight, float(value), index) for weight, value, index in items]
    with no_dispatch():  # the partitioner runs under FakeTensorMode
        return _choose(items, capacity, dtype)


def on_grid(size: float) -> int:
    scaled = size * GRID
    return int(size) * GRID if scaled == math.inf else round(scaled)


def dp_knapsack_sliding_hirschberg(
    memory: Iterable[float],
    runtime: Iterable[float],
    max_memory: float,
    *,
    memory_limit: int = DEFAULT_MEMORY_LIMIT,
) -> tuple[float, list[int], list[int]]:
    """A drop-in for ``dp_knapsack`` that needs no (n + 1) x (W + 1) table.

    ``memory`` and ``max_memory`` are rounded to the nearest 1/10,000 in both, so the
    unrounded sizes of the saved items can sum to slightly more than ``max_memory``.
    An item whose runtime is 0 or less is never saved.

    Returns:
        The runtime saved, the saved indices (ascending) and the recomputable indices
        (descending).

    Raises:
        ValueError: A number is out of range, or the lengths differ.
        MemoryError: The rows would take over ``memory_limit`` bytes.
    """
    sizes, runtimes, max_memory = checked(
        ("memory", "runtime", "max_memory"), memory, runtime, max_memory
    )
    rounded = {size: on_grid(size) for size in set(sizes)}  # layers repeat
    weights = list(map(rounded.__getitem__, sizes))
    capacity = sum(weights) if max_memory == math.inf else on_grid(max_memory)
    # The same optimum as ``sliding_hirschberg``, but most items never reach a row.
    saved = solve(weights, runtimes, capacity, memory_limit)
    return as_solver_result(runtimes, saved)
