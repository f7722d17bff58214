"""Spend the room under a peak limit on the recomputation that costs the most.

Saving an op's results holds them from their last use in the forward until the point at
which the backward would have rebuilt them. That is a knapsack at every point in time.
Few points bind, so the most overfull one is solved, and then the next.
"""

from __future__ import annotations

import itertools
import math
import operator
from typing import NamedTuple, TYPE_CHECKING

from ..knapsack_hirschberg import solve_knapsack
from ..memory_model.graph import OpId, Phase


if TYPE_CHECKING:
    from ..memory_model.graph import BufferId, MemoryGraph
    from ..memory_model.simulator import Estimate


# These two bound the time of one fill, whatever the sizes are. The grid wastes at most
# one cell an item, and overfull points after the last knapsack take nothing new.
_GRID_CELLS = 2**15
_MOST_KNAPSACKS = 12


class Candidate(NamedTuple):
    """Saving ``buffers`` adds ``size`` bytes over [start, stop) and spares ``gain``.

    Time runs over the forward's ops and on through the backward's.
    """

    op: OpId
    buffers: list[BufferId]
    size: int
    gain: float
    start: int
    stop: int


class _PostDominators(NamedTuple):
    """For each redone op and each buffer read, the op that alone makes it needed.

    ``len(graph.ops)`` stands for the backward itself.
    """

    of_op: dict[OpId, OpId]
    of_buffer: dict[BufferId, OpId]


def _post_dominators(graph: MemoryGraph, estimate: Estimate) -> _PostDominators:
    ops, root = graph.ops, OpId(len(graph.ops))
    of_op: dict[OpId, OpId] = {}
    of_buffer = dict.fromkeys(graph.gradients, root)
    for index in estimate.backward.order:
        if ops[index].phase is not Phase.FORWARD:
            of_buffer.update(dict.fromkeys(ops[index].inputs, root))

    def meet(a: OpId, b: OpId) -> OpId:
        while a != b and root not in (a, b):
            a, b = (of_op[a], b) if a < b else (a, of_op[b])
        return max(a, b)

    for index in reversed(estimate.redone):
        parent = None
        for buffer in ops[index].outputs:
            if buffer in of_buffer and buffer not in estimate.saved:
                user = of_buffer[buffer]
                parent = user if parent is None else meet(parent, user)
        of_op[index] = root if parent is None else parent
        for buffer in ops[index].inputs:
            of_buffer[buffer] = meet(of_buffer.get(buffer, index), index)
    return _PostDominators(of_op, of_buffer)


def find_candidates(
    graph: MemoryGraph, estimate: Estimate, flops_only: bool
) -> list[Candidate]:
    """The redone ops that could be saved instead, no two of which overlap in gain."""
    ops, sizes, root = graph.ops, graph.sizes, OpId(len(graph.ops))
    parent_of, user_of = _post_dominators(graph, estimate)
    gain: list[float] = [0] * (root + 1)
    flops, released = [0] * (root + 1), [0] * (root + 1)
    for buffer in estimate.saved:
        released[user_of[buffer]] += sizes[buffer]
    offset = len(estimate.forward.order)
    time_of = {op: offset + p for p, op in enumerate(estimate.backward.order)}
    candidates = []
    for index in estimate.redone:
        op, parent = ops[index], parent_of[index]
        gain[index] += op.cost
        flops[index] += op.flops
        gain[parent] += gain[index]
        flops[parent] += flops[index]
        released[parent] += released[index]
        if gain[index] <= 0 or (flops_only and not flops[index]):
            continue
        buffers = [b for b in op.outputs if b in user_of and b not in estimate.saved]
        if graph.savable.issuperset(buffers):
            size = max(sum(sizes[b] for b in buffers) - released[index], 0)
            start = min(estimate.forward.last_use.get(b, -1) for b in buffers) + 1
            candidates.append(
                Candidate(index, buffers, size, gain[index], start, time_of[index])
            )

    candidates.sort(key=lambda candidate: -candidate.gain / max(candidate.size, 1))
    chosen: dict[OpId, Candidate] = {}
    above_chosen = {root: False}
    for candidate in candidates:
        path, index = [], candidate.op
        while index not in above_chosen:
            path.append(index)
            index = parent_of[index]
        if path and index not in chosen:
            chosen[candidate.op] = candidate
            above_chosen.update(dict.fromkeys(path, True))
    return list(chosen.values())


def accept_candidates(
    candidates: list[Candidate], estimate: Estimate, limit: int, other_calls: float = 0
) -> list[Candidate]:
    """The most valuable ``candidates`` that keep ``estimate`` under ``limit``."""
    memory = estimate.forward.memory + estimate.backward.memory
    limit -= int(other_calls * estimate.footprint.held)

    def bytes_at(candidate: Candidate, time: int) -> int:
        calls = other_calls + (candidate.start <= time < candidate.stop)
        return math.ceil(calls * candidate.size)

    for attempt in itertools.count():
        change = [0] * (len(memory) + 1)
        for candidate in candidates:
            change[0] += int(other_calls * candidate.size)
            change[candidate.start] += candidate.size
            change[candidate.stop] -= candidate.size
        totals = list(map(operator.add, memory, itertools.accumulate(change)))
        if (highest := max(totals)) <= limit:
            break
        time = totals.index(highest)
        rivals = [c for c in candidates if bytes_at(c, time)]
        candidates = [c for c in candidates if not bytes_at(c, time)]
        if not rivals:
            break
        room = limit - memory[time]
        if room > 0 and attempt < _MOST_KNAPSACKS:
            sizes = [bytes_at(rival, time) for rival in rivals]
            unit = max(math.gcd(*sizes), room // _GRID_CELLS)
            weights = [-(-size // unit) for size in sizes]
            kept = solve_knapsack(weights, [c.gain for c in rivals], room // unit)
            candidates += [rivals[index] for index in kept]
    return candidates
