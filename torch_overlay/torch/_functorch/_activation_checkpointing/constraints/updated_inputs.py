"""Keep the backward from reading an input that the forward overwrites.

In the joint graph an input always stands for its old contents. But saving an input
saves a reference, and by the time of the backward the forward's update has landed in
that very tensor. This happens to BatchNorm statistics, moving averages and queues.

The backward may not recompute from two other kinds of input. One that the backward
updates, as fp8 delayed scaling does, has changed by the time of a second backward. And
autograd refuses to save one that was made in inference mode.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch._functorch import config
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import is_sym_node
from torch.utils import _pytree as pytree
from torch.utils._ordered_set import OrderedSet
from torch.utils.checkpoint import CheckpointPolicy

from ..graphs.joint import JointGraph, trace_backward
from ..graphs.nodes import base_of, is_tensor, on_copy, view_source
from ..graphs.partitioner import must_recompute, size_of
from .base import Constraint, SavedValues


aten = torch.ops.aten

_UPDATED_BY_BACKWARD = "input that the backward updates"
# The indices of the arguments that were made in inference mode, while a graph compiles.
_inference_inputs: ContextVar[Sequence[int]] = ContextVar("inference", default=())


@contextlib.contextmanager
def noting_inference_inputs(args: Sequence[object]) -> Iterator[None]:
    """Record which ``args`` are inference tensors, which fake tensors do not show.

    The AOTAutograd cache key does not show it either, so such a graph skips the cache.
    """
    inputs = enumerate(args if torch.is_grad_enabled() else ())
    found = [i for i, x in inputs if type(x) is torch.Tensor and x.is_inference()]
    caches = ("enable_autograd_cache", "enable_remote_autograd_cache") if found else ()
    token = _inference_inputs.set(found)
    try:
        with config.patch(dict.fromkeys(caches, False)):
            yield
    finally:
        _inference_inputs.reset(token)


def _whole(descriptor: Any) -> Any:
    """The descriptor of a tensor subclass, given that of one of its parts."""
    while hasattr(descriptor, "attr"):
        descriptor = descriptor.base
    return descriptor


def _written(node: Node) -> Any:
    """The tensor whose contents ``node`` replaces, as ``copy_`` and ``set_`` do."""
    op = node.target
    if isinstance(op, torch._ops.OpOverload) and op.namespace == "aten":
        return node.args[0] if op._schema.is_mutable else None
    return None


def unsavable_inputs(joint: JointGraph) -> dict[Node, str]:
    """The inputs that the backward may not recompute from, each with the reason."""
    joint_graph, node_info = joint.graph, joint.node_info
    forward = (n for n in joint_graph.nodes if not node_info.is_required_bw(n))
    written = list(filter(None, map(_written, forward)))
    descriptors = joint_graph.find_nodes(op="output")[0].meta.get("desc", [])
    in_epilogue = [
        descriptor.mutated_input
        for descriptor in map(_whole, pytree.tree_leaves(descriptors))
        if hasattr(descriptor, "mutated_input")
    ]
    from_inference = _inference_inputs.get()
    reasons = dict.fromkeys(_updated_by_backward(joint), _UPDATED_BY_BACKWARD)
    for node in filter(is_tensor, node_info.inputs):
        if node in written or _whole(node.meta.get("desc")) in in_epilogue:
            reasons[node] = "updated input"
        elif getattr(node.meta.get("desc"), "idx", None) in from_inference:
            reasons[node] = "inference tensor"
    return reasons


def _updated_by_backward(joint: JointGraph) -> list[Node]:
    written = map(_written, joint.node_info.required_bw_nodes)
    return [node for node in written if node and node.op == "placeholder"]


def _is_from_backward(node: Node, joint: JointGraph) -> bool:
    """Whether eager runs ``node`` in the backward, even if it needs no gradient."""
    info = joint.node_info
    if info.is_required_fw(node):
        return False
    tag = node.meta.get("partitioner_tag")
    if tag == "is_backward" or info.is_required_bw(node):
        return True
    # The ops that compute an update carry no tag.
    return tag is None and _feeds_an_update(node)


def _feeds_an_update(node: Node) -> bool:
    untagged = (user for user in node.users if not user.meta.get("partitioner_tag"))
    return any(map(_written, node.users)) or any(map(_feeds_an_update, untagged))


def _reads(user: Node, value: Node) -> bool:
    return _written(user) is not value or value in user.args[1:]


def _snapshot(source: Node, aliases: list[Node], readers: Iterable[Node]) -> Node:
    """Clone ``source``, and make the ``readers`` of its ``aliases`` use the clone."""
    graph = source.graph
    last_input = graph.find_nodes(op="placeholder")[-1]
    with graph.inserting_after(last_input if source.op == "placeholder" else source):
        copy = graph.call_function(aten.clone.default, (source,))
    copy.meta["val"] = source.meta["val"].detach().clone()
    copies = {source: copy}
    for reader in sorted(readers):
        with graph.inserting_before(reader):
            for alias in filter(aliases.__contains__, reader.all_input_nodes):
                reader.replace_input_with(alias, on_copy(alias, copies))
    return copy


def _aliases(joint_graph: Graph, inputs: dict[Node, str]) -> dict[Node, list[Node]]:
    """Map each tensor that may need a copy to a list of itself and its views."""
    bases = {node: node for node in inputs}
    for node in joint_graph.nodes:
        if (source := view_source(node)) in bases:
            # as_strided addresses the storage, which a copy lays out differently.
            is_base = node.target is aten.as_strided.default
            bases[node] = node if is_base else bases[source]
    aliases: dict[Node, list[Node]] = {}
    for node, base in bases.items():
        aliases.setdefault(base, []).append(node)
    return aliases


def _stop_reading(
    joint: JointGraph, saved: SavedValues, base: Node, aliases: list[Node], why: str
) -> None:
    """Save what was computed from ``base``, or a copy of it if that is smaller."""
    node_info = joint.node_info
    # Views are free to recompute, so save ``base`` in place of any of its views.
    tensors = [*(node for node in saved.tensors if node not in aliases), base]

    def readers_in(runs: OrderedSet[Node]) -> dict[Node, str]:
        return {
            user: why
            for alias in aliases
            for user in alias.users
            if user in runs and user not in aliases and _reads(user, alias)
            # The backward's own update has to start from the latest contents.
            if why != _UPDATED_BY_BACKWARD or not _is_from_backward(user, joint)
        }

    def forward_scalar(node: Node) -> str | None:
        return why if is_sym_node(node) and not node_info.is_required_bw(node) else None

    if not readers_in(trace_backward(node_info, tensors + saved.scalars).runs):
        return
    saved.tensors[:] = tensors
    # Scalars, such as those of item(), are saved for free, and that may be enough.
    runs = saved.pin(joint, forward_scalar).runs
    if not (readers := readers_in(runs)):
        return
    savable = all(
        node_info.is_required_fw(node) and not must_recompute(node) for node in readers
    )
    if savable and sum(map(size_of, readers)) <= size_of(base):
        saved.pin(joint, readers.get)
    else:
        saved.add(_snapshot(base, aliases, readers), why)


class UpdatedInputs(Constraint):
    def prepare(self, joint: JointGraph) -> None:
        # The min-cut could move the backward's update into the forward.
        stack, info = _updated_by_backward(joint), joint.node_info
        while stack:
            for user in stack.pop().users:
                movable = not (info.is_required_bw(user) or must_recompute(user))
                if movable and _is_from_backward(user, joint):
                    user.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
                    stack.append(user)

    def repair(self, joint: JointGraph, saved: SavedValues) -> None:
        # The budget counts every input as saved, so a copy in its place adds nothing.
        if not (inputs := unsavable_inputs(joint)):
            return
        runs, reads = trace_backward(joint.node_info, saved.nodes())
        for base, aliases in reversed(_aliases(joint.graph, inputs).items()):
            if any(node in reads or node in runs for node in aliases):
                _stop_reading(joint, saved, base, aliases, inputs[base_of(base)])
