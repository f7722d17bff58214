"""One joint graph, with all that its planning needs.

A *plan* is the list of nodes that the forward saves. The backward runs, a second time,
every forward op between those nodes and the ones that it reads.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch._inductor.virtualized import NullHandler, V
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.utils._ordered_set import OrderedSet

from .nodes import is_tensor, producer
from .partitioner import is_tangent, must_be_in_backward
from .plan import Knapsack, Plan


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from torch.fx import Graph, GraphModule, Node

    from ..settings import Settings
    from .partitioner import NodeInfo


# A key of ``meta``, on an op that has to run in the forward though no output needs it.
RUNS_IN_FORWARD = "runs_in_forward"
# Another, on a node that the peak planner may not save.
NEVER_SAVED = "never_saved"


def in_forward(node: Node, node_info: NodeInfo) -> bool:
    return node_info.is_required_fw(node) or RUNS_IN_FORWARD in node.meta


def compiling_with_inductor() -> bool:
    # The partitioner's ``compiler`` argument says "inductor" under every backend.
    return not isinstance(V.fake_mode, NullHandler)


class Backward(NamedTuple):
    runs: OrderedSet[Node]
    reads: OrderedSet[Node]  # the saved values that it really uses


def trace_backward(
    node_info: NodeInfo,
    saved: Iterable[Node],
    pinned: Callable[[Node], bool] = lambda node: False,
) -> Backward:
    """What the backward runs and reads, if it may not run the ``pinned`` ops.

    The results of a pinned op are read rather than recomputed, but only those that
    are reached: a pinned op behind another needs nothing saved.
    """
    available = OrderedSet(saved)
    backward = Backward(OrderedSet(), OrderedSet())
    stack = [node for node in node_info.required_bw_nodes if node.op != "output"]
    while stack:
        node = stack.pop()
        if node in backward.runs or node in backward.reads:
            continue
        savable = is_tensor(node) or is_sym_node(node)
        is_tuple = isinstance(node.meta.get("val"), (tuple, list))
        if (node in available and not is_tuple) or (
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
    settings: Settings
    inductor: bool
    # The partitioner's own choice of a plan: ``choose_saved_values_set``.
    min_cut: Callable[..., list[Node]]
    # The spans that this graph runs in slices, as the report describes them.
    sliced: list[dict[str, Any]] = dataclasses.field(default_factory=list)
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

    def plan_at(self, budget: float) -> Plan:
        """The partitioner's own plan: min-cuts, and a knapsack if they fall short."""
        knapsacks = self.node_info.solved_knapsacks
        knapsacks.clear()
        saved = self.min_cut(self.graph, self.node_info, memory_budget=budget)
        if knapsacks:
            return Plan(saved, self.settings.solver, knapsack=Knapsack(*knapsacks[-1]))
        if budget == 1:
            reason = "a budget of 1 asks for the default plan"
        elif budget == 0:
            reason = "a budget of 0 saves only the inputs and what must be saved"
        elif saved in self.node_info.default_cuts.values():
            reason = (
                "the default plan saves no more than the inputs, or nothing to give up"
            )
        else:
            reason = (
                "the min-cut met the budget, or left the knapsack nothing to give up"
            )
        return Plan(saved, reason=reason)

    def default_plan(self) -> list[Node]:
        """The plan at a budget of 1, as it was when it was first asked for."""
        if self._default_plan is None:
            self._default_plan = self.plan_at(1.0).saved
        return self._default_plan

    def copy(self) -> JointGraph:
        """A graph with the same node names, to tag or edit without touching this."""
        graph = torch.fx.Graph()
        new: dict[Node, Node] = {}
        for node in self.graph.nodes:
            new[node] = graph.node_copy(node, new.__getitem__)
            new[node].dist_from_bw = getattr(node, "dist_from_bw", 0)  # type: ignore[attr-defined]

        def moved(nodes: Any) -> Any:
            if isinstance(nodes, dict):
                return {new[node]: value for node, value in nodes.items()}
            return type(nodes)(new[node] for node in nodes)

        info = self.node_info
        fields = {
            f.name: moved(getattr(info, f.name)) for f in dataclasses.fields(info)
        }
        node_info = type(info)(**fields)
        node_info.default_cuts.update(
            (options, moved(cut)) for options, cut in info.default_cuts.items()
        )
        module = _LazyGraphModule(self.module, graph)
        module.meta = self.module.meta
        return dataclasses.replace(
            self,
            module=module,
            node_info=node_info,
            _default_plan=self._default_plan and moved(self._default_plan),
        )

    def reclassify(self, forward: Iterable[Node]) -> None:
        """After a rewrite: ``forward`` and all that it needs make up the forward."""
        # Asking is slow, and an op that has users stays in any case.
        self.graph.eliminate_dead_code(lambda n: bool(n.users) or n.is_impure())
        nodes, info = list(self.graph.nodes), self.node_info
        required_fw = OrderedSet(forward) & OrderedSet(nodes)
        from_tangents: OrderedSet[Node] = OrderedSet()
        for node in reversed(nodes):
            if node in required_fw:
                required_fw.update(node.all_input_nodes)
        for node in nodes:
            follows = not from_tangents.isdisjoint(node.all_input_nodes)
            if follows or is_tangent(node) or must_be_in_backward(node):
                from_tangents.add(node)
        required_bw = from_tangents | OrderedSet(filter(None, self.gradients()))
        fields: dict[str, Any] = {
            "_required_fw_nodes": required_fw,
            "required_bw_nodes": required_bw,
            "tangents_closure": from_tangents,
            "unclaimed_nodes": OrderedSet(nodes) - required_fw - required_bw,
            "fw_order": {n: i for i, n in enumerate(nodes) if n in required_fw},
        }
        known = {name: value for name, value in fields.items() if hasattr(info, name)}
        self.node_info = dataclasses.replace(info, **known)
        self._default_plan = self.named(self.default_plan())

    def adopt(self, other: JointGraph) -> None:
        """Become a rewritten copy, inside the module that the partitioner holds."""
        self.module.graph, self.node_info = other.graph, other.node_info
        self.sliced, self._default_plan = other.sliced, other.default_plan()

    def named(self, nodes: Iterable[Node]) -> list[Node]:
        """This graph's nodes for those of a copy or an original, where it has them."""
        by_name = {node.name: node for node in self.graph.nodes}
        return [by_name[node.name] for node in nodes if node.name in by_name]
