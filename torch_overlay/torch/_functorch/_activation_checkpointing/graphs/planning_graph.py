"""A joint graph with the planner's settings, which can be copied and rewritten."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._ordered_set import OrderedSet

from ..settings import Settings
from .joint import JointGraph
from .partitioner import is_tangent, must_be_in_backward


# A key of ``meta``, on a node that the planner may not save.
NEVER_SAVED = "never_saved"
# A key of ``meta``, with a value that the ops of one slice of one loop share.
SLICE = "slice"


@dataclasses.dataclass(kw_only=True)
class PlanningGraph(JointGraph):
    settings: Settings
    # The spans that this graph runs in slices, as the report describes them.
    sliced: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def copy(self) -> PlanningGraph:
        """A copy with the same node names, which can be tagged or edited on its own."""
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
            (key, moved(cut)) for key, cut in info.default_cuts.items()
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
        """Update ``node_info`` after a rewrite, given the forward's root nodes."""
        # ``is_impure`` is slow, so skip it for an op with users, which stays anyway.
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

    def adopt(self, other: PlanningGraph) -> None:
        """Move a rewritten copy's graph into the module that the partitioner holds."""
        self.module.graph, self.node_info = other.graph, other.node_info
        self.sliced, self._default_plan = other.sliced, other.default_plan()

    def named(self, nodes: Iterable[Node]) -> list[Node]:
        """This graph's nodes with the same names as ``nodes``, skipping any missing."""
        by_name = {node.name: node for node in self.graph.nodes}
        return [by_name[node.name] for node in nodes if node.name in by_name]
