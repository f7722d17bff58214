"""Build the memory model of a joint graph, and translate plans to and from it."""

from __future__ import annotations

import dataclasses
import operator
from collections import Counter
from typing import Any, TYPE_CHECKING

import torch
from torch.utils._ordered_set import OrderedSet

from ..constraints import CONSTRAINTS
from ..constraints.base import Restrictions
from ..graphs.joint import trace_backward
from ..graphs.nodes import is_tensor, view_source
from ..graphs.partitioner import (
    concrete_value,
    is_primal,
    is_tangent,
    must_be_in_backward,
    must_recompute,
    size_of,
)
from ..memory_model.graph import MemoryGraph, Op, Phase
from .costs import op_cost, op_flops
from .inductor_fusion import fusion_headroom, predict_fusion
from .workspace import workspace_bytes


if TYPE_CHECKING:
    from collections.abc import Iterable

    from torch.fx import Node

    from ..graphs.joint import JointGraph
    from ..graphs.partitioner import NodeInfo
    from ..memory_model.graph import BufferId, Buffers


def _is_size(node: Node, node_info: NodeInfo) -> bool:
    """Sizes are always saved, or reading one would rebuild its whole tensor."""
    is_int = isinstance(node.meta.get("val"), torch.SymInt)
    return is_int and not node_info.is_required_bw(node)


def _bytes(node: Node) -> int:
    value = node.meta.get("val")
    has_tensors = isinstance(value, (torch.Tensor, tuple, list))
    return size_of(node) if has_tensors else 0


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


class GraphModel:
    """The memory model of a joint graph, and the node behind each buffer and op."""

    def __init__(self, joint: JointGraph) -> None:
        self.joint = joint
        self.graph = MemoryGraph()
        self.buffer_nodes: list[Node] = []
        self.op_nodes: list[Node] = []
        self._buffers_of: dict[Node, tuple[BufferId, ...]] = {}
        self.restrictions = Restrictions()
        for constraint in CONSTRAINTS:
            constraint.restrict(joint, self.restrictions)
        self._add_nodes()
        self._mark_buffers()
        if joint.inductor:
            fusions = predict_fusion(self.graph, self.op_nodes)
            self.graph.ops = [
                dataclasses.replace(op, fusion=fusion)
                for op, fusion in zip(self.graph.ops, fusions)
            ]
            self.graph.headroom = fusion_headroom(self.graph)

    def buffers(self, nodes: Iterable[Any]) -> Buffers:
        return frozenset(b for node in nodes for b in self._buffers_of.get(node, ()))

    def saved_values(self, saved: Buffers) -> list[Node]:
        """A plan in the partitioner's terms: nodes, inputs and sizes included."""
        node_info = self.joint.node_info
        nodes = [*node_info.inputs, *(self.buffer_nodes[buffer] for buffer in saved)]
        reads = trace_backward(node_info, nodes, lambda n: _is_size(n, node_info)).reads
        return [node for node in self._buffers_of if node in reads]

    def _add_op(self, node: Node, phase: Phase) -> dict[Node, BufferId]:
        graph, restrictions = self.graph, self.restrictions
        # An op that writes in place returns its argument.
        in_place = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
        total = 0 if in_place else _bytes(node)
        results = _result_nodes(node)
        outputs = graph.add_outputs(min(_bytes(result), total) for result in results)
        unused = max(total - graph.bytes_of(outputs), 0)
        flops, cost = 0, 0.0
        if phase is Phase.FORWARD and total:
            flops = op_flops(node)
            moved = total + sum(map(_bytes, node.all_input_nodes))
            if node not in restrictions.pinned:
                cost = op_cost(node, flops, moved, self.joint.settings.estimator)
        op = Op(
            phase,
            inputs=tuple(sorted(self.buffers(node.all_input_nodes))),
            outputs=outputs,
            workspace=unused + workspace_bytes(node, self.joint.inductor),
            flops=flops,
            cost=cost,
            replay_bytes=restrictions.replay_bytes.get(node, 0),
        )
        graph.ops.append(op)
        self.op_nodes.append(node)
        self.buffer_nodes += results
        return dict(zip(results, outputs))

    def _phases(self) -> dict[Node, Phase]:
        phases: dict[Node, Phase] = {}
        backward_started = False
        for node in self.joint.graph.nodes:
            if is_tangent(node):
                phases[node] = Phase.BACKWARD
            elif must_be_in_backward(node) or any(
                phases[arg] is Phase.BACKWARD for arg in node.all_input_nodes
            ):
                phases[node], backward_started = Phase.BACKWARD, True
            elif self.joint.node_info.is_required_fw(node):
                phases[node] = Phase.FORWARD
            else:
                phases[node] = Phase.HOISTABLE if backward_started else Phase.ON_DEMAND
        return phases

    def _add_nodes(self) -> None:
        made: dict[Node, BufferId] = {}
        for node, phase in self._phases().items():
            buffers: Iterable[BufferId]
            if node.op == "placeholder":
                size = _bytes(node) if is_tangent(node) else 0
                buffers = (self.graph.add_input(size),)
                self.buffer_nodes.append(node)
            elif node.op != "call_function" or _is_size(node, self.joint.node_info):
                buffers = ()
            elif (source := view_source(node)) is not None:
                buffers = self._buffers_of[source]
            elif node in made:
                buffers = (made[node],)
            elif node.target is operator.getitem:
                buffers = self.buffers(node.all_input_nodes)
            else:
                made.update(self._add_op(node, phase))
                buffers = self.graph.ops[-1].outputs
            self._buffers_of[node] = tuple(buffers)

    def _gradient_copies(self) -> int:
        """They are copied one by one, but a shared buffer dies with its last view."""
        by_buffers: Counter[tuple[BufferId, ...]] = Counter()
        seen: OrderedSet[Node] = OrderedSet()
        repeats = 0  # of a gradient that several inputs get
        inputs = filter(is_primal, self.joint.node_info.inputs)
        for primal, gradient in zip(inputs, self.joint.gradients()):
            if gradient in seen:
                repeats += _bytes(gradient)
            elif gradient is not None:
                seen.add(gradient)
                if _layout(primal) != _layout(gradient):
                    by_buffers[self._buffers_of[gradient]] += _bytes(gradient)
        return repeats + max(by_buffers.values(), default=0)

    def _mark_buffers(self) -> None:
        graph, joint, restrictions = self.graph, self.joint, self.restrictions
        nodes = self.buffer_nodes
        graph.results = self.buffers(joint.results())
        graph.gradients = self.buffers(joint.gradients())
        graph.gradient_copies = self._gradient_copies()
        graph.tangents = self.buffers(filter(is_tangent, nodes))
        # Only the min-cut knows which objects other than tensors can be saved.
        objects = self.buffers(n for n in joint.default_plan() if not is_tensor(n))
        pinned = self.buffers(restrictions.pinned)
        graph.pinned = objects | {b for b in pinned if is_tensor(nodes[b])}
        graph.savable = frozenset(
            buffer
            for index in graph.ops_in(Phase.FORWARD)
            if not must_recompute(self.op_nodes[index])
            for buffer in graph.ops[index].outputs
            if is_tensor(nodes[buffer])
        )
        graph.copied_if_saved = self.buffers(restrictions.copied_if_saved)
        for node in restrictions.copied_if_read:
            graph.copied_if_read[self._buffers_of[node][0]] = _bytes(node)
