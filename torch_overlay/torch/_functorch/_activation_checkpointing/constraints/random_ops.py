"""Give a random op in the backward the numbers that it drew in the forward.

There are two ways, and neither suits every op. Saving the results is always right,
but a dropout mask is as large as the activation, which defeats the budget. Replaying
from the saved generator state is small, but restores only the default generator, and
under Inductor it changes the forward's own numbers: a wrapped op loses its lowering
and its layout constraints. Inductor reduces most random ops to tiny seeds anyway.
"""

import operator
from typing import Any

import torch
from torch._functorch import config
from torch.fx import Node
from torch.utils import _pytree as pytree
from torch.utils._ordered_set import OrderedSet
from torch.utils.checkpoint import CheckpointPolicy

from ..graphs.joint import in_forward, JointGraph, RUNS_IN_FORWARD
from ..graphs.nodes import subgraphs
from ..graphs.partitioner import must_recompute, size_of
from .base import Constraint, SavedValues


# The size of a generator's state: a Mersenne twister, or a Philox seed and offset.
_CPU_STATE_BYTES, _PHILOX_STATE_BYTES = 5056, 16
# On any other device, such as MPS, ``run_and_save_rng_state`` raises.
_DEVICES_THAT_REPLAY = {"cpu", "cuda", "hpu", "xpu"}


def _has_tag(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def _argument(target: Any, args: Any, kwargs: Any, name: str) -> Any:
    for index, argument in enumerate(target._schema.arguments):
        if argument.name == name:
            if index < len(args):
                return args[index]
            return kwargs.get(name, argument.default_value)
    return None


def _draws(target: Any, args: Any, kwargs: Any) -> bool:
    if not isinstance(target, torch._ops.OpOverload):
        return False
    # Attention carries the tag even with dropout off, and a custom op seldom has it.
    if (rate := _argument(target, args, kwargs, "dropout_p")) is not None:
        return rate != 0
    return _has_tag(target)


def is_random(node: Node) -> bool:
    """Whether ``node`` draws random numbers, itself or in an op or graph it wraps."""
    if not isinstance(node.target, torch._ops.HigherOrderOperator):
        return _draws(node.target, node.args, node.kwargs)
    return any(
        _draws(wrapped, node.args[index + 1 :], node.kwargs)
        for index, wrapped in enumerate(node.args)
    ) or any(is_random(inner) for graph in subgraphs(node) for inner in graph.nodes)


def _devices(node: Node) -> set[str]:
    results = pytree.tree_leaves(node.meta.get("val"))
    return {r.device.type for r in results if isinstance(r, torch.Tensor)}


def replay_state_bytes(node: Node, inductor: bool) -> int | None:
    """The bytes of state to replay this op, or None if its results must be saved."""
    if not _has_tag(node.target) or _devices(node) - _DEVICES_THAT_REPLAY:
        return None
    if _argument(node.target, node.args, node.kwargs, "generator") is not None:
        return None
    on_cpu = _devices(node) <= {"cpu"}
    state = _CPU_STATE_BYTES if on_cpu else _PHILOX_STATE_BYTES
    if must_recompute(node):
        return state  # the user's checkpoint replays it, as it does by default
    if (
        inductor
        or node.meta.get(RUNS_IN_FORWARD)
        or getattr(node.target, "namespace", None) != "aten"
        # A graph-safe replay draws from generators of its own, in the forward too.
        or (config.graphsafe_rng_functionalization and not on_cpu)
        or size_of(node) <= state
    ):
        return None
    return state


def _forward_of(joint: JointGraph, saved: list[Node]) -> OrderedSet[Node]:
    """The ops that the forward runs: those that its outputs or ``saved`` need."""
    forward = OrderedSet([*joint.node_info.required_fw_nodes, *saved])
    for node in reversed(joint.graph.nodes):
        if node in forward:
            forward.update(node.all_input_nodes)
    return forward


def forward_draws(joint: JointGraph) -> dict[Node, int | None]:
    """The forward's random ops, each with its ``replay_state_bytes``."""
    return {
        node: replay_state_bytes(node, joint.inductor)
        for node in joint.graph.nodes
        if in_forward(node, joint.node_info) and is_random(node)
    }


class RandomOps(Constraint):
    def prepare(self, joint: JointGraph) -> None:
        if joint.keeps_default_plan:
            return
        # A checkpoint has every op with the tag replayed, even one that draws nothing.
        for node in filter(must_recompute, joint.graph.nodes):
            if _has_tag(node.target) and _devices(node) - _DEVICES_THAT_REPLAY:
                results = (u for u in node.users if u.target is operator.getitem)
                for part in (node, *results):
                    part.meta.pop("recompute", None)
        # An op that only the backward reads could run in either pass. Moving it would
        # shift every later draw, so it stays where the default plan has it.
        if movable := list(filter(is_random, joint.node_info.unclaimed_nodes)):
            forward = _forward_of(joint, joint.default_plan())
            for node in movable:
                if node in forward:
                    node.meta[RUNS_IN_FORWARD] = True
                else:
                    node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        # Keep the knapsack from recomputing an op that cannot be replayed.
        for node, state_bytes in forward_draws(joint).items():
            if state_bytes is None:
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE

    def repair(self, joint: JointGraph, saved: SavedValues) -> None:
        """Pin each random op, or tag it for ``functionalize_rng_ops`` to replay."""
        random = list(filter(is_random, joint.graph.nodes))
        if not random:
            return
        forward = _forward_of(joint, saved.tensors)
        random = [node for node in random if node in forward]
        pinned = {
            node: "random op"
            for node in random
            if replay_state_bytes(node, joint.inductor) is None
        }
        backward = saved.pin(joint, pinned.get)
        for node in random:
            if node in pinned:
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            elif node in backward.runs:
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
                saved.replays_random_ops = True
