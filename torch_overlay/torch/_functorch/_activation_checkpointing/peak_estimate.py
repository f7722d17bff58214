"""The memory that a plan holds at each op of the forward and the backward.

The order is the one that will run. The backward's own ops keep their places, and a
forward op is redone just before the first op that needs it, as
``reordering_to_mimic_autograd_engine`` arranges. A buffer lives until its last use.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from .peak_graph import INPUT


if TYPE_CHECKING:
    from collections.abc import Iterable

    from .peak_graph import PeakGraph


@dataclass
class Pass:
    order: list[int]  # ops
    memory: list[int]  # bytes held while each of them runs
    last_use: dict[int, int]  # by buffer, a place in ``order``


@dataclass
class Estimate:
    saved: frozenset[int]  # only the buffers that the backward reads
    redone: dict[int, None]  # ops, ascending
    forward: Pass
    backward: Pass
    peak: int
    cost: float


class PeakEstimator:
    """Estimates a plan, given as the buffers to save, in time linear in the graph."""

    def __init__(self, graph: PeakGraph) -> None:
        self.graph = graph
        ops = graph.ops
        self._forward = [i for i, op in enumerate(ops) if op.in_forward]
        self._steps = [i for i, op in enumerate(ops) if op.is_step]
        self._made = [sum(graph.sizes[b] for b in op.outputs) for op in ops]
        # What a step needs that is not made by an earlier step.
        self._borrowed = {
            i: [
                b
                for b in ops[i].inputs
                if graph.makers[b] != INPUT and not self._is_from_step(b)
            ]
            for i in self._steps
        }
        self._fused = (
            {i: op.outputs[0] for i, op in enumerate(ops) if op.fused_in_forward},
            {i: op.outputs[0] for i, op in enumerate(ops) if op.fused_in_backward},
        )
        outliving = graph.results | graph.tangents | graph.gradients
        self._at_the_end = graph.gradient_copies + sum(
            graph.sizes[b] for b in outliving
        )

    def _is_from_step(self, buffer: int) -> bool:
        maker = self.graph.makers[buffer]
        return maker != INPUT and self.graph.ops[maker].is_step

    def _ancestors(
        self, buffers: Iterable[int], stop: frozenset[int], seen: set[int]
    ) -> list[int]:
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

    def rebuild_cost(self, estimate: Estimate, buffer: int) -> float:
        """The cost of not saving ``buffer``, if all else that is saved stays."""
        ops, maker = self.graph.ops, self.graph.makers[buffer]
        needed = self._ancestors(ops[maker].inputs, estimate.saved, {INPUT})
        redone = estimate.redone
        return sum(ops[i].cost for i in (*needed, maker) if i not in redone)

    def _backward_order(self, saved: frozenset[int]) -> list[int]:
        graph, steps = self.graph, self._steps
        if any(map(self._is_from_step, saved)):
            # The min-cut has moved some steps into the forward.
            roots = [
                b
                for i in steps
                if graph.ops[i].needs_tangents
                for b in graph.ops[i].outputs
            ]
            needed = set(self._ancestors([*roots, *graph.gradients], saved, {INPUT}))
            steps = [i for i in steps if i in needed]
        order: list[int] = []
        seen = {INPUT, *steps}
        for step in steps:
            if borrowed := self._borrowed[step]:
                order += self._ancestors(borrowed, saved, seen)
            order.append(step)
        return order + self._ancestors(graph.gradients, saved, seen)

    def _run(
        self,
        order: list[int],
        start: int,
        given: frozenset[int],
        kept: frozenset[int],
        fused: dict[int, int],
    ) -> Pass:
        """``start`` bytes are held at first, ``given`` among them. ``kept`` stay."""
        ops, sizes = self.graph.ops, self.graph.sizes
        last_use: dict[int, int] = {}
        # Bytes allocated at each place, freed after it, and held only during it.
        made, freed, extra = ([0] * len(order) for _ in range(3))
        loops_end = len(order)
        for place in range(len(order) - 1, -1, -1):
            index = order[place]
            op, end = ops[index], place
            if index in fused and fused[index] not in kept:
                end = last_use.get(fused[index], place)
                stored = op.fused_if_adjacent and end > loops_end
            else:
                stored = True
            if not op.is_loop:
                loops_end = place
            if stored:
                end = place
                made[place], extra[place] = self._made[index], op.scratch
                for buffer in op.outputs:
                    if buffer in given:  # a second copy, which nothing reads
                        freed[place] += sizes[buffer]
                    elif buffer not in kept:
                        freed[last_use.get(buffer, place)] += sizes[buffer]
            for buffer in op.inputs:
                if last_use.get(buffer, -1) < end:
                    last_use[buffer] = end
        for buffer in given - kept:
            if buffer in last_use:
                freed[last_use[buffer]] += sizes[buffer]
        memory, held = [], start
        for index, new, dead, scratch in zip(order, made, freed, extra):
            in_place = dead >= new and ops[index].in_place
            memory.append(held + scratch + (0 if in_place else new))
            held += new - dead
        return Pass(order, memory, last_use)

    def __call__(self, plan: frozenset[int]) -> Estimate:
        graph = self.graph
        ops, sizes, makers = graph.ops, graph.sizes, graph.makers
        offered = plan | graph.pinned
        order = self._backward_order(offered)
        read = graph.gradients.union(*(ops[index].inputs for index in order))
        saved = frozenset(b for b in offered & read if makers[b] != INPUT)
        redone = dict.fromkeys(sorted(i for i in order if ops[i].in_forward))

        # Generator states and copies of inputs are charged from the start of the step.
        extra = graph.headroom + sum(ops[index].replay_bytes for index in redone)
        extra += sum(size for buffer, size in graph.updated.items() if buffer in read)
        hoisted = self._ancestors(saved, frozenset(), {INPUT, *self._forward})
        outliving = saved | graph.results
        forward = self._run(
            sorted(self._forward + hoisted),
            extra,
            frozenset(),
            outliving,
            self._fused[0],
        )
        # A result that is saved is returned as a copy, and so may die in the backward.
        copied = saved & graph.copied_if_saved
        held = extra + sum(sizes[b] for b in (*outliving, *copied, *graph.tangents))
        kept = graph.gradients | ((saved & graph.results) - copied)
        backward = self._run(order, held, saved, kept, self._fused[1])
        spent = 0
        for place, index in enumerate(order):  # a state dies with its replay
            backward.memory[place] -= spent
            spent += ops[index].replay_bytes
        if order:
            backward.memory[-1] = max(backward.memory[-1], self._at_the_end)
        peak = max(held, self._at_the_end, *forward.memory, *backward.memory)
        cost = sum(ops[index].cost for index in redone)
        return Estimate(saved, redone, forward, backward, peak, cost)
