"""Shrink a 0/1 knapsack to a few kinds of item, and map a solution back.

A model repeats its layers, so the partitioner's hundreds of items are copies of a few
dozen, and matmuls that share an inner dimension tie exactly in value per byte.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._mode_utils import no_dispatch

from .bounds import by_efficiency, Item


# Float values are scaled until their sum is just under 2**_FLOAT_BITS.
_FLOAT_BITS = 60


def _as_integers(values: list[Any], copies: list[int]) -> list[int]:
    """Scale floats by a power of two, so that they sum more finely than in float64."""
    if set(map(type, values)) <= {int}:
        return values
    exponent = math.frexp(max(values))[1]
    total = sum(math.ldexp(v, -exponent) * n for v, n in zip(values, copies))
    shift = _FLOAT_BITS - math.frexp(total)[1] - exponent
    return [round(math.ldexp(value, shift)) or 1 for value in values]


def _without_gcd(numbers: list[int]) -> tuple[list[int], int]:
    unit = math.gcd(*numbers) or 1
    return (numbers if unit == 1 else [n // unit for n in numbers]), unit


def sift(
    weights: Sequence[int], values: Sequence[float], capacity: int
) -> tuple[list[int], list[int]]:
    """The items that every optimum takes, and those that are still undecided.

    In a long list the LP bound decides most items, and tensor ops find those far faster
    than Python. The bound is in float64 with a margin for rounding, which can only
    leave more items undecided.
    """
    with no_dispatch():
        w, v = (
            torch.tensor(x, dtype=torch.float64, device="cpu")
            for x in (weights, values)
        )
        order = (v / w.clamp(min=0.5)).argsort(descending=True, stable=True)
        used = w[order].cumsum(0)
        split = int(torch.searchsorted(used, capacity, right=True))
        if not 0 < split < int((v > 0).sum()):
            return [], list(range(len(weights)))
        room, greedy = capacity - int(used[split - 1]), float(v[order[:split]].sum())
        for index in order[split : split + len(order) // 8].tolist():
            if weights[index] <= room:
                room, greedy = room - weights[index], greedy + values[index]
        rate = float(v[order[split]] / w[order[split]].clamp(min=1))
        profit = v - rate * w
        bound = rate * capacity + float(profit.clamp(min=0).sum())
        gap = bound - greedy + bound * len(order) * 2**-50
        taken, in_doubt = profit > gap, profit.abs() <= gap
        return taken.nonzero()[:, 0].tolist(), in_doubt.nonzero()[:, 0].tolist()


class Reduction:
    """A smaller, equivalent problem: ``items`` (by efficiency) and ``capacity``."""

    def __init__(
        self, weights: Sequence[int], values: Sequence[float], capacity: int
    ) -> None:
        places = defaultdict(list)
        for index, kind in enumerate(zip(weights, values)):
            places[kind].append(index)
        self._free = [i for k in places if k[0] == 0 and k[1] > 0 for i in places[k]]
        kinds = [k for k in places if 0 < k[0] <= capacity and k[1] > 0]
        indices = list(map(places.__getitem__, kinds))
        copies = list(map(len, indices))
        sizes, unit = _without_gcd([weight for weight, _ in kinds])
        worths, _ = _without_gcd(_as_integers([value for _, value in kinds], copies))
        self.capacity = capacity // unit

        items = list(zip(sizes, worths, copies))
        order = by_efficiency(items, self.capacity)
        self.items: list[Item] = list(map(items.__getitem__, order))
        self._indices = list(map(indices.__getitem__, order))
        # (host, guest, k, copies of the guest), where one guest equals k hosts.
        self._merges: list[tuple[int, int, int, int]] = []
        if 2 * len(kinds) <= sum(copies):
            self._merge_multiples()

    def _merge_multiples(self) -> None:
        """Replace an item that is exactly k times another, its host, by k more hosts.

        The host needs at least k - 1 copies already. Then any count of hosts in a
        solution can be turned back into real items.
        """
        items, start = self.items, 0
        for stop in range(1, len(items) + 1):
            weight, value, _ = items[start]
            if stop < len(items) and items[stop][1] * weight == value * items[stop][0]:
                continue
            host, *guests = sorted(range(start, stop), key=items.__getitem__)
            for guest in guests:
                weight, value, copies = items[host]
                times, rest = divmod(items[guest][0], weight)
                if rest == 0 and times <= copies + 1:
                    self._merges.append((host, guest, times, items[guest][2]))
                    items[host] = (weight, value, copies + times * items[guest][2])
                    items[guest] = (*items[guest][:2], 0)
            start = stop

    def indices(self, counts: list[int]) -> list[int]:
        """The original items for ``counts`` of ``items``: lowest indices first."""
        for host, guest, times, copies in reversed(self._merges):
            counts[guest] = min(copies, counts[host] // times)
            counts[host] -= times * counts[guest]
        saved = self._free.copy()
        for indices, count in zip(self._indices, counts):
            saved += indices[:count]
        return sorted(saved)
