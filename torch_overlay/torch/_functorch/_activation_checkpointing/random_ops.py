"""Give a random op in the backward the numbers that it drew in the forward.

There are two ways, and neither suits every op. Saving the results is always right,
but a dropout mask is as large as the activation, which defeats the budget. Replaying
from the saved generator state is small, but restores only the default generator, and
under Inductor it changes the forward's own numbers: a wrapped op loses its lowering
and its layout constraints. There, most random ops come down to tiny seeds anyway.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import partitioners
from torch.utils import _pytree as pytree
from torch.utils._ordered_set import OrderedSet
from torch.utils.checkpoint import CheckpointPolicy

from .plan_utils import compiling_with_inductor, save_results_of, subgraphs


if TYPE_CHECKING:
    from torch.fx import Node


# The size of the generator state, for the devices that can replay from one.
_STATE_BYTES = {"cpu": 5056, "cuda": 16, "xpu": 16}


def _has_tag(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def _argument(node: Node, name: str) -> Any:
    target: Any = node.target
    for index, argument in enumerate(target._schema.arguments):
        if argument.name == name:
            if index < len(node.args):
                return node.args[index]
            return node.kwargs.get(name, argument.default_value)
    return None


def is_random(node: Node) -> bool:
    """Whether ``node`` draws random numbers, itself or in an op or graph it wraps."""
    if _has_tag(node.target):
        # Attention carries the tag even with dropout off.
        return _argument(node, "dropout_p") != 0
    if not isinstance(node.target, torch._ops.HigherOrderOperator):
        return False
    return any(map(_has_tag, node.args)) or any(
        is_random(inner) for graph in subgraphs(node) for inner in graph.nodes
    )


def replay_state_bytes(node: Node) -> int | None:
    """What a replay of this random op keeps; None if it must be saved instead."""
    if getattr(node.target, "namespace", None) != "aten":
        return None
    if _argument(node, "generator") is not None:
        return None
    results = pytree.tree_leaves(node.meta.get("val"))
    device = next((r.device for r in results if isinstance(r, torch.Tensor)), None)
    state = _STATE_BYTES.get(device.type) if device else None
    if partitioners.must_recompute(node) or state is None:
        return state
    if compiling_with_inductor() or partitioners._size_of(node) <= state:
        return None
    return state


def force_save_random_ops(node_info: partitioners.NodeInfo) -> None:
    """Keep the ops that cannot be replayed out of the knapsack's hands."""
    for node in node_info.required_fw_nodes:
        if is_random(node) and replay_state_bytes(node) is None:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def save_or_replay_random_ops(
    joint_graph: torch.fx.Graph,
    node_info: partitioners.NodeInfo,
    saved_values: list[Node],
    saved_sym_nodes: list[Node],
) -> bool:
    """Extend the saved lists and tag ops for ``functionalize_rng_ops``; True if any."""
    random = [node for node in joint_graph.nodes if is_random(node)]
    if not random:
        return False
    # The forward also runs whatever a saved value depends on.
    forward = OrderedSet([*node_info.required_fw_nodes, *saved_values])
    for node in reversed(joint_graph.nodes):
        if node in forward:
            forward.update(node.all_input_nodes)
    random = [node for node in random if node in forward]
    pinned = OrderedSet(node for node in random if replay_state_bytes(node) is None)
    backward = save_results_of(
        pinned.__contains__, node_info, saved_values, saved_sym_nodes
    )
    replayed = [node for node in random if node in backward.runs and node not in pinned]
    for node in pinned:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for node in replayed:
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    return bool(replayed)
