"""What it costs to run a forward op a second time."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch.fx.node import map_arg
from torch.utils.flop_counter import flop_registry

from ..graphs.nodes import is_tensor, subgraphs
from ..graphs.partitioner import concrete_value, configured_runtime


if TYPE_CHECKING:
    from torch.fx import Node


_FLOPS_PER_BYTE = 2**-10


def op_flops(node: Node) -> int:
    """The op's FLOPs; 0 if it has no formula, as for all but matmul-like ops."""

    def value(arg: Node) -> Any:
        return concrete_value(arg) if is_tensor(arg) else arg.meta.get("val")

    if formula := flop_registry.get(getattr(node.target, "overloadpacket", None)):
        args, kwargs = map_arg((node.args, node.kwargs), value)
        return int(formula(*args, **kwargs, out_val=value(node)))
    # The registry knows CUDA's attention kernels, but not every device's.
    operands = [
        a for a in node.args[:3] if isinstance(a, torch.fx.Node) and is_tensor(a)
    ]
    if "attention" in str(node.target) and len(operands) == 3:
        query, key, values = map(concrete_value, operands)
        if min(query.dim(), key.dim(), values.dim()) >= 3:
            rows = query.shape[:-1].numel()
            return 2 * rows * key.size(-2) * (query.size(-1) + values.size(-1))
    return sum(op_flops(inner) for graph in subgraphs(node) for inner in graph.nodes)


def op_cost(node: Node, flops: int, bytes_moved: int, estimator: object) -> float:
    """FLOPs, or else memory traffic; any other configured estimator is used as it is.

    Traffic is priced far below what hardware charges, since a compiler fuses most of
    it away. Its job is to rank the plans that redo the same matmuls.
    """
    if estimator == "flops":
        return flops or bytes_moved * _FLOPS_PER_BYTE
    return configured_runtime(node)
