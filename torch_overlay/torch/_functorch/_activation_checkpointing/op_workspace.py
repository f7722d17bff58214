"""Temporary memory that an ATen kernel takes beside its results.

These rules come from profiling single ops on the CPU. What cuDNN and cuBLAS take
depends on the algorithm that they pick at run time, and is not modelled.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import partitioners

from .plan_utils import is_tensor


if TYPE_CHECKING:
    from torch.fx import Node


aten = torch.ops.aten

_NEED_CONTIGUOUS_INPUTS = (
    aten._log_softmax,
    aten._log_softmax_backward_data,
    aten._safe_softmax,
    aten._softmax,
    aten._softmax_backward_data,
    aten.embedding_dense_backward,
    aten.native_group_norm,
    aten.native_group_norm_backward,
    aten.native_layer_norm,
    aten.native_layer_norm_backward,
)
_CPU_ATTENTION = (
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
)
# One temporary of the size of their first argument.
_COPY_FIRST_INPUT = (
    aten.native_batch_norm_backward,
    aten.native_dropout,
    aten.native_dropout_backward,
)


def concrete_value(node: Node) -> torch.Tensor:
    """The node's fake tensor, with size hints in place of symbols; adds no guard."""
    value = node.meta["val"]
    if value._has_symbolic_sizes_strides:
        return partitioners._remove_symbols_without_guarding(value, 4096)
    return value


def _is_channels_last(node: Node) -> bool:
    value = concrete_value(node)
    return value.dim() > 3 and value.stride(1) == 1 and not value.is_contiguous()


def _copies(nodes: list[Node]) -> int:
    strided = [node for node in nodes if not concrete_value(node).is_contiguous()]
    return sum(map(partitioners._size_of, strided))


def _blocked(image: torch.Tensor) -> int:
    """The bytes of a copy in oneDNN's layout, which pads the channels to 16."""
    padded = -(-image.size(1) // 16) * 16
    return image.size(0) * padded * image.shape[2:].numel() * image.element_size()


def _convolution(node: Node, tensors: list[Node], channels_last: bool) -> int:
    """oneDNN reorders each operand into a blocked layout, and the result back."""
    forward = node.target is aten.convolution.default
    output, image, weight = (node, *tensors[:2]) if forward else tensors[:3]
    weights = partitioners._size_of(weight)
    if channels_last or _is_channels_last(image) or _is_channels_last(weight):
        as_given = forward or channels_last or _is_channels_last(output)
        return weights + (0 if as_given else partitioners._size_of(output))
    copies = _copies(tensors[: 2 if forward else 3])
    inputs, outputs = _blocked(concrete_value(image)), _blocked(concrete_value(output))
    args: Any = node.args
    stride, _, _, transposed = args[3:7] if forward else args[4:8]
    if concrete_value(image).size(1) <= 3 and (forward or not args[10][0]):
        inputs = 0  # the first layer's kernel reads a few channels as they are
    if forward:
        padding = outputs - partitioners._size_of(output)
        return copies + max(inputs + weights + padding, outputs) + transposed * outputs
    strided = any(step != 1 for step in stride)
    return copies + inputs + weights + (max(inputs, outputs) if strided else outputs)


def workspace_bytes(node: Node, inductor: bool) -> int:
    op = getattr(node.target, "overloadpacket", None)
    tensors = [
        arg for arg in node.args if isinstance(arg, torch.fx.Node) and is_tensor(arg)
    ]
    if op is None or not tensors or tensors[0].meta["val"].layout != torch.strided:
        return 0
    on_cpu = tensors[0].meta["val"].device.type == "cpu"
    if on_cpu and op in (aten.convolution, aten.convolution_backward):
        # Inductor lays 2-d convolutions out channels last.
        flat = tensors[0].meta["val"].dim() == 4
        return _convolution(node, tensors, inductor and flat)
    if op in _CPU_ATTENTION:
        # Each thread holds two float32 blocks of scores.
        queries, keys = (concrete_value(t).size(-2) for t in (tensors[0], tensors[2]))
        rows = min(queries, 256 if queries >= 768 else 64)
        return torch.get_num_threads() * 8 * rows * min(keys, 512)
    if inductor:
        return 0
    if op in _NEED_CONTIGUOUS_INPUTS:
        mask = concrete_value(node).numel() if op is aten._safe_softmax else 0
        return _copies(tensors) + mask
    if op in (aten.mm, aten.addmm):
        # BLAS takes a matrix or its transpose, but not a broadcast one.
        return _copies([t for t in tensors[-2:] if 0 in concrete_value(t).stride()])
    if op is aten.mse_loss:
        return 2 * partitioners._size_of(tensors[0])
    if on_cpu and op in _COPY_FIRST_INPUT:
        return partitioners._size_of(tensors[0])
    if on_cpu and op in (aten.add, aten.sub, aten.mul, aten.div) and is_tensor(node):
        # The CPU kernels convert operands to the result's dtype first.
        dtype = node.meta["val"].dtype
        others = [t for t in tensors if t.meta["val"].dtype != dtype]
        return sum(concrete_value(t).numel() for t in others) * dtype.itemsize
    return 0
