"""The constraints as data, so that the planner can count the cost of their repairs."""

from dataclasses import dataclass

from torch.fx import Node
from torch.utils._ordered_set import OrderedSet

from ..graphs.joint import JointGraph
from .must_save import must_save_reason
from .random_ops import forward_draws
from .returned_tensors import editable_results
from .updated_inputs import unsavable_inputs


@dataclass
class Restrictions:
    # Ops whose results are saved if the backward needs them, each with the reason.
    pinned: dict[Node, str]
    # Random ops that may be replayed, each with the bytes of its generator state.
    replay_bytes: dict[Node, int]
    # Inputs that have to be copied if the backward reads them, each with the reason.
    copied_if_read: dict[Node, str]
    # Results that have to be copied if they are saved.
    copied_if_saved: OrderedSet[Node]


def restrictions_of(joint: JointGraph) -> Restrictions:
    reasons = {n: must_save_reason(n, joint.node_info) for n in joint.graph.nodes}
    pinned = {node: reason for node, reason in reasons.items() if reason}
    draws = forward_draws(joint)
    pinned.update((node, "random op") for node, size in draws.items() if size is None)
    replays = {node: size for node, size in draws.items() if size is not None}
    return Restrictions(
        pinned, replays, unsavable_inputs(joint), editable_results(joint)
    )
