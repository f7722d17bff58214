"""The memory that a plan holds at each op of the forward and the backward.

The order is the one that will run. The backward's own ops keep their places, and a
forward op is redone just before the first op that needs it, as
``reordering_to_mimic_autograd_engine`` arranges. A buffer lives until its last use.
"""

import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from .graph import BufferId, Buffers, INPUT, MemoryGraph, OpId, Phase
from .plan import Footprint


# An index into ``Schedule.order``.
Position = int


@dataclass
class Schedule:
    """The ops of one pass in order, and its memory."""

    order: list[OpId]
    memory: list[int]  # the bytes held while each of those ops runs
    last_use: dict[BufferId, Position]


@dataclass(eq=False)
class Estimate:
    saved: Buffers  # only the buffers that the backward reads
    redone: dict[OpId, None]  # ascending
    forward: Schedule
    backward: Schedule
    footprint: Footprint
    peak: int
    cost: float


class Simulator:
    """Estimates a plan, given as the buffers to save, in time linear in the graph."""

    def __init__(self, graph: MemoryGraph, other_calls: float = 0) -> None:
        self.graph, self.other_calls = graph, other_calls
        ops = graph.ops
        self._forward = graph.ops_in(Phase.FORWARD)
        self._backward = graph.ops_in(Phase.BACKWARD, Phase.HOISTABLE)
        self._is_forward = frozenset(self._forward)
        self._inputs = [op.inputs for op in ops]
        self._replays = {
            OpId(i): op.replay_bytes for i, op in enumerate(ops) if op.replay_bytes
        }
        # What ``_schedule`` reads of each op, unpacked once: it is the hottest loop.
        self._facts = [
            (op.inputs, op.outputs, graph.bytes_of(op.outputs), op.workspace, op.fusion)
            for op in ops
        ]
        self._costs = [op.cost for op in ops]
        made = {b for i in self._backward for b in ops[i].outputs}
        self._made_in_backward = made
        # For each backward op, the inputs that must be saved or recomputed.
        self._activations = {
            i: [b for b in ops[i].inputs if graph.makers[b] != INPUT and b not in made]
            for i in self._backward
        }
        fusions = [(OpId(i), op.fusion) for i, op in enumerate(ops)]
        self._inlined_in_forward = {i for i, f in fusions if f.inlined_in_forward}
        self._inlined_in_backward = {i for i, f in fusions if f.inlined_in_backward}
        self._kept_results = graph.kept_results()
        # The forward of a plan that saves nothing.
        self._bare_forward = self._schedule(
            self._forward, 0, frozenset(), graph.results, self._inlined_in_forward
        )
        # The position from which saving a buffer adds to that forward's memory: just
        # after its last use, or at its own op if it would otherwise be inlined.
        self._saved_from = {
            buffer: position
            if index in self._inlined_in_forward
            else self._bare_forward.last_use.get(buffer, position) + 1
            for position, index in enumerate(self._forward)
            for buffer in ops[index].outputs
            if buffer not in graph.results
        }
        self._at_the_end = graph.floor()

    def _ancestors(
        self, buffers: Iterable[BufferId], stop: Buffers, seen: set[OpId]
    ) -> list[OpId]:
        """The ops not yet ``seen`` that compute ``buffers`` from ``stop``, in order."""
        inputs, makers = self._inputs, self.graph.makers
        found, stack = [], list(buffers)
        while stack:
            buffer = stack.pop()
            if (maker := makers[buffer]) not in seen and buffer not in stop:
                seen.add(maker)
                found.append(maker)
                stack += inputs[maker]
        found.sort()
        return found

    def to_rebuild(self, estimate: Estimate, buffer: BufferId) -> list[OpId]:
        """What else is redone without ``buffer``, if all else that is saved stays."""
        ops, maker = self.graph.ops, self.graph.makers[buffer]
        needed = self._ancestors(ops[maker].inputs, estimate.saved, {INPUT})
        return [i for i in (*needed, maker) if i not in estimate.redone]

    def rebuild_cost(self, estimate: Estimate, buffer: BufferId) -> float:
        return sum(map(self._costs.__getitem__, self.to_rebuild(estimate, buffer)))

    def _backward_order(self, saved: Buffers) -> list[OpId]:
        graph, own = self.graph, self._backward
        if not saved.isdisjoint(self._made_in_backward):
            # The min-cut has hoisted some of the backward's ops into the forward.
            always = graph.ops_in(Phase.BACKWARD)
            roots = [b for i in always for b in graph.ops[i].outputs]
            needed = set(self._ancestors([*roots, *graph.gradients], saved, {INPUT}))
            own = [i for i in own if i in needed]
        order: list[OpId] = []
        seen = {INPUT, *own}
        makers = graph.makers
        for index in own:
            for buffer in (activations := self._activations[index]):
                if buffer not in saved and makers[buffer] not in seen:
                    order += self._ancestors(activations, saved, seen)
                    break
            order.append(index)
        return order + self._ancestors(graph.gradients, saved, seen)

    def _schedule(
        self,
        order: list[OpId],
        start: int,
        given: Buffers,
        kept: Buffers,
        inlined: set[OpId],
    ) -> Schedule:
        """Run ``order`` from ``start`` bytes, which include the buffers ``given``.

        Every buffer is freed after its last use, except those in ``kept``.
        """
        facts, sizes = self._facts, self.graph.sizes
        last_use: dict[BufferId, Position] = {}
        # By position: the bytes freed after the op, the bytes of its results, and the
        # bytes that it adds while it runs (results and workspace).
        freed, made, running = ([0] * len(order) for _ in range(3))
        in_place = []
        loops_end = position = len(order)
        for index in reversed(order):
            position -= 1
            inputs, outputs, allocated, workspace, fusion = facts[index]
            if index in inlined and outputs[0] not in kept:
                end = last_use.get(outputs[0], position)
                if not (fusion.only_if_adjacent and end > loops_end):
                    for buffer in inputs:
                        if last_use.get(buffer, -1) < end:
                            last_use[buffer] = end
                    continue
            if not fusion.is_loop:
                loops_end = position
            if fusion.in_place:
                in_place.append(position)
            made[position], running[position] = allocated, allocated + workspace
            for buffer in outputs:
                if buffer in given:  # a second copy, which nothing reads
                    freed[position] += sizes[buffer]
                elif buffer not in kept:
                    freed[last_use.get(buffer, position)] += sizes[buffer]
            for buffer in inputs:
                if buffer not in last_use:
                    last_use[buffer] = position
        for buffer in given - kept:
            if buffer in last_use:
                freed[last_use[buffer]] += sizes[buffer]
        before = itertools.accumulate(map(operator.sub, made, freed), initial=start)
        for position in in_place if inlined else ():
            if freed[position] >= made[position]:
                running[position] -= made[position]
        return Schedule(order, list(map(operator.add, before, running)), last_use)

    def _forward_schedule(self, saved: Buffers, start: int) -> Schedule:
        graph, bare = self.graph, self._bare_forward
        if unusual := saved.difference(self._saved_from, graph.results):
            hoisted = self._ancestors(unusual, frozenset(), {INPUT, *self._forward})
            order, kept = sorted(self._forward + hoisted), saved | graph.results
            return self._schedule(
                order, start, frozenset(), kept, self._inlined_in_forward
            )
        added = [start] + [0] * len(bare.order)
        for buffer in saved - graph.results:
            added[self._saved_from[buffer]] += graph.sizes[buffer]
        memory = list(map(operator.add, bare.memory, itertools.accumulate(added)))
        return Schedule(bare.order, memory, bare.last_use)

    def __call__(self, plan: Buffers) -> Estimate:
        graph = self.graph
        ops, makers = graph.ops, graph.makers
        available = plan | graph.pinned
        order = self._backward_order(available)
        again = sorted(self._is_forward.intersection(order))
        read = graph.gradients.union(*map(self._inputs.__getitem__, order))
        saved = frozenset(b for b in available & read if makers[b] != INPUT)
        redone = dict.fromkeys(again)

        # Generator states and copies of inputs are charged from the forward's start.
        extra = sum(size for index, size in self._replays.items() if index in redone)
        extra += sum(size for b, size in graph.copied_if_read.items() if b in read)
        forward = self._forward_schedule(saved, extra)
        # The caller gets a copy of these results, so the backward can free them.
        copied = saved & graph.copied_if_saved
        held = extra + graph.bytes_of(saved)
        shared = (saved & self._kept_results) - copied
        start = held + graph.bytes_of((*(self._kept_results - shared), *graph.tangents))
        kept = graph.gradients | shared
        backward = self._schedule(order, start, saved, kept, self._inlined_in_backward)
        if self._replays:  # a generator state is freed once its op is replayed
            spent = itertools.accumulate([0, *(ops[i].replay_bytes for i in order)])
            backward.memory = list(map(operator.sub, backward.memory, spent))
        if order:
            backward.memory[-1] = max(backward.memory[-1], self._at_the_end)
        returned = held + graph.bytes_of((*(graph.results - saved), *copied))
        footprint = Footprint(
            max(returned, max(forward.memory, default=0)),
            held,
            max(start, self._at_the_end, *backward.memory),
        )
        cost = sum(map(self._costs.__getitem__, again))
        peak = footprint.peak(self.other_calls)
        return Estimate(saved, redone, forward, backward, footprint, peak, cost)
