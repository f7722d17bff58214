"""A joint graph: the forward and the backward in one, before they are partitioned.

A *plan* is the list of nodes that the forward saves. The backward recomputes every
forward op between those nodes and the values that it needs. The *default plan* is the
one that the partitioner makes at a budget of 1.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch._inductor.virtualized import NullHandler, V
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.utils._ordered_set import OrderedSet

from .nodes import is_tensor, is_tuple, producer
from .partitioner import choose_saved, NodeInfo


# A key of ``meta``, on an op that has to run in the forward though no output needs it.
RUNS_IN_FORWARD = "runs_in_forward"


def in_forward(node: Node, node_info: NodeInfo) -> bool:
    return node_info.is_required_fw(node) or RUNS_IN_FORWARD in node.meta


def compiling_with_inductor() -> bool:
    # The partitioner's ``compiler`` argument says "inductor" under every backend.
    return not isinstance(V.fake_mode, NullHandler)


class Backward(NamedTuple):
    runs: OrderedSet[Node]
    reads: OrderedSet[Node]  # the saved values that the backward uses


def trace_backward(
    node_info: NodeInfo,
    saved: Iterable[Node],
    pinned: Callable[[Node], bool] = lambda node: False,
) -> Backward:
    """What the backward runs and reads, if it may not run the ``pinned`` ops.

    The results of a pinned op are read rather than recomputed. The trace stops there,
    so a pinned op that only feeds other pinned ops needs nothing saved.
    """
    available = OrderedSet(saved)
    backward = Backward(OrderedSet(), OrderedSet())
    stack = [node for node in node_info.required_bw_nodes if node.op != "output"]
    while stack:
        node = stack.pop()
        if node in backward.runs or node in backward.reads:
            continue
        savable = is_tensor(node) or is_sym_node(node)
        if (node in available and not is_tuple(node)) or (
            savable and (pinned(node) or pinned(producer(node)))
        ):
            backward.reads.add(node)
        else:
            backward.runs.add(node)
            stack.extend(node.all_input_nodes)
    return backward


@dataclasses.dataclass
class JointGraph:
    module: GraphModule
    node_info: NodeInfo
    num_fwd_outputs: int
    # False if a budget or a limit asks for less memory than the default plan takes.
    keeps_default_plan: bool
    inductor: bool = dataclasses.field(default_factory=compiling_with_inductor)
    _default_plan: list[Node] | None = None

    @property
    def graph(self) -> Graph:
        return self.module.graph

    def outputs(self) -> list[Any]:
        """The forward's results, and then the gradients."""
        return torch.utils._pytree.tree_leaves(self.graph.output_node().args)

    def results(self) -> list[Any]:
        return self.outputs()[: self.num_fwd_outputs]

    def gradients(self) -> list[Any]:
        return self.outputs()[self.num_fwd_outputs :]

    def default_plan(self) -> list[Node]:
        """The plan at a budget of 1. It is cached, so later edits do not change it."""
        if self._default_plan is None:
            self._default_plan = choose_saved(self.graph, self.node_info, 1.0)
        return self._default_plan
