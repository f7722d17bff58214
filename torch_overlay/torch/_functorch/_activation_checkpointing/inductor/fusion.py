"""Predict which results Inductor stores, and which it computes inside their users.

The prediction only ranks plans. ``schedule`` checks the chosen one by lowering it.
"""

import torch
from torch._functorch.partitioners import get_aten_target, get_default_op_list
from torch.fx import Node

from ..graphs.nodes import is_tensor
from ..memory_model.graph import BufferId, Fusion, MemoryGraph, OpId, Phase


aten, prims = torch.ops.aten, torch.ops.prims

_REDUCTIONS = (
    *(aten.amax, aten.any, aten.argmax, aten.max, aten.mean, aten.min, aten.std),
    *(aten.sum, aten.var, aten.var_mean, prims.sum, prims.var),
)
# Lowered to loops, though the min-cut does not list them as fusible.
_OTHER_LOOPS = (aten.cat, aten.constant_pad_nd, aten.embedding, prims.inductor_random)
_SCATTERS = (
    *(aten._unsafe_index_put, aten._unsafe_masked_index_put_accumulate),
    *(aten.index_put, aten.scatter_add),
)
# Inductor stores a result with several users if it reads more than _SHARED_READS
# buffers or, on the CPU, uses a costly op. It stores any that passes _MOST_READS.
_SHARED_READS, _MOST_READS = 4, 8
_COSTLY_ON_CPU = (aten.exp, aten.log, aten.sigmoid, aten.tanh)


def is_running_sum(node: Node) -> bool:
    """Whether it adds two tensors of its own size, and is added to in its turn."""
    if node.target is not aten.add.Tensor or len(node.users) < 2:
        return False
    terms = [arg for arg in node.all_input_nodes if is_tensor(arg)]
    shapes = {str(term.meta["val"].shape) for term in (node, *terms)}
    is_continued = any(user.target is aten.add.Tensor for user in node.users)
    return len(terms) == 2 and len(shapes) == 1 and is_continued


class _Rules:
    """The main rules by which Inductor decides what to store.

    An inlined op allocates nothing, but keeps its inputs alive until its last user.
    """

    def __init__(self, graph: MemoryGraph, op_nodes: list[Node]) -> None:
        self.ops, self.nodes = graph.ops, op_nodes
        op_types = get_default_op_list()
        self.loops = {
            OpId(index)
            for index, node in enumerate(op_nodes)
            if op_types.is_recomputable(node) or get_aten_target(node) in _OTHER_LOOPS
        }
        self.pointwise = {
            index
            for index in self.loops
            if is_tensor(op_nodes[index])
            and get_aten_target(op_nodes[index]) not in _REDUCTIONS
        }

    def inlined(self, ops: list[OpId]) -> set[OpId]:
        """Those of ``ops`` that would be computed inside their users among ``ops``."""
        users: dict[BufferId, list[OpId]] = {}
        for index in ops:
            for buffer in self.ops[index].inputs:
                users.setdefault(buffer, []).append(index)
        inlined = set()
        reads_of: dict[BufferId, set[BufferId]] = {}
        costly: set[BufferId] = set()
        for index in filter(self.pointwise.__contains__, ops):
            op, node = self.ops[index], self.nodes[index]
            (buffer,) = op.outputs
            reads = set().union(*(reads_of.get(b, {b}) for b in op.inputs))
            is_costly = not costly.isdisjoint(op.inputs) or (
                get_aten_target(node) in _COSTLY_ON_CPU
                and node.meta["val"].device.type == "cpu"
            )
            its_users = users.get(buffer, [])
            is_stored = is_costly or len(reads) > _SHARED_READS or is_running_sum(node)
            if len(its_users) > 1 and is_stored:
                continue
            if len(reads) <= _MOST_READS and self.loops.issuperset(its_users):
                inlined.add(index)
                reads_of[buffer] = reads
                if is_costly:
                    costly.add(buffer)
        return inlined


def predict_fusion(graph: MemoryGraph, op_nodes: list[Node]) -> list[Fusion]:
    """What Inductor does with each op of ``graph``."""
    rules = _Rules(graph, op_nodes)
    in_forward = rules.inlined(graph.ops_in(Phase.FORWARD))
    in_backward = rules.inlined(graph.ops_in(*Phase))
    return [
        Fusion(
            inlined_in_forward=index in in_forward,
            inlined_in_backward=index in in_backward,
            # A random op is lowered to a buffer, which only fusing kernels can remove.
            only_if_adjacent=get_aten_target(node) is prims.inductor_random,
            is_loop=index in rules.loops,
            in_place=index in rules.pointwise or get_aten_target(node) in _SCATTERS,
        )
        for index, node in enumerate(op_nodes)
    ]
