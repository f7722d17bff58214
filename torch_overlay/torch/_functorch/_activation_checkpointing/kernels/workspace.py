"""The workspace that a kernel takes beside its operands and its results.

It is measured, since it depends on the device, the library, the dtype and the layout.
A call that is too large to run is measured at two smaller sizes and extrapolated. A
custom op is never resized, since its other arguments may depend on the shapes. A rule
of thumb is used only for a call that cannot be probed at all.
"""

import math
from typing import Any

import torch

from ..graphs.nodes import is_collective
from ..graphs.sizes import TensorSpec
from .calls import KernelCall
from .costs import call_flops
from .probe import can_probe, probe_memory, Usage


# A CPU runs a call of this many bytes and FLOPs in about a tenth of a second. A larger
# call is shrunk to a quarter of that, since it is then probed at two sizes.
_CPU_BYTES, _CPU_FLOPS = 2**27, 2**33
# An integer up to this is more likely a filter's width or a ``dim`` than a length.
_SMALL = 8

# By the call and the number of CPU threads. All graphs share this cache.
_measured: dict[tuple[KernelCall, int], Usage | None] = {}


def _by_rule(call: KernelCall) -> Usage:
    name, operands = str(call.target), call.operands()
    if "attention_backward" in name and call.is_builtin():
        # The kernel sums the query's gradient in float32. With grouped queries, it
        # also makes the key's and the value's gradients for every query head.
        query, key = operands[1:3]
        grouped = math.prod(key.shape[1:3]) < math.prod(query.shape[1:3])
        rows = math.prod(query.shape[:-1])
        sums = 4 * rows * (query.shape[-1] + 1)
        return Usage(sums + (2 * query.nbytes if grouped else 0))
    if call.is_builtin() or is_collective(call.target):
        return Usage(0)
    return Usage(sum(spec.nbytes for spec in call.outputs()))


def _resized(spec: TensorSpec, shape: tuple[int, ...]) -> TensorSpec:
    """A tensor of another shape, with its dimensions in the same order in memory."""
    stride, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda d: (spec.stride[d], -d)):
        if spec.stride[dim]:
            stride[dim], step = step, step * shape[dim]
    return spec._replace(shape=shape, stride=tuple(stride))


def _halved(call: KernelCall) -> KernelCall | None:
    """The call with one length halved wherever it occurs: the batch, or the longest."""
    shapes = [spec.shape for spec in call.operands() + call.outputs() if spec.shape]
    length = max((size for shape in shapes for size in shape), default=0)
    if length <= _SMALL or not call.is_builtin():
        return None
    if len(shapes[0]) > 2 and shapes[0][0] > _SMALL:
        length = shapes[0][0]

    def halve(value: Any) -> Any:
        if isinstance(value, TensorSpec):
            return _resized(value, tuple(map(halve, value.shape)))
        return length // 2 if type(value) is int and value == length else value

    return call.map(halve)


def _measure(call: KernelCall) -> Usage | None:
    key = call, torch.get_num_threads()
    if key not in _measured:
        _measured[key] = probe_memory(call)
    return _measured[key]


def _probe_bytes(call: KernelCall) -> int:
    return sum(spec.storage_bytes for spec in call.operands() + call.outputs())


def _is_within(call: KernelCall, room: float, share: float = 1) -> bool:
    if call.device().type == "cpu" and call.is_builtin():
        if call_flops(call) > _CPU_FLOPS * share:
            return False
        room = min(room, _CPU_BYTES)
    return _probe_bytes(call) <= room * share


def _extrapolated(call: KernelCall, room: float) -> Usage | None:
    small = _halved(call)
    while small is not None and not _is_within(small, room, share=0.25):
        small = _halved(small)
    if small is None or (smaller := _halved(small)) is None:
        return None
    high, low = _measure(small), _measure(smaller)
    if high is None or low is None:
        return None
    step = max(small.traffic() - smaller.traffic(), 1)
    steps = (call.traffic() - small.traffic()) / step
    return Usage(*(a + math.ceil(max(a - b, 0) * steps) for a, b in zip(high, low)))


def kernel_usage(call: KernelCall, room: float = math.inf) -> Usage:
    """``room`` is the most bytes that a probe may take."""
    if not can_probe(call):
        return _by_rule(call)
    size = _probe_bytes(call)
    if size <= room / 4 and _is_within(call, room) and (usage := _measure(call)):
        return usage
    # The workspace has to fit too, and may be several times the operands.
    estimate = _extrapolated(call, min(room, size)) or _by_rule(call)
    fits = _is_within(call, room - estimate.workspace - estimate.surplus)
    return (fits and _measure(call)) or estimate
