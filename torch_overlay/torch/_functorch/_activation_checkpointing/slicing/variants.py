"""Copies of a joint graph with its spans in ever finer slices, for the planner."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
import math
from graphlib import TopologicalSorter
from typing import NamedTuple, TYPE_CHECKING

from ..graphs.names import module_name, op_name
from ..graphs.nodes import is_tensor
from .builder import Builder
from .normalize import normalize
from .rewrite import shortest_slice, slice_bounds, unroll
from .spans import keeps_its_place, MOST_SLICES, SpanFinder


if TYPE_CHECKING:
    from torch.fx import Graph, Node

    from ..graphs.joint import JointGraph
    from ..graphs.sizes import Sizes
    from .spans import Loop, Span


# Each variant's slices are this many times smaller than those of the one before.
_STEP, _CLOSE = 4, 1.5


class Variant(NamedTuple):
    counts: tuple[int, ...]  # the number of slices of each span
    # Whether the backward reads a tensor that the forward has to make whole anyway,
    # such as returned logits. Rebuilding its slices takes less memory and more time.
    reads_whole: bool = False


def _reading_whole(span: Span) -> list[Loop]:
    """The span's loops, less the ops that they would run though none replaces them."""
    replaced = {op for loop in span.loops for op in loop.replaced}
    return [
        dataclasses.replace(
            loop, rules={op: r for op, r in loop.rules.items() if op in replaced}
        )
        for loop in span.loops
    ]


def _sort(graph: Graph) -> None:
    """Move each node behind its inputs, and keep random draws and effects in order."""
    nodes = list(graph.nodes)
    place = {node: index for index, node in enumerate(nodes)}
    order = TopologicalSorter({node: node.all_input_nodes for node in nodes[:-1]})
    for before, after in itertools.pairwise(filter(keeps_its_place, nodes)):
        order.add(after, before)
    order.prepare()
    ready: list[int] = []
    while order.is_active():
        for node in order.get_ready():
            heapq.heappush(ready, place[node])
        node = nodes[heapq.heappop(ready)]
        nodes[-1].prepend(node)
        order.done(node)


class Variants:
    def __init__(self, joint: JointGraph, sizes: Sizes) -> None:
        self._sizes, self._joint = sizes, joint.copy()
        build = Builder(self._joint)
        normalize(build)
        self._joint.reclassify(build.forward)
        self._spans = SpanFinder(Builder(self._joint), sizes).spans()
        # The fastest first.
        self.all: list[Variant] = []
        size: float = max((span.largest for span in self._spans), default=0)
        # Slices below the size of the tensors around them would gain little.
        floor: float = max((span.boundary for span in self._spans), default=0)
        floor = max(floor, size / MOST_SLICES / _STEP)
        while size > floor:
            # A variant that is close to the finest would not repay its planning.
            size = size / _STEP if size / _STEP > _CLOSE * floor else floor
            counts = tuple(self._count(span, size) for span in self._spans)
            if max(counts) > 1 and Variant(counts) not in self.all:
                self.all.append(Variant(counts))
        if self.all and any(
            count > 1 and _reading_whole(span) != span.loops
            for span, count in zip(self._spans, self.all[0].counts)
        ):
            self.all.insert(0, self.all[0]._replace(reads_whole=True))

    def _count(self, span: Span, size: float) -> int:
        shortest = shortest_slice(span)
        if isinstance(span.length, int):
            most = span.length // shortest
        else:  # the remainder has to be shorter than a slice
            length = self._sizes.least(span.length)
            most = min(math.isqrt(length), length // shortest - 1)
        return max(min(math.ceil(span.largest / size), most, MOST_SLICES), 1)

    def _describe(self, span: Span, count: int) -> dict[str, object]:
        ops = [op for op in span.loops[0].rules if is_tensor(op)]
        largest = max(ops, key=self._sizes.bytes_of)
        return {
            "op": op_name(largest),
            "module": next(filter(None, map(module_name, ops)), ""),
            "bytes": span.largest,
            "length": self._sizes.of(span.length),
            "slices": count,
            "gradients_in_forward": span.loops[0].factor is not None,
        }

    def rebuilt(self, variant: Variant) -> list[Node]:
        """The ops that a variant runs a second time, whatever is saved."""
        spans = (span for span, count in zip(self._spans, variant.counts) if count > 1)
        loops = [] if variant.reads_whole else [loop for s in spans for loop in s.loops]
        return [op for loop in loops for op in loop.rules if op not in loop.replaced]

    def build(self, variant: Variant) -> JointGraph:
        joint = self._joint.copy()
        build, nodes = Builder(joint), {node.name: node for node in joint.graph.nodes}
        sliced = [
            (span, count)
            for span, count in zip(self._spans, variant.counts)
            if count > 1
        ]
        joint.sliced = [self._describe(span, count) for span, count in sliced]
        for span, count in sliced:
            bounds = slice_bounds(span, count)
            if not isinstance(span.length, int):
                self._sizes.require(span.length >= shortest_slice(span) * (count + 1))
            # The backward first, since it stops reading the forward's large tensors.
            loops = _reading_whole(span) if variant.reads_whole else span.loops
            for loop in reversed(loops):
                unroll(build, self._sizes, loop.renamed(nodes), bounds)
        _sort(joint.graph)
        build.refresh_views()
        joint.reclassify(build.forward)
        return joint
