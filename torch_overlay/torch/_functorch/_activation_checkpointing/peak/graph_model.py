"""Build the memory model of a joint graph, and translate plans to and from it."""

import dataclasses
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._functorch import partitioners
from torch.fx import Graph, Node
from torch.utils._ordered_set import OrderedSet

from ..constraints.restrictions import restrictions_of
from ..graphs.joint import in_forward, trace_backward
from ..graphs.nodes import base_of, is_tensor, producer, subgraphs, view_source
from ..graphs.partitioner import (
    is_primal,
    is_tangent,
    must_be_in_backward,
    must_recompute,
    NodeInfo,
)
from ..graphs.planning_graph import NEVER_SAVED, PlanningGraph
from ..graphs.sizes import Sizes
from ..inductor.fusion import predict_fusion
from ..kernels.calls import KernelCall
from ..kernels.costs import call_flops, call_seconds, op_flops
from ..kernels.probe import can_probe, probe_seconds, Usage
from ..kernels.workspace import kernel_usage
from ..memory_model.graph import BufferId, Buffers, Fusion, MemoryGraph, Op, Phase


def _is_size(node: Node, node_info: NodeInfo) -> bool:
    """Whether it is a SymInt of the forward. Recomputing one would need its tensor."""
    is_int = isinstance(node.meta.get("val"), torch.SymInt)
    return is_int and not node_info.is_required_bw(node)


def _is_kernel(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OperatorBase)


def _result_nodes(node: Node) -> list[Node]:
    if not isinstance(node.meta.get("val"), (tuple, list, dict)):
        return [node]
    parts = [user for user in node.users if user.target is operator.getitem]
    return [result for part in parts for result in _result_nodes(part)]


def peak_in_order(graph: Graph, sizes: Sizes, workspace: Callable[[Node], int]) -> int:
    """The most that ``graph`` allocates, if it is run one op at a time."""
    live: dict[Node, int] = {}
    peak = 0
    for node in reversed(graph.nodes):
        for base in map(base_of, node.all_input_nodes):
            live[base] = sizes.bytes_of(base) if _is_kernel(base) else 0
            if base.target is operator.getitem:
                live[producer(base)] = sizes.bytes_of(producer(base))
        if _is_kernel(node) and view_source(node) is None:
            peak = max(peak, sum(live.values()) + workspace(node))
        live.pop(node, None)
    return peak


class GraphModel:
    """The memory model of a joint graph, and the node behind each buffer and op."""

    def __init__(
        self,
        joint: PlanningGraph,
        sizes: Sizes,
        room: float,
        caller_keeps_results: bool,
    ) -> None:
        """``room`` is the most bytes that measuring a kernel may take."""
        self.joint, self.sizes, self.room = joint, sizes, room
        self._usage: dict[KernelCall, Usage] = {}
        self._seconds: dict[tuple[KernelCall, bool], float] = {}
        self.graph = MemoryGraph(caller_keeps_results=caller_keeps_results)
        self.buffer_nodes: list[Node] = []
        self.op_nodes: list[Node] = []
        self._buffers_of: dict[Node, tuple[BufferId, ...]] = {}
        self.restrictions = restrictions_of(joint)
        self._add_nodes()
        self._mark_buffers()
        fusions = [Fusion()] * len(self.op_nodes)
        if joint.inductor:
            fusions = predict_fusion(self.graph, self.op_nodes)
        self.graph.ops = list(map(self._priced, self.graph.ops, self.op_nodes, fusions))
        # Totals for one forward and one backward, with no recomputation.
        self.time = sum(op.cost for op in self.graph.ops)
        self.flops = sum(op.flops for op in self.graph.ops)

    def parameter_gradient_bytes(self) -> int:
        info = self.joint.node_info
        pairs = zip(filter(is_primal, info.inputs), self.joint.gradients())
        static = info.static_lifetime_input_nodes
        buffers = self.buffers(g for x, g in pairs if x in static)
        return self.graph.bytes_of(buffers & self.graph.gradients)

    def time_with(self, repeated: Iterable[Node]) -> float:
        """A lower bound on the time if the ``repeated`` ops, by name, run twice."""
        names = {node.name for node in repeated}
        ops = zip(self.graph.ops, self.op_nodes)
        return self.time + sum(op.cost for op, n in ops if op.flops and n.name in names)

    def buffers(self, nodes: Iterable[Any]) -> Buffers:
        return frozenset(b for node in nodes for b in self._buffers_of.get(node, ()))

    def saved_values(self, saved: Buffers) -> list[Node]:
        """A plan in the partitioner's terms: nodes, inputs and sizes included."""
        node_info = self.joint.node_info
        nodes = [*node_info.inputs, *(self.buffer_nodes[buffer] for buffer in saved)]
        reads = trace_backward(node_info, nodes, lambda n: _is_size(n, node_info)).reads
        return [node for node in self._buffers_of if node in reads]

    def _add_op(self, node: Node, phase: Phase) -> dict[Node, BufferId]:
        graph, size_of = self.graph, self.sizes.bytes_of
        # An op that writes in place returns its argument.
        in_place = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
        total = 0 if in_place else size_of(node)
        results = _result_nodes(node)
        outputs = graph.add_outputs(min(size_of(result), total) for result in results)
        op = Op(
            phase,
            inputs=tuple(sorted(self.buffers(node.all_input_nodes))),
            outputs=outputs,
            workspace=max(total - graph.bytes_of(outputs), 0),
            replay_bytes=self.restrictions.replay_bytes.get(node, 0),
        )
        graph.ops.append(op)
        self.op_nodes.append(node)
        self.buffer_nodes += results
        return dict(zip(results, outputs))

    def _temporaries(self, node: Node, call: KernelCall) -> Usage:
        if bodies := subgraphs(node):
            peak = max(
                peak_in_order(body, self.sizes, self._workspace) for body in bodies
            )
            return Usage(max(peak - self.sizes.bytes_of(node), 0))
        if call.device().type != self.sizes.device:
            return Usage(0)
        if call not in self._usage:
            self._usage[call] = kernel_usage(call, self.room)
        return self._usage[call]

    def _workspace(self, node: Node) -> int:
        return self._temporaries(node, KernelCall.of_node(self.sizes, node)).workspace

    def _time(self, node: Node, call: KernelCall, flops: int, fused: bool) -> float:
        estimator = self.joint.settings.estimator
        if estimator not in ("flops", "profile"):
            is_forward = in_forward(node, self.joint.node_info)
            return partitioners.estimate_runtime(node) if is_forward else 0
        if (call, fused) not in self._seconds or subgraphs(node):
            timed = estimator == "profile" and not fused and can_probe(call)
            seconds = probe_seconds(call) if timed else None
            self._seconds[call, fused] = seconds or call_seconds(call, flops, fused)
        return self._seconds[call, fused]

    def _priced(self, op: Op, node: Node, fusion: Fusion) -> Op:
        """``op`` with its fusion, its temporaries and its time."""
        if not _is_kernel(node):
            return op
        call = KernelCall.of_node(self.sizes, node)
        # A loop that Inductor writes itself has no temporaries.
        usage = Usage(0) if fusion.is_loop else self._temporaries(node, call)
        if op.outputs:
            self.graph.sizes[op.outputs[0]] += usage.surplus
        flops = op_flops(node, self.sizes) if subgraphs(node) else call_flops(call)
        return dataclasses.replace(
            op,
            workspace=op.workspace + usage.workspace,
            flops=flops,
            cost=self._time(node, call, flops, fusion.inlined_in_backward),
            fusion=fusion,
        )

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
            elif in_forward(node, self.joint.node_info):
                phases[node] = Phase.FORWARD
            else:
                phases[node] = Phase.HOISTABLE if backward_started else Phase.ON_DEMAND
        return phases

    def _add_nodes(self) -> None:
        made: dict[Node, BufferId] = {}
        for node, phase in self._phases().items():
            buffers: Iterable[BufferId]
            if node.op == "placeholder":
                size = self.sizes.bytes_of(node) if is_tangent(node) else 0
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

    def _layout(self, node: Node) -> list[int]:
        if not is_tensor(node):
            return []
        spec = self.sizes.spec(node.meta["val"])
        return [step for step, size in zip(spec.stride, spec.shape) if size != 1]

    def _gradient_copies(self) -> int:
        """The extra bytes while autograd copies gradients into their inputs' layouts.

        Each copy frees its source, so only the largest counts. Views of one buffer
        count together, since the buffer is freed only after the last of them.
        """
        by_buffers: Counter[tuple[BufferId, ...]] = Counter()
        seen: OrderedSet[Node] = OrderedSet()
        repeats = 0  # bytes to copy a gradient that several inputs share
        inputs = filter(is_primal, self.joint.node_info.inputs)
        for primal, gradient in zip(inputs, self.joint.gradients()):
            if gradient in seen:
                repeats += self.sizes.bytes_of(gradient)
            elif gradient is not None:
                seen.add(gradient)
                if self._layout(primal) != self._layout(gradient):
                    size = self.sizes.bytes_of(gradient)
                    by_buffers[self._buffers_of[gradient]] += size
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
            if NEVER_SAVED not in self.op_nodes[index].meta
            for buffer in graph.ops[index].outputs
            if is_tensor(nodes[buffer])
        )
        graph.copied_if_saved = self.buffers(restrictions.copied_if_saved)
        for node in restrictions.copied_if_read:
            graph.copied_if_read[self._buffers_of[node][0]] = self.sizes.bytes_of(node)
