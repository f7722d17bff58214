"""Among the knapsack's optima, prefer one with a low peak.

Matmuls that share an inner dimension have the same FLOPs per byte, so the knapsack of a
real graph has many optima. They save the same time, but their peaks can be a factor of
two apart. The backward starts at the forward's end, so it first recomputes every op
that reaches that end without passing a saved tensor, and then holds the results until
it is done with each. In a residual network, that can be every layer at once.

An item's *depth* is the fewest other items on a path from it to the forward's end.
Saving the shallow items spares the backward from recomputing the deep ones early.
"""

from collections.abc import Iterator
from fractions import Fraction

from torch.fx import Graph, Node
from torch.utils._ordered_set import OrderedSet

from .constraints.budget_accounting import plan_keeping
from .graphs.joint import trace_backward
from .graphs.nodes import base_of, is_tensor
from .graphs.partitioner import NodeInfo, size_of
from .knapsack_hirschberg import on_grid, sliding_hirschberg
from .knapsack_internals.arguments import as_solver_result, checked


def _shallow_first(node_info: NodeInfo, items: list[Node]) -> Iterator[list[int]]:
    """The indices by depth: with early layers first, and then with late ones first."""
    is_item = OrderedSet(items)
    depth: dict[Node, int] = {}
    for node in reversed(node_info.required_fw_nodes):
        users = (user for user in node.users if user in depth)
        depth[node] = min((depth[u] + (u in is_item) for u in users), default=0)
    early_first = sorted(range(len(items)), key=items.__getitem__)
    for order in (early_first, early_first[::-1]):
        yield sorted(order, key=lambda index: depth.get(items[index], 0))


def _backward_peak(graph: Graph, node_info: NodeInfo, kept: list[Node]) -> int:
    """Roughly the most bytes that the backward holds, if it redoes all but ``kept``."""
    runs = trace_backward(node_info, plan_keeping(node_info, kept)).runs
    nodes = [node for node in graph.nodes if node in runs or node.op == "output"]
    # A forward op is redone just before the first backward op that needs its result.
    due = {node: position for position, node in enumerate(nodes)}
    for node in reversed(nodes):
        if not node_info.is_required_bw(node):
            due[node] = min((due[u] for u in node.users if u in due), default=due[node])
    # Going through the ops in reverse, a tensor is live from its last use to its op.
    live: dict[Node, int] = {}
    held = peak = 0
    nodes.sort(key=due.__getitem__)
    for node in reversed(nodes):
        for base in map(base_of, node.all_input_nodes):
            if base not in live and base.op != "placeholder" and is_tensor(base):
                live[base] = size_of(base)
                held += live[base]
        peak = max(peak, held)
        held -= live.pop(node, 0)
    return peak


def break_ties(
    graph: Graph,
    node_info: NodeInfo,
    items: list[Node],
    knapsack: tuple[list[float], list[float], float],
    saved: list[int],
) -> tuple[float, list[int], list[int]]:
    """``saved``, an optimum of ``knapsack``, or an equal one with a lower peak."""
    memory, runtimes, budget = checked(("memory", "runtime", "max_memory"), *knapsack)

    def value(indices: list[int]) -> Fraction:
        return sum((Fraction(runtimes[index]) for index in indices), Fraction())

    optima = [saved]
    for order in _shallow_first(node_info, items):
        # Of tied items, ``sliding_hirschberg`` favours those that it is given first.
        weights = [on_grid(memory[index]) for index in order]
        ranks = sliding_hirschberg(
            weights, [runtimes[i] for i in order], on_grid(budget)
        )
        other = sorted(order[rank] for rank in ranks)
        # It sums floats in float64, which can lose a small runtime beside large ones.
        if other not in optima and value(other) >= value(saved):
            optima.append(other)
    if len(optima) > 1:
        peaks = [
            _backward_peak(graph, node_info, [items[i] for i in o]) for o in optima
        ]
        saved = optima[peaks.index(min(peaks))]
    return as_solver_result(runtimes, saved)
