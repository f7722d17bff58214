"""Take the softmaxes of a recipe apart, so that it can be sliced across them.

A softmax needs its whole row, so a recipe with one over the rows and one over the
columns has no axis. But all that it needs of the row is a maximum and a sum, which are
small.
"""

from typing import Any

import torch

from .planning import steps_behind
from .steps import Leaf, Step, Value


aten = torch.ops.aten
_FORWARD = aten._softmax.default, aten._log_softmax.default
_BACKWARD = aten._softmax_backward_data.default, aten._log_softmax_backward_data.default


def _in_parts(step: Step, operands: list[Any]) -> Value:
    def call(op: Any, *args: Any, **kwargs: Any) -> Value:
        return Step.of(op, step.device, *args, **kwargs)

    def cast(value: Any, dtype: torch.dtype) -> Any:
        is_right = value.meta.dtype == dtype
        return value if is_right else call(aten._to_copy.default, value, dtype=dtype)

    def total(value: Value) -> Value:
        return call(aten.sum.dim_IntList, value, dims, True)

    dtype, dims = step.form.results[0].dtype, [step.args[len(operands)]]
    x, *rest = (cast(o, torch.promote_types(dtype, torch.float32)) for o in operands)
    if step.op in _FORWARD:
        x = call(aten.sub.Tensor, x, call(aten.amax.default, x, dims, True))
        powers = call(aten.exp.default, x)
        if step.op is aten._softmax.default:
            return cast(call(aten.div.Tensor, powers, total(powers)), dtype)
        part = call(aten.log.default, total(powers))
    elif step.op is aten._softmax_backward_data.default:
        x = call(aten.mul.Tensor, x, rest[0])
        part = call(aten.mul.Tensor, rest[0], total(x))
    else:
        part = call(aten.mul.Tensor, call(aten.exp.default, rest[0]), total(x))
    return cast(call(aten.sub.Tensor, x, part), dtype)


def taken_apart(sinks: list[Step]) -> list[Step]:
    """Sinks with the same results. One with no softmax behind it is unchanged."""
    for step in steps_behind(sinks):
        operands = [
            o if isinstance(o, Leaf) else Value(o.step.apart or o.step, o.index)
            for o in step.operands
        ]
        if step.apart is not None:
            continue
        if step.op in _FORWARD + _BACKWARD:
            step.apart = _in_parts(step, operands).step
        elif operands != step.operands:
            args, kwargs = step.arguments(operands)
            step.apart = Step(step.op, args, kwargs, step.form, step.device)
            step.apart.counts, step.apart.settings = step.counts, step.settings
    return [sink.apart or sink for sink in sinks]
