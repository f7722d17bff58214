"""Find the spans: ops that create and consume large tensors, sliced on one axis."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch.fx import Node
from torch.utils._ordered_set import OrderedSet
from torch.utils.checkpoint import CheckpointPolicy

from ...graphs.nodes import base_of, is_collective, is_tensor, producer, view_source
from ...graphs.partitioner import is_tangent, must_be_in_backward, must_recompute
from ...graphs.sizes import Sizes
from .axes import (
    Axis,
    operands,
    packet_of,
    RESHAPES,
    Rule,
    rule_for,
    seeks_ties,
    shape_of,
    Size,
    SUM,
)
from .builder import Builder
from .linearity import scalar_factors


# A tensor counts as large if it has this fraction of the elements of the span's
# largest. Each is tried: 0.45 takes in the halves of a gated MLP's projection.
_LARGE_SHARES = (0.9, 0.45, 0.2)
# A span of more ops has spread along the residual stream, and is given up.
_MOST_OPS = 200
# Slices are unrolled, so compile time grows with their number.
MOST_SLICES = 32
# A span's tensors have to be this many times larger than those around it.
_LEAST_GAIN = 1.5
# No tensor under this share of the graph's largest is worth slicing.
_SMALLEST_SHARE = 1 / 256


def results(op: Node) -> dict[int, Node]:
    """The nodes that hold an op's tensors, by their place among its results."""
    if is_tensor(op):
        return {0: op}
    return {u.args[1]: u for u in op.users if u.target is operator.getitem}  # type: ignore[misc]


@dataclass
class Loop:
    """Ops that run together once for each slice, in the order of the graph."""

    rules: dict[Node, Rule]
    in_forward: bool
    # The ops that the loop replaces. Its others are recomputed, as in a checkpoint.
    replaced: OrderedSet[Node]
    # If a forward loop also computes the gradients: the scalar that they are linear in,
    # for which the loop uses 1, and the nodes that depend on that scalar.
    factor: Node | None = None
    scaled: OrderedSet[Node] = field(default_factory=OrderedSet)

    def renamed(self, nodes: dict[str, Node]) -> Loop:
        """The same loop in a copy of the graph, whose ``nodes`` are given by name."""
        return Loop(
            {nodes[op.name]: rule for op, rule in self.rules.items()},
            self.in_forward,
            OrderedSet(nodes[op.name] for op in self.replaced),
            self.factor and nodes[self.factor.name],
            OrderedSet(nodes[node.name] for node in self.scaled),
        )


@dataclass
class Span:
    length: Size
    loops: list[Loop]
    # The bytes of the largest tensor that slicing avoids.
    largest: int
    # The bytes of the largest of the small tensors that are cut up or joined.
    boundary: int
    # The bytes of the sums over its slices, and of large tensors that stay whole.
    whole: int


def keeps_its_place(node: Node) -> bool:
    """Whether ``node`` may have effects, so that such ops must stay in order."""
    target = node.target
    if not isinstance(target, torch._ops.OpOverload):
        return isinstance(target, torch._ops.HigherOrderOperator)
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    is_foreign = target.namespace not in ("aten", "prims")
    return is_random or is_foreign or target._schema.is_mutable or is_collective(target)


def _underflows(dtype: torch.dtype) -> bool:
    """Whether a gradient needs its loss scale to fit that dtype."""
    return dtype == torch.float16 or (dtype.is_floating_point and dtype.itemsize == 1)


def _depends_on_layout(node: Node) -> bool:
    """Whether a dense copy could not stand in for ``node``."""
    strides = zip(node.meta["val"].stride(), shape_of(node.meta["val"]))
    if any(type(step) is int and step == 0 and size != 1 for step, size in strides):
        return True
    views = [node]
    while views:
        for user in views.pop().users:
            if "as_strided" in str(user.target):
                return True
            views += [user] * (view_source(user) is not None)
    return False


def _compares_any(loop: dict[Node, Rule], sources: OrderedSet[Node]) -> bool:
    """Whether the loop looks for exact ties in what it computes from ``sources``.

    A matmul may round differently on a slice than on the whole, so a recomputed slice
    may have no element equal to the maximum that the forward found.
    """
    derived = OrderedSet(op for op in loop if op in sources)
    for op in loop:
        if reads := [x for x in operands(op) if producer(x) in derived]:
            if seeks_ties(op) and any(x.meta["val"].is_floating_point() for x in reads):
                return True
            derived.add(op)
    return False


class SpanFinder:
    def __init__(self, build: Builder, sizes: Sizes) -> None:
        self._build, self._sizes = build, sizes
        self._nodes = list(build.graph.nodes)
        self._order = {node: index for index, node in enumerate(self._nodes)}
        self._from_tangents: OrderedSet[Node] = OrderedSet()
        self._numel: dict[Node, int] = {}
        for node in self._nodes:
            if (
                is_tangent(node)
                or must_be_in_backward(node)
                or not self._from_tangents.isdisjoint(node.all_input_nodes)
            ):
                self._from_tangents.add(node)
            if is_tensor(node) and (base := base_of(node)).op == "call_function":
                own = sizes.of(node.meta["val"].numel())
                self._numel[node] = min(own, self._numel.get(base, own))
        self._taken: OrderedSet[Node] = OrderedSet()
        self._first_of_kind: dict[object, Node] = {}
        # The search visits each op from many seeds, along many axes.
        self._twin = functools.cache(self._twin_of)
        self._usable_rule = functools.cache(self._usable_rule_of)
        self._uses = functools.cache(self._uses_of)
        self._reach = functools.cache(self._reach_of)
        self._largest_result = functools.cache(self._largest_result_of)

    def _twin_of(self, op: Node) -> Node:
        """The first op with the same target and shapes, whose rules ``op`` reuses."""
        if not isinstance(op.target, torch._ops.OpOverload):
            return op
        call = self._build.describe((op, op.args, list(op.kwargs.items())))
        return self._first_of_kind.setdefault((op.target, call, *results(op)), op)

    def _usable_rule_of(self, op: Node, slot: int | None, axis: Axis) -> Rule | None:
        if (rule := rule_for(op, slot, axis)) is None:
            return None
        tensors = [*operands(op), *results(op).values()]
        sizes = {size for node in tensors for size in shape_of(node.meta["val"])}
        # Only an op's sole result can be added up.
        sums = [i for i in results(op) if i and rule.results[i].dim == SUM]
        return rule if all(map(self._build.can_express, sizes)) and not sums else None

    def _rule(self, op: Node, slot: int | None, axis: Axis) -> Rule | None:
        if op in self._taken or op.meta.get("recompute") == CheckpointPolicy.MUST_SAVE:
            return None
        return self._usable_rule(self._twin(op), slot, axis)

    def _uses_of(self, value: Node, axis: Axis) -> list[tuple[Node, Rule]]:
        """The ops that make and read ``value``, if they can slice it along ``axis``."""
        uses: list[tuple[Node, int | None]] = [(producer(value), None)]
        uses += [(u, operands(u).index(value)) for u in value.users if u.op != "output"]
        return [(op, rule) for op, slot in uses if (rule := self._rule(op, slot, axis))]

    def _reach_of(self, op: Node, rule: Rule) -> list[tuple[Node, Axis, int]]:
        """The tensors that ``rule`` slices, with their numbers of elements."""
        made = [(node, rule.results[i]) for i, node in results(op).items()]
        return [
            (node, axis, self._numel.get(node, 0))
            for node, axis in (*zip(operands(op), rule.operands), *made)
            if axis is not None and axis.dim != SUM
        ]

    def _flood(self, seed: Node, axis: Axis, least: float) -> dict[Node, Rule]:
        """The ops that make and read the large tensors connected to ``seed``."""
        rules: dict[Node, Rule] = {}
        stack, seen = [(seed, axis)], {seed}
        while stack and len(rules) <= _MOST_OPS:
            for op, rule in self._uses(*stack.pop()):
                if op not in rules and op not in self._taken:
                    rules[op] = rule
                    for node, its_axis, numel in self._reach(op, rule):
                        if numel >= least and node not in seen:
                            seen.add(node)
                            stack.append((node, its_axis))
        return rules

    def _closed(
        self, rules: dict[Node, Rule], stop: Node | None = None
    ) -> dict[Node, Rule] | None:
        """``rules`` with the ops on paths that leave them and return.

        None if one of those cannot be sliced. Paths through ``stop`` do not count.
        """
        places = list(map(self._order.__getitem__, rules))
        window = self._nodes[min(places) : max(places) + 1]
        later, earlier = OrderedSet(rules), OrderedSet(rules)
        for node in window:
            if not later.isdisjoint(node.all_input_nodes) and node is not stop:
                later.add(node)
        for node in reversed(window):
            if node in earlier and node is not stop:
                earlier.update(node.all_input_nodes)
        # The nodes that depend on the loop will move after the rest of the window.
        # That must not reorder ops with effects.
        fixed = [node in later for node in window if keeps_its_place(node)]
        if fixed != sorted(fixed):
            return None
        closed: dict[Node, Rule] = {}
        axes: dict[Node, Axis] = {}
        for op in window:
            if op not in later or op not in earlier or producer(op) is not op:
                continue
            known = [(i, axes[x]) for i, x in enumerate(operands(op)) if x in axes]
            rule = rules.get(op) or (self._rule(op, *known[0]) if known else None)
            if rule is None or any(
                a.dim == SUM or rule.operands[i] != a for i, a in known
            ):
                return None
            closed[op] = rule
            axes.update((node, rule.results[i]) for i, node in results(op).items())
        return closed

    def _escaping(self, rules: dict[Node, Rule], least: float) -> OrderedSet[Node]:
        """The forward's ops that must still run whole, since a large result leaves."""
        whole: OrderedSet[Node] = OrderedSet()
        for op in sorted(rules, key=self._order.__getitem__, reverse=True):
            for index, node in results(op).items():
                is_large = self._numel.get(node, 0) >= least
                leaves = any(user not in rules or user in whole for user in node.users)
                is_sliced = rules[op].results[index].dim != SUM
                if op in self._build.forward and is_large and is_sliced and leaves:
                    whole.add(op)
        return whole

    def _one_loop(self, rules: dict[Node, Rule]) -> Loop | None:
        """Both passes in the forward, if the backward's ops are linear in a scalar."""
        factors = list(scalar_factors(rules, self._from_tangents, self._order))
        # Prefer the scalar nearest to the tangent. The loop then includes scaling such
        # as a mean's division, and so rounds as the unsliced graph does.
        for factor, between in reversed(factors):
            if not (closed := self._closed(rules, stop=factor)):
                continue
            moved = OrderedSet([*closed, *between])
            stack = list(moved)
            while stack:
                for operand in stack.pop().all_input_nodes:
                    if operand is not factor and operand not in self._build.forward:
                        stack += [operand] * (operand not in moved)
                        moved.add(operand)
            values = [n.meta["val"] for n in (*moved, factor) if is_tensor(n)]
            dtypes = {value.dtype for value in values}
            if len({value.device for value in values}) > 1:
                continue
            if not any(map(_underflows, dtypes)) and not any(
                keeps_its_place(n) or must_recompute(n) or n in self._taken
                for n in (*moved, factor)
            ):
                return Loop(closed, True, OrderedSet(closed), factor, between)
        return None

    def _two_loops(
        self, rules: dict[Node, Rule], whole: OrderedSet[Node], least: float
    ) -> list[Loop] | None:
        loops = []
        for in_forward in (True, False):
            own = {
                op: rule
                for op, rule in rules.items()
                if (op in self._build.forward) == in_forward and op not in whole
            }
            if not own:
                continue
            if (closed := self._closed(own)) is None:
                return None
            loops.append(Loop(closed, in_forward, OrderedSet(closed)))
            if not in_forward:
                rebuilding = self._rebuilding(closed, rules, least)
                if rebuilding and _compares_any(rebuilding, whole):
                    sliced = {op: r for op, r in rules.items() if op not in whole}
                    rebuilding = self._rebuilding(closed, sliced, least)
                if rebuilding is None:
                    return None
                loops[-1].rules = rebuilding
        return loops

    def _rebuilding(
        self, backward: dict[Node, Rule], rules: dict[Node, Rule], least: float
    ) -> dict[Node, Rule] | None:
        """``backward``, and those of ``rules`` that rebuild its large operands."""
        loop, stack = dict(backward), list(backward)
        while stack:
            op = stack.pop()
            for node, axis in zip(operands(op), loop[op].operands):
                maker = producer(node)
                if self._numel.get(node, 0) < least or maker not in rules or not axis:
                    continue
                place = 0 if maker is node else node.args[1]
                if rules[maker].results[place] != axis:  # type: ignore[index]
                    return None
                if maker not in loop:
                    loop[maker] = rules[maker]
                    stack.append(maker)
        return {op: loop[op] for op in sorted(loop, key=self._order.__getitem__)}

    def _span(self, rules: dict[Node, Rule], length: Size, least: float) -> Span | None:
        whole = self._escaping(rules, least)
        sliced = {op: rule for op, rule in rules.items() if op not in whole}
        if not sliced:
            return None
        merged = self._one_loop(sliced)
        if not (loops := [merged] if merged else self._two_loops(rules, whole, least)):
            return None
        size_of = self._sizes.bytes_of
        inside = OrderedSet(op for loop in loops for op in loop.replaced)
        spared, edges, sums = [], {}, 0
        for loop in loops:
            for op, rule in loop.rules.items():
                for node, axis in zip(operands(op), rule.operands):
                    if axis is None and producer(node) in loop.rules:
                        return None
                    if axis is not None and producer(node) not in loop.rules:
                        edges[base_of(node)] = size_of(base_of(node))
                for index, node in results(op).items() if op in loop.replaced else ():
                    if rule.results[index].dim == SUM:
                        sums += size_of(node)
                    elif not inside.issuperset(node.users):
                        if _depends_on_layout(node):
                            return None
                        edges[node] = size_of(node)
                    elif view_source(node) is None:
                        spared.append(size_of(node))
        large = [s for n, s in edges.items() if self._numel.get(n, 0) >= least]
        small = [s for n, s in edges.items() if 0 < self._numel.get(n, 0) < least]
        largest = max(spared, default=0)
        # Up to two large tensors may stay whole, if slicing avoids still more bytes.
        if not largest or sum(large) > 2 * largest or sum(spared) <= sum(large):
            return None
        return Span(length, loops, largest, max(small, default=0), sums + sum(large))

    def _axes(self, seed: Node) -> Iterator[tuple[Node, Axis, Size]]:
        """The seed's dimensions, and those of its reshapes, which may split one."""
        # A padded matmul's result is trimmed before it is reshaped.
        views = [seed, *(u for u in seed.users if packet_of(u) is torch.ops.aten.slice)]
        reshapes = (u for view in views for u in view.users if packet_of(u) in RESHAPES)
        lengths = set()
        for node in (*reshapes, seed):
            for dim, length in enumerate(shape_of(node.meta["val"])):
                before = math.prod(shape_of(node.meta["val"])[:dim])
                if self._sizes.of(length) > 1 and (before, length) not in lengths:
                    lengths.add((before, length))
                    yield node, Axis(dim), length

    def _seeds(self) -> list[Node]:
        """The tensors to start spans from, the largest first, and else in order."""
        forward, size, rank = self._build.forward, math.inf, {}
        seeds = [n for n in self._numel if n in forward and not view_source(n)]
        for node in sorted(seeds, key=self._numel.__getitem__, reverse=True):
            if self._numel[node] < _LARGE_SHARES[0] * size:
                size = self._numel[node]
            rank[node] = -size
        return sorted(seeds, key=rank.__getitem__)

    def spans(self) -> list[Span]:
        """The graph's spans, those around larger tensors first. No two share an op."""
        seeds = self._seeds()
        found: list[Span] = []
        tried: set[Node] = set()
        for seed in seeds:
            if self._numel[seed] <= _SMALLEST_SHARE * self._numel[seeds[0]]:
                break
            if producer(seed) in tried:
                continue
            candidates = []
            for node, axis, length in self._axes(seed):
                previous = None
                for share in _LARGE_SHARES:
                    least = share * self._numel[seed]
                    rules = self._flood(node, axis, least)
                    if previous is None:
                        large = (o for o in rules if self._largest_result(o) >= least)
                        tried.update(large)
                    if len(rules) > _MOST_OPS:
                        break
                    if rules != previous and (span := self._span(rules, length, least)):
                        candidates.append((self._rank(span), span))
                    previous = rules
            best = min(candidates, key=lambda c: c[0], default=(0, None))[1]
            if best is not None and best.largest >= _LEAST_GAIN * best.boundary:
                found.append(best)
                self._taken.update(op for loop in best.loops for op in loop.rules)
                self._taken.update(n for loop in best.loops for n in loop.scaled)
                self._taken.update(loop.factor for loop in best.loops if loop.factor)
                tried.update(self._taken)
        return found

    def _largest_result_of(self, op: Node) -> int:
        return max((self._numel.get(n, 0) for n in results(op).values()), default=0)

    def _rank(self, span: Span) -> tuple[float, int]:
        """Lower is better: the bytes left at the finest slicing, and then the ops."""
        finest = span.largest / min(self._sizes.of(span.length), MOST_SLICES)
        ops = sum(len(loop.rules) for loop in span.loops)
        return span.boundary + finest + span.whole, ops
