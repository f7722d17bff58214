"""What Inductor's fusion does to a plan's memory: foresee it, and keep it in bounds."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import partitioners
from torch._inductor.virtualized import V

from .plan_utils import is_tensor


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch.fx import Node

    from .peak_graph import Op, PeakGraph


aten, prims = torch.ops.aten, torch.ops.prims

_REDUCTIONS = (
    *(aten.amax, aten.any, aten.argmax, aten.max, aten.mean, aten.min, aten.std),
    *(aten.sum, aten.var, aten.var_mean, prims.sum, prims.var),
)
# Lowered to loops, though the min-cut does not list them as fusible.
_OTHER_LOOPS = (aten.cat, aten.constant_pad_nd, aten.embedding, prims.inductor_random)
_SCATTERS = (aten._unsafe_index_put, aten.index_put, aten.scatter_add)
# Inductor stores a result with several users if it reads more buffers than this, or,
# on the CPU, if it takes one of the costly ops. With one user it allows more reads.
_SHARED_READS, _MOST_READS = 4, 8
_COSTLY_ON_CPU = (aten.exp, aten.log, aten.sigmoid, aten.tanh)


def _inlined(ops: list[Op], loops: set[Node], pointwise: set[Node]) -> list[Op]:
    """The ``ops`` that Inductor would compute inside their users, and never store."""
    users: dict[int, list[Op]] = {}
    for op in ops:
        for buffer in op.inputs:
            users.setdefault(buffer, []).append(op)
    inlined = []
    reads_of: dict[int, set[int]] = {}
    costly: set[int] = set()
    for op in ops:
        if op.node not in pointwise:
            continue
        (buffer,), value = op.outputs, op.node.meta["val"]
        reads = set().union(*(reads_of.get(b, {b}) for b in op.inputs))
        is_costly = not costly.isdisjoint(op.inputs) or (
            partitioners.get_aten_target(op.node) in _COSTLY_ON_CPU
            and value.device.type == "cpu"
        )
        its_users = users.get(buffer, [])
        if len(its_users) > 1 and (is_costly or len(reads) > _SHARED_READS):
            continue
        if len(reads) <= _MOST_READS and all(u.node in loops for u in its_users):
            inlined.append(op)
            reads_of[buffer] = reads
            if is_costly:
                costly.add(buffer)
    return inlined


def mark_fused_ops(graph: PeakGraph) -> None:
    """Follow the main rules by which Inductor decides what to store.

    An inlined op allocates nothing, but keeps its inputs alive until its last user.
    """
    op_types = partitioners.get_default_op_list()

    loops, pointwise = set(), set()
    for op in graph.ops:
        node, target = op.node, partitioners.get_aten_target(op.node)
        if op_types.is_recomputable(node) or target in _OTHER_LOOPS:
            loops.add(node)
            if is_tensor(node) and target not in _REDUCTIONS:
                pointwise.add(node)
        op.is_loop = node in loops
        # Its lowering asks for a buffer, which only the fusion of kernels removes.
        op.fused_if_adjacent = target is prims.inductor_random
        op.in_place = node in pointwise or target in _SCATTERS
        # A matmul that is only added to something moves there, as an addmm.
        if target is aten.mm and len(node.users) == 1:
            op.fused_in_backward = next(iter(node.users)).target is aten.add.Tensor
    for op in _inlined([op for op in graph.ops if op.in_forward], loops, pointwise):
        op.fused_in_forward = True
    for op in _inlined(graph.ops, loops, pointwise):
        op.fused_in_backward = True


def fusion_headroom(graph: PeakGraph) -> int:
    """An allowance for the rules that are not followed: layout copies, kernel groups.

    Measured peaks pass the bare estimate by up to about two of the activations that
    every layer has. The third largest stands for those, since the largest two can be
    the logits.
    """
    read = {b for op in graph.ops if op.needs_tangents for b in op.inputs}
    made = (b for op in graph.ops if op.in_forward for b in op.outputs)
    sizes = sorted((graph.sizes[b] for b in made if b in read), reverse=True)
    return sizes[2] * 3 // 2 if len(sizes) > 2 else 0


def _pulls_extern_kernel_ahead(scheduler: Any, a: Any, b: Any) -> bool:
    first, second = sorted((a, b), key=lambda node: node.min_order)
    needed = map(scheduler.name_to_node.get, second.ancestors - first.ancestors)
    return any(
        node is not None and node.is_extern() and node.min_order > first.min_order
        for node in needed
    )


class _OrderKeepingChoices:
    """Inductor's choices, less the fusions that would pull a matmul ahead.

    Two layers' recomputation often reads one tensor, such as a rotary table. Fusing
    those two kernels drags the second layer's matmuls ahead of the first layer's
    backward, and then both layers are alive at once.
    """

    def __init__(self, choices: Any) -> None:
        self._choices = choices

    def __getattr__(self, name: str) -> Any:
        return getattr(self._choices, name)

    def can_fuse_horizontal(self, scheduler: Any, a: Any, b: Any, *args: Any) -> bool:
        allowed = self._choices.can_fuse_horizontal(scheduler, a, b, *args)
        return allowed and not _pulls_extern_kernel_ahead(scheduler, a, b)

    def can_fuse_vertical(self, scheduler: Any, a: Any, b: Any, *args: Any) -> bool:
        allowed = self._choices.can_fuse_vertical(scheduler, a, b, *args)
        return allowed and not _pulls_extern_kernel_ahead(scheduler, a, b)


def keeping_planned_order(bw_compiler: Callable[..., Any]) -> Callable[..., Any]:
    def compile_backward(*args: Any, **kwargs: Any) -> Any:
        # Other choices give other code, so they must not share a cache entry.
        tag = f"{torch.compiler.config.cache_key_tag} in planned order"
        with (
            torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
            V.set_choices_handler(_OrderKeepingChoices(V.choices)),
        ):
            return bw_compiler(*args, **kwargs)

    return compile_backward
