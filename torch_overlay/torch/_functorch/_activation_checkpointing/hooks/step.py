"""Join ``step_memory_limit`` to Dynamo, the compiled calls and the optimizers."""

import atexit
import contextlib
import functools
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._functorch import config
from torch._guards import CompileContext
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..report.step_report import write_step_report
from ..step.census import take_census
from ..step.controller import Controller
from ..step.graph_planner import current_request, StepRequest
from ..step.graphs import Call, Compile
from ..step.messages import describe_residents
from ..step.planning import as_running
from ..step.settings import read_step_limit, read_step_reserve
from ..warn import warn_once
from .calls import (
    BackwardEvent,
    BoxedFunction,
    check_saved_tensor_hooks,
    follow_backward,
    is_being_traced,
    warn_of_retained_graph,
)
from .inference import size_reader, watching_inference
from .peak import after_a_limited_compile, checking_calls


log = logging.getLogger(__name__)

_controller: Controller | None = None
# The value of ``step_memory_limit`` that the controller was made for.
_setting: object = None
# The compiles that the controller has seen, by id. An id that comes back with another
# context shows that ``torch._dynamo.reset()`` was called.
_compile_ids: dict[str, CompileContext | None] = {}


def _before_guards() -> None:
    if _controller is None or is_being_traced() or not torch.is_grad_enabled():
        return
    if config.step_memory_limit in (None, _setting):
        _controller.before_guards()
        return
    # The limit was changed. The next compile starts afresh, with a new controller.
    for graph in _controller.graphs.values():
        for compile in graph.compiles:
            compile.is_stale = True


def _end_step(optimizer: object, *_: object) -> None:
    if _controller is not None:
        _controller.end_step(optimizer)


def end_step() -> None:
    """Mark the end of a training step, in a loop with no ``torch.optim`` optimizer.

    Call it after the parameters are updated. Without ``step_memory_limit`` it does
    nothing. It raises ``PeakLimitError`` once that limit is found to be out of reach.
    """
    _end_step(None)


@functools.cache
def _watch_the_process() -> None:
    register_optimizer_step_post_hook(torch._dynamo.disable(_end_step))
    torch._dynamo.eval_frame.before_guards_hooks.append(_before_guards)
    atexit.register(_at_exit)
    if stamp := os.environ.get("TORCH_STEP_MEMORY_STAMP"):  # for a launcher to find
        Path(stamp).touch()


def _at_exit() -> None:
    if (controller := _controller) is None:
        return
    controller.stop_measuring()
    if controller.plan is None and controller.measured and not controller.floor:
        write_step_report(controller, as_running(controller.evidence(), 0))
    if (error := getattr(sys, "last_value", None)) is None:
        controller.warn_if_no_step_ended()
    elif controller.limit is not None and is_out_of_memory(error):
        log.warning(
            "The device ran out of memory under step_memory_limit, which is either too "
            "low for this step, or above what the device has free.%s",
            describe_residents(take_census(controller.device.type)),
        )


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error)


def warn_if_unused() -> None:
    if _controller is None:
        warn_once(
            "step_memory_limit had no effect, since no graph with a backward was "
            "compiled. Wrap the model in torch.compile, with any backend but 'eager'."
        )


def _controller_for(device: torch.device) -> Controller | None:
    """None for a CPU graph in a step that runs on an accelerator."""
    global _controller, _setting
    if _controller is not None and _controller.device.type != "cpu":
        if device.type == "cpu":
            return None
        if device != _controller.device:
            warn_once(
                f"step_memory_limit measures only {_controller.device}, but this step "
                f"also runs on {device}, where it can be passed."
            )
            device = _controller.device
    limit = read_step_limit(config.step_memory_limit, device)
    reserve = read_step_reserve(config.step_memory_reserve, device)
    context = CompileContext.try_get()
    name = str(CompileContext.current_trace_id())
    was_reset = _compile_ids.setdefault(name, context) is not context
    known = _controller and (_controller.device, _controller.limit, _controller.reserve)
    if was_reset or known != (device, limit, reserve):
        if _controller is not None:
            _controller.stop_measuring()
        _compile_ids.clear()
        _compile_ids[name] = context
        _controller = Controller(device, limit, reserve, write_step_report)
        _watch_the_process()
    _setting = config.step_memory_limit
    return _controller


def _guard_on(compile: Compile) -> None:
    """Have Dynamo compile the frame again once ``compile`` is stale."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, GlobalSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output = InstructionTranslator.current_tx().output
    name = output.install_global_by_id("__step_memory_plan", compile)
    source = AttrSource(GlobalSource(name), "is_current")
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


@contextlib.contextmanager
def joining_the_step(args: Sequence[object]) -> Iterator[StepRequest | None]:
    """AOTAutograd compiles a graph for ``args`` inside this."""
    has_limit = config.step_memory_limit is not None
    if not (has_limit or config.activation_memory_report_step):
        yield None
        return
    if has_limit and torch._dynamo.config.enable_compiler_collectives:
        raise RuntimeError(
            "step_memory_limit has each rank recompile by itself, so that ranks "
            "would wait for one another under enable_compiler_collectives."
        )
    # A cache hit would skip the planner. Inductor's own cache still has the kernels.
    turned_off = ["enable_autograd_cache", "enable_remote_autograd_cache"]
    if has_limit:  # ranks recompile at different times
        turned_off.append("_sync_decision_cross_ranks")
    if _controller is not None:
        _controller.before_guards()
        _controller.mark("other")
        # PyTorch stops donating buffers only if a graph's first backward retains it,
        # and the first backward of a recompile may fall on a step that does not.
        turned_off += ["donated_buffer"] * _controller.retains_graphs
    request = StepRequest(has_limit, args, _controller_for)
    token = current_request.set(request)
    try:
        with config.patch(dict.fromkeys(turned_off, False)):
            yield request
    finally:
        current_request.reset(token)


def watching_calls(
    compiled: BoxedFunction, fake_args: Sequence[object], request: StepRequest | None
) -> BoxedFunction:
    """``compiled``, with each of its calls reported to the controller."""
    if request is None or not request.has_limit:
        compiled = checking_calls(compiled)
    else:
        after_a_limited_compile()
    if request is None:
        return compiled
    read_sizes = size_reader(fake_args)
    if request.answer is None:
        return watching_inference(compiled, read_sizes, lambda: _controller)
    controller, compile = request.answer
    controller.compiled(compile)
    has_limit = request.has_limit
    if has_limit and CompileContext.try_get() is not None:
        _guard_on(compile)
        # The recompile that a stale guard causes must not count against the user.
        torch._dynamo.config.accumulated_recompile_limit += 1

    @functools.wraps(compiled)
    def run(args: list[Any]) -> Sequence[Any]:
        if is_being_traced():
            return compiled(args)
        given = read_sizes(args)
        sizes = {symbol: given.get(symbol, n) for symbol, n in compile.sizes.items()}
        call = Call(compile, sizes, holds=not check_saved_tensor_hooks(warn=has_limit))

        def on_event(event: BackwardEvent, tensors: Sequence[Any]) -> None:
            is_unforeseen = not (controller.retains_graphs or controller.is_measuring())
            if event == "retained" and is_unforeseen and has_limit:
                warn_of_retained_graph()
            controller.mark(event, call, tensors)

        controller.before_forward(call, args)
        first_node = torch.autograd._get_sequence_nr()
        results: Sequence[Any] = ()
        try:
            results = compiled(args)
        finally:
            call.has_backward = follow_backward(results, first_node, on_event)
            controller.mark("returned", call, results)
        return results

    return run
