"""Keep a memory budget from recomputing what has to run only once.

The min-cut honours ``MUST_SAVE``, which also marks collectives and effectful ops. But
a budget of 0 returns before any min-cut, and the min-cut skips the tag on ``getitem``
and on views. Checking the finished plan covers every route and every solver.
"""

from torch._functorch import config
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.utils.checkpoint import CheckpointPolicy

from ..graphs.joint import in_forward, JointGraph
from ..graphs.nodes import is_collective, is_tuple
from ..graphs.partitioner import must_be_in_forward, must_recompute, NodeInfo
from .base import Constraint, SavedValues


def must_save_reason(node: Node, node_info: NodeInfo) -> str | None:
    """Why the backward may not recompute this forward op, or None if it may."""
    if node.op != "call_function" or not in_forward(node, node_info):
        return None
    if node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE:
        return "collective" if is_collective(node.target) else "marked MUST_SAVE"
    if must_recompute(node):
        return None
    if must_be_in_forward(node):
        return "side effect"
    # Running it again would bind the same unbacked symbol twice.
    if node.meta.get("unbacked_bindings") and not is_sym_node(node):
        return "data-dependent shape"
    return None


class MustSave(Constraint):
    def prepare(self, joint: JointGraph) -> None:
        if joint.keeps_default_plan:
            return
        if config.unsafe_allow_optimization_of_collectives:
            return
        # The partitioner tags the collectives of one namespace only.
        for node in joint.graph.nodes:
            if is_collective(node.target) and not must_recompute(node):
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE

    def repair(self, joint: JointGraph, saved: SavedValues) -> None:
        if joint.keeps_default_plan:
            return
        node_info = joint.node_info
        backward = saved.pin(joint, lambda node: must_save_reason(node, node_info))
        # An op with several results is saved through its getitems, never as a tuple.
        saved.tensors[:] = [node for node in saved.tensors if not is_tuple(node)]
        # wait_tensor counts as impure, so a collective whose inputs happen to be saved
        # would outlive dead code elimination in the backward.
        for node in node_info.required_fw_nodes:
            unused = node not in backward.runs and node not in backward.reads
            if unused and must_save_reason(node, node_info) == "collective":
                node.meta["partitioner_tag"] = "must_be_in_forward"
