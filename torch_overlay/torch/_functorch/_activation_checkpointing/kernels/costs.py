"""Estimate an op's time from its shapes. Nothing is timed, so plans are repeatable."""

import contextlib
import functools
import math
import re
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.utils.flop_counter import flop_registry

from ..graphs.nodes import subgraphs
from ..graphs.sizes import Sizes, TensorSpec
from .calls import KernelCall


class _Rates(NamedTuple):
    flops: float  # per second, in 32-bit matmuls
    half_flops: float  # per second, in 16-bit matmuls
    traffic: float  # bytes per second
    launch: float  # seconds per kernel
    # Elements per second, for the kinds of op that are slow even when they are fused.
    transcendental: float
    gathered: float
    random: float
    # Infinite on a CPU, where Inductor stores a dropout mask no faster than it draws
    # the mask again, so that recomputing one costs nothing extra.
    fused_random: float


# Only the ratios among a device's rates affect a plan. _CPU is one core of a server.
# _ACCELERATOR is about 60% of the rates on an H100's data sheet.
_CPU = _Rates(70e9, 70e9, 16e9, 4e-6, 1e9, 0.5e9, 0.08e9, math.inf)
_ACCELERATOR = _Rates(40e12, 600e12, 2e12, 4e-6, 2e12, 1e12, 0.4e12, 0.4e12)
# An op that is fused into its user reads and writes no memory, but still computes. It
# is priced at this fraction of the time that writing its result would take.
_FUSED_SHARE = 0.1
_TRANSCENDENTAL = re.compile(
    r"\.(exp|expm1|log|log1p|sin|cos|erf|tanh|sigmoid)\.|softmax|softplus|[gs][ei]lu|mish"
)
_GATHERING = re.compile(r"\.(_unsafe_index|gather)\.|upsample|max_pool|grid_sampler")
# A custom op is priced as a matmul with at least this inner dimension.
_OPAQUE_WIDTH = 1024


def first_guess(device: torch.device) -> tuple[float, float, float]:
    """Per second: FLOPs in 32 bits, FLOPs in 16 bits, and bytes."""
    return (_CPU if device.type == "cpu" else _ACCELERATOR)[:3]


def launch_seconds(device: torch.device) -> float:
    return (_CPU if device.type == "cpu" else _ACCELERATOR).launch


def _attention_flops(operands: list[TensorSpec], heads_first: bool) -> int | None:
    if len(operands) < 3 or any(len(spec.shape) < 3 for spec in operands[:3]):
        return None
    query, key, value = (spec.shape for spec in operands[:3])
    keys = key[-2] if heads_first else max(key[-3:-1])
    return 2 * math.prod(query[:-1]) * keys * (query[-1] + value[-1])


def _flops_by_kind(call: KernelCall) -> int:
    """Guess from the op's name, where ``flop_registry`` has no formula that applies."""
    name, operands, outputs = str(call.target), call.operands(), call.outputs()
    matrices = [spec.shape for spec in operands if len(spec.shape) > 1]
    if not outputs or not operands:
        return 0
    if re.search("attention|attn", name):
        backward, is_flex = "backward" in name, "flex_attention" in name
        # A backward's first operand is the gradient, except in flex_attention's.
        inputs = operands[1:] if backward and not is_flex else operands
        flops = _attention_flops(inputs, is_flex or "scaled_dot_product" in name)
        if flops is not None:
            return flops * 5 // 2 if backward else flops
    if not call.is_builtin():
        largest = max(operands + outputs, key=lambda spec: spec.nbytes).shape
        return 2 * math.prod(largest) * max((*largest[-1:], _OPAQUE_WIDTH))
    if re.search(r"(\b|_)b?mm(\b|_)", name) and len(matrices) > 1:
        # In a grouped matmul, either an operand or the result spans all the groups.
        a, b, result = *matrices[:2], outputs[0].shape
        return 2 * min(math.prod(a) * b[-1], math.prod(result) * a[-1])
    if "rnn" in name and matrices:
        weights = sum(math.prod(shape) for shape in matrices[1:] if len(shape) == 2)
        return 2 * math.prod(matrices[0][:-1]) * weights
    return 0


@functools.lru_cache(maxsize=4096)
def call_flops(call: KernelCall) -> int:
    """The FLOPs in matmul-like work. A custom op is assumed to be expensive."""
    if formula := flop_registry.get(getattr(call.target, "overloadpacket", None)):
        shapes = call.map(lambda v: torch.Size(v.shape) if type(v) is TensorSpec else v)
        with contextlib.suppress(Exception):
            kwargs = dict(shapes.kwargs)
            return int(formula(*shapes.args, **kwargs, out_val=shapes.results))
    return _flops_by_kind(call)


def op_flops(node: Node, sizes: Sizes | None = None) -> int:
    if node.op != "call_function":
        return 0
    sizes = sizes or Sizes(node.graph)
    # flex_attention's subgraphs only modify its scores. The matmuls are in the op.
    if (bodies := subgraphs(node)) and "flex_attention" not in str(node.target):
        return sum(op_flops(inner, sizes) for body in bodies for inner in body.nodes)
    if not isinstance(node.target, torch._ops.OperatorBase):
        return 0
    return call_flops(KernelCall.of_node(sizes, node))


def _element_seconds(call: KernelCall, rates: _Rates, fused: bool) -> float:
    name = str(call.target)
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(call.target, "tags", ())
    if is_seeded or "inductor_rand" in name:
        rate = rates.fused_random if fused else rates.random
    elif _TRANSCENDENTAL.search(name):
        rate = rates.transcendental
    elif _GATHERING.search(name):
        rate = rates.gathered
    else:
        return 0
    return max((math.prod(spec.shape) for spec in call.outputs()), default=0) / rate


def call_seconds(call: KernelCall, flops: int, fused: bool) -> float:
    rates = _CPU if call.device().type == "cpu" else _ACCELERATOR
    is_half = any(spec.dtype.itemsize <= 2 for spec in call.operands()[:1])
    # FLOPs come first, since attention is tagged as a random op.
    arithmetic = flops / (rates.half_flops if is_half else rates.flops)
    arithmetic = arithmetic or _element_seconds(call, rates, fused)
    if fused:
        written = sum(spec.nbytes for spec in call.outputs())
        return arithmetic + _FUSED_SHARE * written / rates.traffic
    return rates.launch + arithmetic + call.traffic() / rates.traffic
