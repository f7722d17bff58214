"""The memory that a plan holds at each op of the forward and the backward.

The order is the one that will run. The backward's own ops keep their places, and a
forward op is redone just before the first op that needs it, as
``reordering_to_mimic_autograd_engine`` arranges. A buffer lives until its last use.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TYPE_CHECKING

from .graph import INPUT, OpId, Phase


if TYPE_CHECKING:
    from collections.abc import Iterable

    from .graph import BufferId, Buffers, MemoryGraph


# An index into ``Schedule.order``.
Position = int


@dataclass
class Schedule:
    """One pass."""

    order: list[OpId]
    memory: list[int]  # the bytes held while each of those ops runs
    last_use: dict[BufferId, Position]


class Footprint(NamedTuple):
    """The bytes that one call of a graph takes."""

    forward: int  # at the forward's peak
    held: int  # between the passes, for the backward's sake
    backward: int  # at the backward's peak

    def peak(self, other_calls: float = 0) -> int:
        """The peak, while this many other calls of the graph await their backward."""
        return max(self.forward, self.backward) + int(other_calls * self.held)


@dataclass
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
        self._allocated = [graph.bytes_of(op.outputs) for op in ops]
        self._made_in_backward = {b for i in self._backward for b in ops[i].outputs}
        # What a backward op needs that has to be saved or rebuilt for it.
        self._activations = {
            i: [
                b
                for b in ops[i].inputs
                if graph.makers[b] != INPUT and b not in self._made_in_backward
            ]
            for i in self._backward
        }
        self._inlined_in_forward = {
            OpId(i): op.outputs[0]
            for i, op in enumerate(ops)
            if op.fusion.inlined_in_forward
        }
        self._inlined_in_backward = {
            OpId(i): op.outputs[0]
            for i, op in enumerate(ops)
            if op.fusion.inlined_in_backward
        }
        self._kept_results = (
            graph.results if graph.caller_keeps_results else frozenset()
        )
        outliving = self._kept_results | graph.tangents | graph.gradients
        self._at_the_end = graph.gradient_copies + graph.bytes_of(outliving)

    def _ancestors(
        self, buffers: Iterable[BufferId], stop: Buffers, seen: set[OpId]
    ) -> list[OpId]:
        """The ops not yet ``seen`` that make ``buffers`` from ``stop``, ascending."""
        ops, makers = self.graph.ops, self.graph.makers
        found, stack = [], list(buffers)
        while stack:
            buffer = stack.pop()
            if (maker := makers[buffer]) not in seen and buffer not in stop:
                seen.add(maker)
                found.append(maker)
                stack += ops[maker].inputs
        found.sort()
        return found

    def rebuild_cost(self, estimate: Estimate, buffer: BufferId) -> float:
        """The cost of not saving ``buffer``, if all else that is saved stays."""
        ops, maker = self.graph.ops, self.graph.makers[buffer]
        needed = self._ancestors(ops[maker].inputs, estimate.saved, {INPUT})
        redone = estimate.redone
        return sum(ops[i].cost for i in (*needed, maker) if i not in redone)

    def _backward_order(self, saved: Buffers) -> list[OpId]:
        graph, own = self.graph, self._backward
        if not saved.isdisjoint(self._made_in_backward):
            # The min-cut has hoisted some of the backward's ops into the forward.
            roots = [
                b for i in graph.ops_in(Phase.BACKWARD) for b in graph.ops[i].outputs
            ]
            needed = set(self._ancestors([*roots, *graph.gradients], saved, {INPUT}))
            own = [i for i in own if i in needed]
        order: list[OpId] = []
        seen = {INPUT, *own}
        for index in own:
            if activations := self._activations[index]:
                order += self._ancestors(activations, saved, seen)
            order.append(index)
        return order + self._ancestors(graph.gradients, saved, seen)

    def _schedule(
        self,
        order: list[OpId],
        start: int,
        given: Buffers,
        kept: Buffers,
        inlined: dict[OpId, BufferId],
    ) -> Schedule:
        """``start`` bytes are held at first, ``given`` among them. ``kept`` stay."""
        ops, sizes = self.graph.ops, self.graph.sizes
        last_use: dict[BufferId, Position] = {}
        # Bytes allocated at each position, freed after it, and held only during it.
        made, freed, extra = ([0] * len(order) for _ in range(3))
        loops_end = len(order)
        for position in range(len(order) - 1, -1, -1):
            index = order[position]
            op, end = ops[index], position
            if index in inlined and inlined[index] not in kept:
                end = last_use.get(inlined[index], position)
                stored = op.fusion.only_if_adjacent and end > loops_end
            else:
                stored = True
            if not op.fusion.is_loop:
                loops_end = position
            if stored:
                end = position
                made[position], extra[position] = self._allocated[index], op.workspace
                for buffer in op.outputs:
                    if buffer in given:  # a second copy, which nothing reads
                        freed[position] += sizes[buffer]
                    elif buffer not in kept:
                        freed[last_use.get(buffer, position)] += sizes[buffer]
            for buffer in op.inputs:
                if last_use.get(buffer, -1) < end:
                    last_use[buffer] = end
        for buffer in given - kept:
            if buffer in last_use:
                freed[last_use[buffer]] += sizes[buffer]
        memory, held = [], start
        for index, new, dead, workspace in zip(order, made, freed, extra):
            in_place = dead >= new and ops[index].fusion.in_place
            memory.append(held + workspace + (0 if in_place else new))
            held += new - dead
        return Schedule(order, memory, last_use)

    def __call__(self, plan: Buffers) -> Estimate:
        graph = self.graph
        ops, makers = graph.ops, graph.makers
        available = plan | graph.pinned
        order = self._backward_order(available)
        read = graph.gradients.union(*(ops[index].inputs for index in order))
        saved = frozenset(b for b in available & read if makers[b] != INPUT)
        redone = dict.fromkeys(
            sorted(i for i in order if ops[i].phase is Phase.FORWARD)
        )

        # Generator states and copies of inputs are charged from the forward's start.
        extra = sum(ops[index].replay_bytes for index in redone)
        extra += sum(size for b, size in graph.copied_if_read.items() if b in read)
        hoisted = self._ancestors(saved, frozenset(), {INPUT, *self._forward})
        forward = self._schedule(
            sorted(self._forward + hoisted),
            extra,
            frozenset(),
            saved | graph.results,
            self._inlined_in_forward,
        )
        # A result that is saved is returned as a copy, and so may die in the backward.
        copied = saved & graph.copied_if_saved
        held = extra + graph.bytes_of(saved)
        shared = (saved & self._kept_results) - copied
        start = held + graph.bytes_of((*(self._kept_results - shared), *graph.tangents))
        kept = graph.gradients | shared
        backward = self._schedule(order, start, saved, kept, self._inlined_in_backward)
        spent = 0
        for position, index in enumerate(order):  # a state dies with its replay
            backward.memory[position] -= spent
            spent += ops[index].replay_bytes
        if order:
            backward.memory[-1] = max(backward.memory[-1], self._at_the_end)
        returned = held + graph.bytes_of((*(graph.results - saved), *copied))
        footprint = Footprint(
            max(returned, max(forward.memory, default=0)),
            held,
            max(start, self._at_the_end, *backward.memory),
        )
        cost = sum(ops[index].cost for index in redone)
        peak = footprint.peak(self.other_calls)
        return Estimate(saved, redone, forward, backward, footprint, peak, cost)
