"""Report each call of a compiled graph to the step's controller."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from ..graphs.autograd_nodes import in_backward
from ..units.compiled.controller import Controller
from ..units.compiled.graphs import Call, Compile, SizeValues
from ..units.compiled.hand_over import Delivery
from .calls import (
    BackwardEvent,
    BoxedFunction,
    compiled_node_of,
    follow_backward,
    is_being_traced,
    SavingMode,
)
from .dynamo import in_compiled_autograd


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


def _deliver_gradients(node: Any, call: Call) -> None:
    """Set up each run of a backward that hands its gradients over."""
    running: list[Delivery] = []

    def before(_: object) -> None:
        running[:] = [Delivery(torch._C._current_autograd_node())]

    def after(gradients: Sequence[Any], _: object) -> tuple[Any, ...]:
        call.kept_gradients = running[0].kept
        return running.pop().finish(gradients)

    if node is not None:
        node.register_prehook(before)
        node.register_hook(after)


def watching_training(
    compiled: BoxedFunction,
    fake_args: Sequence[object],
    controller: Controller,
    compile: Compile,
) -> BoxedFunction:
    read_sizes = _size_reader(fake_args)

    @functools.wraps(compiled)
    def run(args: list[Any]) -> Sequence[Any]:
        if is_being_traced():
            return compiled(args)
        given, saving = read_sizes(args), SavingMode.current()
        sizes = {symbol: given.get(symbol, n) for symbol, n in compile.sizes.items()}
        is_checkpointed = saving is SavingMode.CHECKPOINT
        call = Call(compile, sizes, is_checkpointed, is_checkpointed and in_backward())
        call.is_hooked = saving is SavingMode.HOOKS
        controller.before_forward(call, args)
        first_node = torch.autograd._get_sequence_nr()
        try:
            results = compiled(args)
        except BaseException:  # a checkpoint, too, stops a call by raising
            controller.mark("returned", call)
            raise

        def on_event(event: BackwardEvent, tensors: Sequence[Any]) -> None:
            if event == "backward":
                controller.uses_compiled_autograd |= in_compiled_autograd()
            controller.mark(event, call, tensors)

        if compile.hands_over:
            _deliver_gradients(compiled_node_of(results, first_node), call)
        node = follow_backward(results, first_node, on_event)
        call.node = None if node is None else weakref.ref(node)
        controller.mark("returned", call, results)
        return results

    return run
