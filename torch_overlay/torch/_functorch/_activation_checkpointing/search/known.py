"""The frontiers found so far, so that no graph of the same build is searched again.

A step compiles one graph several times, lean and for its share, and with fixed sizes
and then dynamic ones. Between graph breaks, identical blocks are separate graphs.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from ..memory_model.graph import BufferId, Buffers, INPUT, MemoryGraph


# A frontier serves graphs whose buffers are within this factor of its own.
_SIMILAR = 2


class _Known(NamedTuple):
    sizes: list[int]
    has_other_calls: bool
    plans: list[Buffers]


def _shifted(buffers: Iterable[BufferId], by: int) -> Buffers:
    return frozenset(BufferId(b + by) for b in buffers if b + by >= 0)


def _build_of(graph: MemoryGraph) -> tuple[Hashable, int]:
    """A key for the graph's structure, and its number of inputs.

    The key leaves the inputs out, since dynamic sizes add some.
    """
    inputs = graph.makers.count(INPUT)
    ops = tuple(
        (op.phase, op.fusion, _shifted(op.inputs, -inputs), len(op.outputs))
        for op in graph.ops
    )
    kinds = graph.savable, graph.pinned, graph.results, graph.gradients
    return (ops, tuple(_shifted(kind, -inputs) for kind in kinds)), inputs


def _are_similar(sizes: list[int], others: list[int]) -> bool:
    pairs = zip(sizes, others)
    return all(a <= _SIMILAR * b and b <= _SIMILAR * a for a, b in pairs)


class KnownPlans:
    def __init__(self) -> None:
        self._known: dict[Hashable, list[_Known]] = defaultdict(list)

    def add(
        self, graph: MemoryGraph, other_calls: float, plans: Iterable[Buffers]
    ) -> None:
        build, inputs = _build_of(graph)
        plans = [_shifted(plan, -inputs) for plan in plans]
        self._known[build].append(_Known(graph.sizes[inputs:], other_calls > 0, plans))

    def for_graph(self, graph: MemoryGraph, other_calls: float) -> list[Buffers]:
        """The known plans of like graphs, if any were for this kind of call."""
        build, inputs = _build_of(graph)
        sizes = graph.sizes[inputs:]
        found = [k for k in self._known[build] if _are_similar(k.sizes, sizes)]
        if not any(known.has_other_calls == (other_calls > 0) for known in found):
            return []
        plans = dict.fromkeys(plan for known in found for plan in known.plans)
        return [_shifted(plan, inputs) for plan in plans]
