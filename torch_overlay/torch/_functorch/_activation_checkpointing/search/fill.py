"""Spend the room under a peak limit on the recomputation that costs the most.

Saving an op's results holds them from their last use in the forward until the point at
which the backward would have rebuilt them. That is a knapsack at every point in time.
Few points exceed the limit, so solve the one that exceeds it most, and repeat.
"""

import functools
import itertools
import math
import operator
from typing import NamedTuple

from ..knapsack_internals.solver import solve_knapsack
from ..memory_model.graph import BufferId, MemoryGraph, OpId, Phase
from ..memory_model.simulator import Estimate


# These bound the time of one fill. Rounding to the grid wastes at most one cell per
# item. Once the knapsacks are used up, a point over the limit drops all its candidates.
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
    flops: int
    start: int
    stop: int


class CandidateFinder:
    def __init__(self, graph: MemoryGraph) -> None:
        self._graph, self._root = graph, OpId(len(graph.ops))
        backward = (op for op in graph.ops if op.phase is Phase.BACKWARD)
        read = graph.gradients.union(*(op.inputs for op in backward))
        self._always_read = dict.fromkeys(read, self._root)
        self._optional = set(graph.ops_in(Phase.HOISTABLE, Phase.ON_DEMAND))
        # A sweep starts from one plan again and again.
        self._ranked = functools.lru_cache(maxsize=8)(self._rank)

    def _post_dominators(
        self, estimate: Estimate
    ) -> tuple[dict[OpId, OpId], dict[BufferId, OpId]]:
        """The nearest op that all uses pass through, of each redone op and its inputs.

        Saving that op's results makes them unneeded. ``_root`` is the backward itself.
        """
        ops, root, saved = self._graph.ops, self._root, estimate.saved
        of_op: dict[OpId, OpId] = {}
        of_buffer = self._always_read.copy()
        for index in self._optional.intersection(estimate.backward.order):
            of_buffer.update(dict.fromkeys(ops[index].inputs, root))

        def meet(a: OpId, b: OpId) -> OpId:
            while a != b:
                if a == root or b == root:
                    return root
                a, b = (of_op[a], b) if a < b else (a, of_op[b])
            return a

        for index in reversed(estimate.redone):
            parent, op = None, ops[index]
            for buffer in op.outputs:
                if buffer in of_buffer and buffer not in saved:
                    user = of_buffer[buffer]
                    parent = user if parent is None else meet(parent, user)
            of_op[index] = root if parent is None else parent
            for buffer in op.inputs:
                user = of_buffer.setdefault(buffer, index)
                if user not in (index, root):
                    of_buffer[buffer] = meet(user, index)
        return of_op, of_buffer

    def _rank(self, estimate: Estimate) -> tuple[list[Candidate], dict[OpId, OpId]]:
        """The redone ops that could be saved, best first, and the post-dominators."""
        graph, root, saved = self._graph, self._root, estimate.saved
        ops, sizes, last_use = graph.ops, graph.sizes, estimate.forward.last_use
        parent_of, user_of = self._post_dominators(estimate)
        gain: list[float] = [0] * (root + 1)
        flops, released = [0] * (root + 1), [0] * (root + 1)
        for buffer in saved:
            released[user_of[buffer]] += sizes[buffer]
        times = itertools.count(len(estimate.forward.order))
        time_of = dict(zip(estimate.backward.order, times))
        candidates = []
        for index in estimate.redone:
            op, parent = ops[index], parent_of[index]
            gain[index] += op.cost
            flops[index] += op.flops
            gain[parent] += gain[index]
            flops[parent] += flops[index]
            released[parent] += released[index]
            buffers, size, start = [], -released[index], time_of[index]
            for buffer in op.outputs:
                if buffer in user_of and buffer not in saved:
                    buffers.append(buffer)
                    size += sizes[buffer]
                    start = min(start, last_use.get(buffer, -1) + 1)
            if gain[index] > 0 and graph.savable.issuperset(buffers):
                size, stop = max(size, 0), time_of[index]
                spared = gain[index], flops[index]
                candidates.append(Candidate(index, buffers, size, *spared, start, stop))
        candidates.sort(key=lambda candidate: -candidate.gain / (candidate.size or 1))
        return candidates, parent_of

    def __call__(self, estimate: Estimate, flops_only: bool) -> list[Candidate]:
        """The best candidates of which no two spare the same recomputation."""
        candidates, parent_of = self._ranked(estimate)
        chosen: dict[OpId, Candidate] = {}
        spoken_for = {self._root}
        for candidate in candidates:
            index = candidate.op
            if index in spoken_for or (flops_only and not candidate.flops):
                continue
            path = []
            while index not in spoken_for:
                path.append(index)
                index = parent_of[index]
            if index not in chosen:
                chosen[candidate.op] = candidate
                spoken_for.update(path)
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
