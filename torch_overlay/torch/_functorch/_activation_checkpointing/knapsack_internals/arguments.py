"""Check a solver's arguments, and shape its result for the partitioner."""

import itertools
import math
import numbers
from collections.abc import Iterable
from typing import Any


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
    # Fast path: if the sum is finite, every item is. An infinite sum may be mere
    # overflow, so check each item before raising.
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


def checked(
    names: tuple[str, str, str], sizes: Any, values: Any, budget: Any
) -> tuple[list[Any], list[Any], float]:
    """Validate and convert the three arguments. ``names`` are for error messages."""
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


def as_solver_result(
    runtime: list[float], saved: list[int]
) -> tuple[float, list[int], list[int]]:
    """The triple that the partitioner expects from a solver."""
    is_unsaved = [True] * len(runtime)
    for index in saved:
        is_unsaved[index] = False
    recomputable = [*itertools.compress(range(len(runtime)), is_unsaved)][::-1]
    total = sum(map(runtime.__getitem__, saved))
    # A float, as from the other solvers, unless that would round an integer sum.
    return float(total) if total < 2**53 else total, saved, recomputable
