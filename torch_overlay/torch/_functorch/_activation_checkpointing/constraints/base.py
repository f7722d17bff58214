"""A constraint is a rule on what the backward may run or read.

``choose_saved_values_set`` returns by five routes, and a custom solver is a sixth. So a
rule is checked once, on the finished plan, which is *repaired* if it breaks the rule.
To *pin* an op is to save whichever of its results the backward needs, not recompute it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch.fx import Node
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.utils._ordered_set import OrderedSet

from ..graphs.joint import Backward, JointGraph, trace_backward
from ..graphs.nodes import producer


@dataclass
class SavedValues:
    """A plan under repair. The two lists are the partitioner's, edited in place."""

    tensors: list[Node]
    scalars: list[Node]
    # The nodes that a repair added, each with the reason.
    repairs: dict[Node, str] = field(default_factory=dict)
    # Whether the backward replays a random op from its generator state.
    replays_random_ops: bool = False

    def nodes(self) -> list[Node]:
        return self.tensors + self.scalars

    def add(self, node: Node, reason: str) -> None:
        (self.scalars if is_sym_node(node) else self.tensors).append(node)
        self.repairs[node] = reason

    def pin(self, joint: JointGraph, reason: Callable[[Node], str | None]) -> Backward:
        """Pin each op for which ``reason`` gives one, and trace the new backward."""
        saved = OrderedSet(self.nodes())
        backward = trace_backward(joint.node_info, saved, lambda n: bool(reason(n)))
        for node in backward.reads - saved:
            self.add(node, reason(node) or reason(producer(node)) or "")
        return backward


class Constraint:
    def prepare(self, joint: JointGraph) -> None:
        """Tag the graph's nodes before a plan is chosen."""

    def repair(self, joint: JointGraph, saved: SavedValues) -> None:
        """Edit the chosen plan, or the graph, if the plan breaks this rule."""
