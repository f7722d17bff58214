"""Temporary memory that an ATen kernel takes beside its results.

These rules come from profiling single ops on the CPU. What cuDNN and cuBLAS take
depends on the algorithm that they pick at run time, and is not modelled.
"""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

import torch
from torch.fx.node import map_arg

from ..graphs.nodes import is_tensor
from ..graphs.partitioner import concrete_value, size_of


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
# How many temporaries of the size of their first argument these take on the CPU.
_TEMPORARIES = {
    aten.binary_cross_entropy: 1,
    aten.binary_cross_entropy_with_logits: 2,
    aten.huber_loss: 1,
    aten.logsumexp: 1,
    aten.mse_loss: 2,
    aten.native_batch_norm_backward: 1,
    aten.native_dropout: 1,
    aten.native_dropout_backward: 1,
    aten.smooth_l1_loss: 2,
    aten.soft_margin_loss: 1,
    aten.soft_margin_loss_backward: 2,
}
# Their CPU kernels convert operands to the result's dtype first.
_CONVERT_INPUTS = (
    *(aten.add, aten.sub, aten.mul, aten.div, aten.maximum, aten.minimum),
    *(aten.sum, aten.cumsum),
)


def _is_channels_last(node: Node) -> bool:
    value = concrete_value(node)
    return value.dim() > 3 and value.stride(1) == 1 and not value.is_contiguous()


def _copies(nodes: list[Node]) -> int:
    strided = [node for node in nodes if not concrete_value(node).is_contiguous()]
    return sum(map(size_of, strided))


def _blocked(image: torch.Tensor) -> int:
    """The bytes of a copy in oneDNN's layout, which pads the channels to 16."""
    padded = -(-image.size(1) // 16) * 16
    return image.size(0) * padded * image.shape[2:].numel() * image.element_size()


def _unfolded(
    operands: list[torch.Tensor], options: Any, kernel: str, forward: bool
) -> int:
    """ATen's own convolutions copy every patch of the image into a matrix."""
    output, image, weight = operands
    stride, padding, _, transposed, _, groups = options
    patches = (image if transposed else output).shape[2:].numel()
    columns = patches * weight.shape[1:].numel() * image.element_size()
    if weight.shape[2:].numel() == 1 and set(stride) == {1} and not any(padding):
        columns = 0
    if kernel in ("Slow2d", "Slow3d") or (forward and kernel == "SlowTranspose2d"):
        columns *= image.size(0)  # the others take one sample at a time
    # Groups are cut out, run one by one, and joined.
    parts = (image.numel() + output.numel()) * image.element_size()
    return columns + (parts if groups > 1 else 0)


def _convolution(node: Node, tensors: list[Node], channels_last: bool) -> int:
    forward = node.target is aten.convolution.default
    output, image, weight = (node, *tensors[:2]) if forward else tensors[:3]
    args: Any = node.args
    options: Any = map_arg(
        args[3:9] if forward else args[4:10], lambda n: n.meta["val"].node.hint or 0
    )
    operands = list(map(concrete_value, (output, image, weight)))
    with image.meta["val"].fake_mode:
        kernel = torch._C._select_conv_backend(*operands[1:], None, *options).name
    if kernel.startswith("Slow"):
        copies = 0 if channels_last else _copies(tensors[: 2 if forward else 3])
        return copies + _unfolded(operands, options, kernel, forward)

    # oneDNN reorders each operand into a blocked layout, and the result back.
    weights = size_of(weight)
    if channels_last or _is_channels_last(image) or _is_channels_last(weight):
        as_given = forward or channels_last or _is_channels_last(output)
        return weights + (0 if as_given else size_of(output))
    copies = _copies(tensors[: 2 if forward else 3])
    inputs, outputs = _blocked(concrete_value(image)), _blocked(concrete_value(output))
    stride, _, _, transposed = options[:4]
    if concrete_value(image).size(1) <= 3 and (forward or not args[10][0]):
        inputs = 0  # the first layer's kernel reads a few channels as they are
    if forward:
        padding = outputs - size_of(output)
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
    if on_cpu and op in _TEMPORARIES:
        return _TEMPORARIES[op] * size_of(tensors[0])
    if on_cpu and op in _CONVERT_INPUTS and is_tensor(node):
        dtype = node.meta["val"].dtype
        others = [t for t in tensors if t.meta["val"].dtype != dtype]
        return sum(concrete_value(t).numel() for t in others) * dtype.itemsize
    return 0
