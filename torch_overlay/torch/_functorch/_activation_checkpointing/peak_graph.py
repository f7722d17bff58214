"""The joint graph reduced to what decides its memory: buffers, and ops between them.

Views and ``getitem`` disappear, since they allocate nothing: a use of a view is a use
of its base's buffer. Buffers and ops are numbered in graph order.
"""

from __future__ import annotations

import operator
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import partitioners
from torch.utils._ordered_set import OrderedSet

from .must_save import must_save_reason
from .op_workspace import concrete_value, workspace_bytes
from .peak_fusion import fusion_headroom, mark_fused_ops
from .plan_utils import (
    compiling_with_inductor,
    flat_outputs,
    is_tensor,
    trace_backward,
    view_source,
)
from .random_ops import is_random, replay_state_bytes
from .recompute_cost import op_cost, op_flops
from .updated_inputs import updated_inputs


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch.fx import Graph, Node


INPUT = -1  # in place of the op that makes a buffer


@dataclass(slots=True)
class Op:
    node: Node
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # Held only while it runs: its workspace, and results that nothing uses.
    scratch: int
    in_forward: bool
    # A step of the backward runs at its own place; other ops run when first needed.
    is_step: bool
    needs_tangents: bool
    flops: int = 0
    cost: float = 0
    replay_bytes: int = 0
    # Inductor computes the result inside its users, unless the result is saved.
    fused_in_forward: bool = False
    fused_in_backward: bool = False
    # If so, it is stored all the same when a kernel that is no loop precedes a user.
    fused_if_adjacent: bool = False
    is_loop: bool = False
    # Inductor may write the result over an input that dies here.
    in_place: bool = False


@dataclass
class PeakGraph:
    ops: list[Op] = field(default_factory=list)
    # By buffer. The graph's inputs have size 0: they are not its to allocate.
    sizes: list[int] = field(default_factory=list)
    makers: list[int] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    buffers_of: dict[Node, tuple[int, ...]] = field(default_factory=dict)
    # The forward's results, the tangents and the gradients, which outlive the step.
    results: frozenset[int] = frozenset()
    tangents: frozenset[int] = frozenset()
    gradients: frozenset[int] = frozenset()
    # Buffers that are saved if the backward needs them, and those that may be.
    pinned: frozenset[int] = frozenset()
    savable: frozenset[int] = frozenset()
    # Inputs that have to be copied if the backward reads them, with their sizes.
    updated: dict[int, int] = field(default_factory=dict)
    # Results that have to be copied if they are saved.
    copied_if_saved: frozenset[int] = frozenset()
    # What autograd takes afterwards, to give each input a gradient with its strides.
    gradient_copies: int = 0
    # Bytes allowed at all times for what the backend does unforeseen.
    headroom: int = 0

    def buffers(self, nodes: Iterable[Any]) -> frozenset[int]:
        known = self.buffers_of
        return frozenset(b for node in nodes for b in known.get(node, ()))

    def saved_values(
        self, node_info: partitioners.NodeInfo, saved: Iterable[int]
    ) -> list[Node]:
        """A plan in the partitioner's terms: nodes, inputs and sizes included."""
        nodes = [*node_info.inputs, *(self.nodes[buffer] for buffer in saved)]
        reads = trace_backward(node_info, nodes, lambda n: _is_size(n, node_info)).reads
        return [node for node in self.buffers_of if node in reads]


def _is_size(node: Node, node_info: partitioners.NodeInfo) -> bool:
    """Sizes are always saved, or reading one would rebuild its whole tensor."""
    is_int = isinstance(node.meta.get("val"), torch.SymInt)
    return is_int and not node_info.is_required_bw(node)


def _bytes(node: Node) -> int:
    value = node.meta.get("val")
    has_tensors = isinstance(value, (torch.Tensor, tuple, list))
    return partitioners._size_of(node) if has_tensors else 0


def _layout(node: Node) -> list[int]:
    if not is_tensor(node) or node.meta["val"].layout != torch.strided:
        return []
    value = concrete_value(node)
    return [step for step, size in zip(value.stride(), value.shape) if size != 1]


def _result_nodes(node: Node) -> list[Node]:
    if not isinstance(node.meta.get("val"), (tuple, list, dict)):
        return [node]
    parts = [user for user in node.users if user.target is operator.getitem]
    return [result for part in parts for result in _result_nodes(part)]


class _Builder:
    def __init__(self, joint_graph: Graph, node_info: partitioners.NodeInfo) -> None:
        self.joint_graph, self.node_info = joint_graph, node_info
        self.graph = PeakGraph()
        self.inductor = compiling_with_inductor()

    def add_buffer(self, node: Node, size: int, maker: int) -> int:
        graph = self.graph
        graph.sizes.append(size)
        graph.makers.append(maker)
        graph.nodes.append(node)
        return len(graph.sizes) - 1

    def add_op(
        self, node: Node, is_step: bool, needs_tangents: bool
    ) -> dict[Node, int]:
        graph = self.graph
        inputs = tuple(sorted(graph.buffers(node.all_input_nodes)))
        # An op that writes in place returns its argument.
        in_place = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
        total = 0 if in_place else _bytes(node)
        made = {
            result: self.add_buffer(result, min(_bytes(result), total), len(graph.ops))
            for result in _result_nodes(node)
        }
        unused = max(total - sum(graph.sizes[b] for b in made.values()), 0)
        in_forward = self.node_info.is_required_fw(node)
        op = Op(
            node,
            inputs,
            tuple(made.values()),
            unused + workspace_bytes(node, self.inductor),
            in_forward,
            is_step=needs_tangents or (is_step and not in_forward),
            needs_tangents=needs_tangents,
        )
        if in_forward and total:
            op.flops = op_flops(node)
            moved = total + sum(map(_bytes, node.all_input_nodes))
            if must_save_reason(node, self.node_info) is None:
                op.cost = op_cost(node, op.flops, moved)
            if is_random(node):
                op.replay_bytes = replay_state_bytes(node) or 0
        graph.ops.append(op)
        return made

    def add_nodes(self) -> None:
        graph = self.graph
        made: dict[Node, int] = {}
        from_tangents: OrderedSet[Node] = OrderedSet()
        started = False
        for node in self.joint_graph.nodes:
            is_tangent = partitioners._is_tangent(node)
            if (
                is_tangent
                or partitioners._must_be_in_backward(node)
                or any(arg in from_tangents for arg in node.all_input_nodes)
            ):
                from_tangents.add(node)
                started = started or not is_tangent
            buffers: Iterable[int]
            if node.op == "placeholder":
                size = _bytes(node) if is_tangent else 0
                buffers = (self.add_buffer(node, size, INPUT),)
            elif node.op != "call_function" or _is_size(node, self.node_info):
                buffers = ()
            elif (source := view_source(node)) is not None:
                buffers = graph.buffers_of[source]
            elif node in made:
                buffers = (made[node],)
            elif node.target is operator.getitem:
                buffers = graph.buffers(node.all_input_nodes)
            else:
                made.update(self.add_op(node, started, node in from_tangents))
                buffers = graph.ops[-1].outputs
            graph.buffers_of[node] = tuple(buffers)

    def gradient_copies(self, gradients: list[Any]) -> int:
        """They are copied one by one, but a shared buffer dies with its last view."""
        by_buffers: Counter[tuple[int, ...]] = Counter()
        seen: OrderedSet[Node] = OrderedSet()
        repeats = 0  # of a gradient that several inputs get
        inputs = filter(partitioners._is_primal, self.node_info.inputs)
        for primal, gradient in zip(inputs, gradients):
            if gradient in seen:
                repeats += _bytes(gradient)
            elif gradient is not None:
                seen.add(gradient)
                if _layout(primal) != _layout(gradient):
                    by_buffers[self.graph.buffers_of[gradient]] += _bytes(gradient)
        return repeats + max(by_buffers.values(), default=0)

    def build(self, num_fwd_outputs: int, default_plan: list[Node]) -> PeakGraph:
        graph, node_info = self.graph, self.node_info
        self.add_nodes()
        outputs = flat_outputs(self.joint_graph)
        graph.results = graph.buffers(outputs[:num_fwd_outputs])
        graph.gradients = graph.buffers(outputs[num_fwd_outputs:])
        graph.copied_if_saved = graph.results - graph.buffers(default_plan)
        graph.gradient_copies = self.gradient_copies(outputs[num_fwd_outputs:])
        graph.tangents = graph.buffers(filter(partitioners._is_tangent, graph.nodes))
        pinned = graph.buffers(
            node
            for node in self.joint_graph.nodes
            if must_save_reason(node, node_info) is not None
        )
        # Only the min-cut knows which objects other than tensors can be saved.
        objects = graph.buffers(node for node in default_plan if not is_tensor(node))
        graph.pinned = objects | {b for b in pinned if is_tensor(graph.nodes[b])}
        graph.savable = frozenset(
            buffer
            for op in graph.ops
            if op.in_forward and not partitioners.must_recompute(op.node)
            for buffer in op.outputs
            if is_tensor(graph.nodes[buffer])
        )
        for node in updated_inputs(self.joint_graph, node_info):
            graph.updated[graph.buffers_of[node][0]] = _bytes(node)
        if self.inductor:
            mark_fused_ops(graph)
            graph.headroom = fusion_headroom(graph)
        return graph


def build_peak_graph(
    joint_graph: Graph,
    node_info: partitioners.NodeInfo,
    num_fwd_outputs: int,
    default_plan: list[Node],
) -> PeakGraph:
    return _Builder(joint_graph, node_info).build(num_fwd_outputs, default_plan)
