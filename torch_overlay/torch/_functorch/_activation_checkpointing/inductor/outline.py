"""Have Inductor compile the body of a sliced loop once, and not once for each slice.

The planner unrolls its loops, and the partitioner cuts them like any other ops. In the
two passes, each unbroken *run* of one slice's ops then becomes a call of a subgraph.
Runs that compute the same share a subgraph, whichever slice or layer they belong to.
"""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch._guards import detect_fake_mode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.node import map_arg
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._ordered_set import OrderedSet

from ..graphs.nodes import base_of, is_tensor, view_source
from ..graphs.planning_graph import SLICE
from ..graphs.sizes import Sizes


# Subgraphs pay once one of them has this many calls.
_LEAST_CALLS = 3
# An input is large if it has this many times the bytes of a slice's largest tensor.
_LARGE = 4


class _Run(NamedTuple):
    nodes: OrderedSet[Node]
    inputs: list[Node]
    outputs: list[Node]


def _slice_of(node: Node) -> object:
    """The node's slice. An input has none, though it has the saved op's ``meta``."""
    return node.meta.get(SLICE) if node.op == "call_function" else None


def _hoist_sizes(graph: Graph) -> dict[sympy.Expr, Node]:
    """Compute sizes first, where they break no run. Returns each symbol's node."""
    early = OrderedSet(graph.find_nodes(op="placeholder"))
    last = max(early)
    for node in list(graph.nodes):
        is_size = is_sym_node(node) and node not in early
        if is_size and early.issuperset(node.all_input_nodes):
            if last.next is not node:
                last.append(node)
            early.add(last := node)
    symbols = {}
    for node in filter(is_sym_node, graph.find_nodes(op="placeholder")):
        # If two symbols were merged, an input still has its old name, and a subgraph
        # would know it by that. The result of an op has the name that sizes use.
        if (size := node.meta["val"]).node.expr != size.node._expr:
            with graph.inserting_after(last):
                node = graph.call_function(operator.add, (node, 0))
            node.meta["val"] = size + 0
        symbols[size.node.expr] = node
    return symbols


def _without_outer_views(group: Iterable[Node]) -> OrderedSet[Node]:
    """Views of a run's inputs move before it, and those of its outputs after it."""
    run: OrderedSet[Node] = OrderedSet()
    for node in group:
        if view_source(node) is None or not run.isdisjoint(node.all_input_nodes):
            run.add(node)
        elif run:
            next(iter(run)).prepend(node)
    last = max(run, default=None)
    for node in reversed(list(run)):
        if last and view_source(node) is not None and not run.issuperset(node.users):
            with node.graph.inserting_after(last):
                outer = node.graph.node_copy(node)
            node.replace_all_uses_with(outer, lambda user: user not in run)
    for node in reversed(list(run)):
        if view_source(node) is not None and not node.users:
            run.remove(node)
            node.graph.erase_node(node)
    return run


def _owner(node: Node) -> Node:
    """The node whose buffer Inductor gives to ``node``."""
    while (node := base_of(node)).target is _force():
        node = node.all_input_nodes[0]
    return node


def _force() -> object:
    return torch.ops.prims.inductor_force_stride_order.default


def _can_be_called(run: _Run) -> bool:
    """Whether a run is safe as a subgraph.

    Inductor takes a subgraph's outputs for new buffers, and its inputs for whole ones.
    But it may lay a tensor that is concatenated inside the result.
    """
    owners = OrderedSet(map(_owner, run.outputs))
    users = (user for node in run.inputs for user in _owner(node).users)
    return (
        0 < len(owners) == len(run.outputs)
        and run.nodes.issuperset(owners)
        and all(is_tensor(node) and view_source(node) is None for node in run.outputs)
        and all(is_tensor(node) or is_sym_node(node) for node in run.inputs)
        and not any(user.target is torch.ops.aten.cat.default for user in users)
    )


def _stores_more(run: _Run, sizes: Sizes) -> bool:
    """Whether a large input would have to be stored, which its users could inline."""
    largest = max(map(sizes.bytes_of, run.nodes))
    return any(
        base.op == "call_function"
        and sizes.bytes_of(base) > _LARGE * largest
        and (
            torch.Tag.pointwise in getattr(base.target, "tags", ())
            or not any(map(is_tensor, base.all_input_nodes))
        )
        and all(user.op != "output" for user in base.users)
        for base in map(base_of, run.inputs)
    )


def _runs(graph: Graph) -> Iterator[_Run]:
    symbol_nodes, sizes = _hoist_sizes(graph), Sizes(graph)
    groups = itertools.groupby(list(graph.nodes), _slice_of)
    for nodes in (_without_outer_views(group) for tag, group in groups if tag):
        inputs = OrderedSet(a for node in nodes for a in node.all_input_nodes) - nodes
        outputs = [node for node in nodes if not nodes.issuperset(node.users)]
        run = _Run(nodes, list(inputs), outputs)
        if _can_be_called(run) and not _stores_more(run, sizes):
            # The subgraph's code has to be given each symbol that its sizes are in.
            symbols = sorted(free_symbols([n.meta["val"] for n in inputs]), key=str)
            if symbol_nodes.keys() >= set(symbols):
                inputs.update(map(symbol_nodes.__getitem__, symbols))
                yield run._replace(inputs=list(inputs))


class _Signatures:
    """Equal for two runs if one's code serves the other."""

    def __init__(self, mode: Any) -> None:
        self._mode, self._exact = mode, functools.cache(self._exact_value)

    def _exact_value(self, node: Node) -> Any:
        """The node's fake value, with the true offset that the planner's views lack."""
        if view_source(node) is None:
            return node.meta["val"]
        args, kwargs = map_arg((node.args, node.kwargs), self._exact)
        with self._mode:
            return node.target(*args, **kwargs)  # type: ignore[operator]

    def _describe(self, node: Node) -> object:
        from torch._inductor.utils import tensor_is_aligned

        if not isinstance(value := self._exact(node), torch.Tensor):
            return value
        # A GPU's kernels rely on the alignment that their first call's inputs have.
        aligned = value.device.type == "cpu" or tensor_is_aligned(value)
        return value.shape, value.stride(), value.dtype, value.device, aligned

    def __call__(self, run: _Run) -> str:
        name = {node: f"%{i}" for i, node in enumerate((*run.inputs, *run.nodes))}
        ops = [(n.target, map_arg((n.args, n.kwargs), name.get)) for n in run.nodes]
        inputs = list(map(self._describe, run.inputs))
        return str((inputs, ops, [name[node] for node in run.outputs]))


def _body(run: _Run, mode: Any) -> GraphModule:
    graph = Graph()
    copies = {n: graph.placeholder(f"input_{i}") for i, n in enumerate(run.inputs)}
    for node in run.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in run.outputs))
    # Inductor's passes go by the fake storages to tell what they may do in place.
    body, values = GraphModule({}, graph), [node.meta["val"] for node in run.inputs]
    with torch.no_grad():
        FakeTensorProp(body, mode).propagate_dont_convert_inputs(*values)
    return body


def _call(graph: Graph, name: str, run: _Run, replaced: dict[Node, Node]) -> None:
    """Replace a run by a call. ``replaced`` has the new nodes of earlier runs."""
    with graph.inserting_before(next(iter(run.nodes))):
        inputs = [replaced.get(node, node) for node in run.inputs]
        invoke = torch.ops.higher_order.invoke_subgraph
        call = graph.call_function(invoke, (graph.get_attr(name), name, *inputs))
        call.meta["val"] = tuple(node.meta["val"] for node in run.outputs)
        for index, node in enumerate(run.outputs):
            new = replaced[node] = graph.call_function(operator.getitem, (call, index))
            new.meta, new.name = dict(node.meta), node.name
            node.replace_all_uses_with(new)
    for node in reversed(run.nodes):
        graph.erase_node(node)


def outline_slices(module: GraphModule) -> list[GraphModule]:
    """Outline the runs, and return the subgraphs. The caller recompiles ``module``."""
    graph = module.graph
    is_sliced = any(map(_slice_of, graph.nodes))
    if not is_sliced or torch._inductor.config.cpp_wrapper:
        return []
    inputs = graph.find_nodes(op="placeholder")
    mode = detect_fake_mode([node.meta.get("val") for node in inputs])
    signature_of = _Signatures(mode)
    runs = [(signature_of(run), run) for run in _runs(graph)]
    counts = Counter(signature for signature, _ in runs)
    # All or none: Inductor would keep one slice's buffers for a later slice to reuse,
    # since it does not know what the calls in between take.
    if max(counts.values(), default=0) < _LEAST_CALLS:
        return []
    names: dict[str, str] = {}
    for signature, run in runs:
        if signature not in names:
            names[signature] = f"slice_body_{len(names)}"
            module.add_module(names[signature], _body(run, mode))
    replaced: dict[Node, Node] = {}
    for signature, run in runs:
        _call(graph, names[signature], run, replaced)
    return [getattr(module, name) for name in names.values()]
