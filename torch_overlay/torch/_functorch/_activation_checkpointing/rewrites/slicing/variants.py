"""Copies of a joint graph with its spans in ever finer slices, for the planner."""

import dataclasses
import heapq
import itertools
import math
from graphlib import TopologicalSorter

from torch.fx import Graph, Node

from ...graphs.names import module_name, op_name
from ...graphs.planning_graph import PlanningGraph
from ...graphs.sizes import Sizes
from .builder import Builder
from .normalize import normalize
from .rewrite import shortest_slice, slice_bounds, unroll
from .spans import keeps_its_place, Loop, MOST_SLICES, results, Span, SpanFinder


# Each variant's slices are _STEP times smaller than those of the one before. A variant
# within a factor of _CLOSE of the finest is skipped, to save planning time.
_STEP, _CLOSE = 4, 1.5


def _reading_whole(span: Span) -> list[Loop]:
    """The span's loops without the ops that recompute a tensor which exists whole."""
    replaced = {op for loop in span.loops for op in loop.replaced}
    return [
        dataclasses.replace(
            loop, rules={op: r for op, r in loop.rules.items() if op in replaced}
        )
        for loop in span.loops
    ]


def _sort(graph: Graph) -> None:
    """Move each node after its inputs, and keep random draws and effects in order."""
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


@dataclasses.dataclass(frozen=True)
class SlicedVariant:
    # The normalized copy of the graph in which the spans were found.
    source: PlanningGraph
    sizes: Sizes
    # Each span that is sliced, with its number of slices.
    spans: list[tuple[Span, int]]
    # Whether the backward reads a tensor that the forward has to make whole anyway,
    # such as returned logits. Rebuilding its slices takes less memory and more time.
    reads_whole: bool = False

    def _describe(self, span: Span, count: int) -> dict[str, object]:
        made = [node for op in span.loops[0].rules for node in results(op).values()]
        return {
            "op": op_name(max(made, key=self.sizes.bytes_of)),
            "module": next(filter(None, map(module_name, made)), ""),
            "bytes": span.largest,
            "length": self.sizes.of(span.length),
            "slices": count,
            "gradients_in_forward": span.loops[0].factor is not None,
        }

    def repeated_ops(self) -> list[Node]:
        spans = [] if self.reads_whole else self.spans
        loops = (loop for span, _ in spans for loop in span.loops)
        return [op for loop in loops for op in loop.rules if op not in loop.replaced]

    def build(self) -> PlanningGraph:
        joint = self.source.copy()
        build, nodes = Builder(joint), {node.name: node for node in joint.graph.nodes}
        joint.sliced = [self._describe(span, count) for span, count in self.spans]
        for span, count in self.spans:
            bounds = slice_bounds(span, count)
            if not isinstance(span.length, int):
                self.sizes.require(span.length >= shortest_slice(span) * (count + 1))
            # Unroll the backward first, so that it no longer reads the forward's large
            # tensors. Unrolling the forward would otherwise join those for it.
            loops = _reading_whole(span) if self.reads_whole else span.loops
            for loop in reversed(loops):
                unroll(build, self.sizes, loop.renamed(nodes), bounds)
        _sort(joint.graph)
        build.refresh_views()
        joint.reclassify(build.forward)
        return joint


def _slice_count(span: Span, sizes: Sizes, slice_bytes: float) -> int:
    shortest = shortest_slice(span)
    if isinstance(span.length, int):
        most = span.length // shortest
    else:  # the remainder has to be shorter than a slice
        length = sizes.least(span.length)
        most = min(math.isqrt(length), length // shortest - 1)
    return max(min(math.ceil(span.largest / slice_bytes), most, MOST_SLICES), 1)


def sliced_variants(joint: PlanningGraph, sizes: Sizes) -> list[SlicedVariant]:
    source = joint.copy()
    build = Builder(source)
    normalize(build)
    source.reclassify(build.forward)
    spans = SpanFinder(Builder(source), sizes).spans()
    size: float = max((span.largest for span in spans), default=0)
    # Slices below the size of the tensors around them would gain little.
    floor: float = max((span.boundary for span in spans), default=0)
    floor = max(floor, size / MOST_SLICES / _STEP)
    variants: dict[tuple[int, ...], SlicedVariant] = {}
    while size > floor:
        size = size / _STEP if size / _STEP > _CLOSE * floor else floor
        counts = tuple(_slice_count(span, sizes, size) for span in spans)
        if sliced := [(span, n) for span, n in zip(spans, counts) if n > 1]:
            variants[counts] = SlicedVariant(source, sizes, sliced)
    found = list(variants.values())
    if found and any(_reading_whole(span) != span.loops for span, _ in found[0].spans):
        found.insert(0, dataclasses.replace(found[0], reads_whole=True))
    return found
