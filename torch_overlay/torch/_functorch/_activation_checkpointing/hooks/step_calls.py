"""Report each call of a compiled graph to the step's controller."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from ..units.compiled.controller import Controller
from ..units.compiled.graphs import Call, Compile, SizeValues
from .calls import (
    BoxedFunction,
    follow_backward,
    is_being_traced,
    SavingMode,
)


def _size_reader(fake_args: Sequence[object]) -> Callable[[Sequence[Any]], SizeValues]:
    """A function from a call's arguments to the values of its graph's symbols."""
    # For each symbol, an argument that holds it, and the dimension if that is a tensor.
    places: dict[sympy.Symbol, tuple[int, int | None]] = {}
    for index, arg in enumerate(fake_args):
        sizes = enumerate(arg.shape) if isinstance(arg, torch.Tensor) else [(None, arg)]
        for dim, size in sizes:
            if isinstance(size, torch.SymInt):
                places.setdefault(size.node.expr, (index, dim))
    return lambda args: {
        symbol: args[index] if dim is None else args[index].size(dim)
        for symbol, (index, dim) in places.items()
    }


def watching_training(
    compiled: BoxedFunction,
    fake_args: Sequence[object],
    controller: Controller,
    compile: Compile,
) -> BoxedFunction:
    read_sizes = _size_reader(fake_args)

    @functools.wraps(compiled)
    def run(args: list[Any]) -> Sequence[Any]:
        if is_being_traced() or SavingMode.current() is not SavingMode.PLAIN:
            return compiled(args)
        given = read_sizes(args)
        call = Call(compile, {s: given.get(s, n) for s, n in compile.sizes.items()})
        controller.before_forward(call, args)
        first_node = torch.autograd._get_sequence_nr()
        try:
            results = compiled(args)
        except BaseException:
            controller.mark("returned", call)
            raise
        node = follow_backward(
            results, first_node, lambda event, got: controller.mark(event, call, got)
        )
        call.has_backward = node is not None
        controller.mark("returned", call, results)
        return results

    return run
