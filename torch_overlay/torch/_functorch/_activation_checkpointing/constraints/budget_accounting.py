"""Count all the bytes that a plan saves against the budget.

The knapsack sees only the ops that it may choose to recompute. Its answer then goes
through one more min-cut, which minimizes weighted sizes rather than bytes.
"""

from torch.fx import Node
from torch.utils._ordered_set import OrderedSet

from ..graphs.joint import compiling_with_inductor, trace_backward
from ..graphs.partitioner import NodeInfo, size_of
from .must_save import must_save_reason
from .random_ops import is_random, replay_state_bytes


def plan_keeping(node_info: NodeInfo, kept: list[Node]) -> list[Node]:
    """The plan that recomputes all but the ``kept`` ops and what must be saved."""
    ops = OrderedSet(kept)

    def pinned(node: Node) -> bool:
        return node in ops or must_save_reason(node, node_info) is not None

    return list(trace_backward(node_info, node_info.inputs, pinned).reads)


def unavoidable_bytes(node_info: NodeInfo) -> int:
    """What is saved besides the inputs even if the knapsack takes nothing."""
    saved = [node for node in plan_keeping(node_info, []) if node.op != "placeholder"]
    random = filter(is_random, node_info.required_fw_nodes)
    inductor = compiling_with_inductor()
    states = sum(replay_state_bytes(node, inductor) or 0 for node in random)
    return sum(map(size_of, saved)) + states
