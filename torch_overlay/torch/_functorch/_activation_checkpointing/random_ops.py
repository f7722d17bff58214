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
from torch._functorch import config, partitioners
from torch.utils import _pytree as pytree
from torch.utils._ordered_set import OrderedSet
from torch.utils.checkpoint import CheckpointPolicy

from .plan_utils import (
    compiling_with_inductor,
    in_forward,
    RUNS_IN_FORWARD,
    save_results_of,
    subgraphs,
)


if TYPE_CHECKING:
    from torch.fx import Node


_CPU_STATE_BYTES, _PHILOX_STATE_BYTES = 5056, 16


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
    if not _has_tag(node.target) or _argument(node, "generator") is not None:
        return None
    results = pytree.tree_leaves(node.meta.get("val"))
    on_cpu = all(r.device.type == "cpu" for r in results if isinstance(r, torch.Tensor))
    state = _CPU_STATE_BYTES if on_cpu else _PHILOX_STATE_BYTES
    if partitioners.must_recompute(node):
        return state  # the user's checkpoint replays it, as it does by default
    if (
        compiling_with_inductor()
        or node.meta.get(RUNS_IN_FORWARD)
        or getattr(node.target, "namespace", None) != "aten"
        # A graph-safe replay draws from generators of its own, in the forward too.
        or (config.graphsafe_rng_functionalization and not on_cpu)
        or partitioners._size_of(node) <= state
    ):
        return None
    return state


def _forward_of(
    joint_graph: torch.fx.Graph, node_info: partitioners.NodeInfo, saved: list[Node]
) -> OrderedSet[Node]:
    """The forward runs what its outputs need, and what the saved values need."""
    forward = OrderedSet([*node_info.required_fw_nodes, *saved])
    for node in reversed(joint_graph.nodes):
        if node in forward:
            forward.update(node.all_input_nodes)
    return forward


def force_save_random_ops(
    joint_graph: torch.fx.Graph, node_info: partitioners.NodeInfo
) -> None:
    """Keep the ops that cannot be replayed out of the knapsack's hands."""
    # An op that only the backward reads could run in either pass. Moving it would
    # shift every later draw, so it stays where the default plan has it.
    if movable := list(filter(is_random, node_info.unclaimed_nodes)):
        default = partitioners.choose_saved_values_set(joint_graph, node_info, 1)
        forward = _forward_of(joint_graph, node_info, default)
        for node in movable:
            if node in forward:
                node.meta[RUNS_IN_FORWARD] = True
            else:
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    for node in (*node_info.required_fw_nodes, *movable):
        drawn = is_random(node) and in_forward(node, node_info)
        if drawn and replay_state_bytes(node) is None:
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
    forward = _forward_of(joint_graph, node_info, saved_values)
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
