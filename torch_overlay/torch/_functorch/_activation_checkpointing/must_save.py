"""Keep a memory budget from recomputing what has to run only once.

The min-cut honours ``MUST_SAVE``, which also marks collectives and effectful ops. But
a budget of 0 returns before any min-cut, and the min-cut skips the tag on ``getitem``
and on views. Checking the finished plan covers every route and every solver.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch._functorch import partitioners
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.utils.checkpoint import CheckpointPolicy

from .plan_utils import in_forward, save_results_of


if TYPE_CHECKING:
    from torch.fx import Node


def must_save_reason(node: Node, node_info: partitioners.NodeInfo) -> str | None:
    """Why the backward may not run this forward op again, if it may not."""
    if node.op != "call_function" or not in_forward(node, node_info):
        return None
    if node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE:
        namespace = getattr(node.target, "namespace", None)
        return "collective" if namespace == "_c10d_functional" else "marked MUST_SAVE"
    if partitioners.must_recompute(node):
        return None
    if partitioners._must_be_in_forward(node):
        return "side effect"
    # Running it again would bind the same unbacked symbol twice.
    if node.meta.get("unbacked_bindings") and not is_sym_node(node):
        return "data-dependent shape"
    return None


def save_what_must_not_be_redone(
    node_info: partitioners.NodeInfo,
    saved_values: list[Node],
    saved_sym_nodes: list[Node],
) -> None:
    def pinned(node: Node) -> bool:
        return must_save_reason(node, node_info) is not None

    backward = save_results_of(pinned, node_info, saved_values, saved_sym_nodes)
    # An op with several results is saved through its getitems, never as a tuple.
    saved_values[:] = [
        node
        for node in saved_values
        if not isinstance(node.meta.get("val"), (tuple, list))
    ]
    # wait_tensor counts as impure, so a collective whose inputs happen to be saved
    # would outlive dead code elimination in the backward.
    for node in node_info.required_fw_nodes:
        unused = node not in backward.runs and node not in backward.reads
        if unused and must_save_reason(node, node_info) == "collective":
            node.meta["partitioner_tag"] = "must_be_in_forward"
