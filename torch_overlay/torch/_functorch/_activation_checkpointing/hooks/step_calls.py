"""Report each call of a compiled graph to the step's controller."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch

from ..graphs.autograd_nodes import in_backward
from ..step.controller import Controller
from ..step.graphs import Call, Compile, InferenceCompile, SizeValues
from ..step.hand_over import Delivery
from ..step.offload import Offloader
from .calls import (
    BackwardEvent,
    BoxedFunction,
    compiled_node_of,
    follow_backward,
    is_being_traced,
    SavingMode,
)
from .dynamo import in_compiled_autograd
from .garbage import compile_garbage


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


def current_sizes(fake_args: Sequence[object]) -> SizeValues:
    """Those of the call that is being compiled."""
    sizes = _size_reader(fake_args)(fake_args).items()
    return {s: getattr(getattr(n, "node", None), "hint", None) or 1 for s, n in sizes}


def _deliver_gradients(node: Any, call: Call, offloader: Offloader) -> None:
    """Set up each run of a backward that hands its gradients over."""
    running: list[Delivery] = []

    def before(_: object) -> None:
        running[:] = [Delivery(torch._C._current_autograd_node(), offloader)]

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
        compile_garbage.collect()
        given, saving = read_sizes(args), SavingMode.current()
        sizes = {symbol: given.get(symbol, n) for symbol, n in compile.sizes.items()}
        is_checkpointed = saving is SavingMode.CHECKPOINT
        call = Call(compile, sizes, is_checkpointed, is_checkpointed and in_backward())
        call.is_hooked = saving is SavingMode.HOOKS
        controller.before_forward(call, args)
        first_node = torch.autograd._get_sequence_nr()
        try:
            results = compiled(args)
        except BaseException as error:  # a checkpoint, too, stops a call by raising
            controller.mark("returned", call)
            if isinstance(error, RuntimeError):
                controller.refuse_if_full(
                    error, call.footprint.peak(), compile.peak_details
                )
            raise

        def on_event(event: BackwardEvent, tensors: Sequence[Any]) -> None:
            if event != "dropped":  # which may come from inside a collection
                compile_garbage.collect()  # of frames with no graph, or of the backward
            if event == "backward":
                controller.lean.uses_compiled_autograd |= in_compiled_autograd()
                call.is_retained = (
                    torch._C._autograd._get_current_graph_task_keep_graph()
                )
            controller.mark(event, call, tensors)

        if compile.hands_over:
            _deliver_gradients(
                compiled_node_of(results, first_node),
                call,
                controller.observer.offloader,
            )
        node = follow_backward(results, first_node, on_event)
        call.node = None if node is None else weakref.ref(node)
        controller.mark("returned", call, results)
        return results

    return run


def watching_inference(
    compiled: BoxedFunction,
    fake_args: Sequence[object],
    compile: InferenceCompile,
    current: Callable[[], Controller | None],
) -> BoxedFunction:
    read_sizes, peak, name = _size_reader(fake_args), compile.peak, compile.name
    elements = math.prod(current_sizes(fake_args).values())

    @functools.wraps(compiled)
    def run(args: list[Any]) -> Sequence[Any]:
        controller = current()
        # What is compiled inside a backward is measured as eager code is.
        if controller is None or is_being_traced() or in_backward():
            return compiled(args)
        compile_garbage.collect()
        estimate = peak * math.prod(read_sizes(args).values()) // elements
        controller.before_inference(name, estimate, args)
        try:
            results = compiled(args)
        except RuntimeError as error:
            controller.refuse_if_full(error, estimate)
            raise
        controller.after_inference(estimate)
        return results

    return run
