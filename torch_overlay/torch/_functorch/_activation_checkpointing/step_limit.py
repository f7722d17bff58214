"""Join ``step_memory_limit`` to Dynamo, the compiled calls and the optimizers."""

from __future__ import annotations

import atexit
import functools
import logging
import os
import sys
from pathlib import Path
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import config
from torch._guards import CompileContext, TracingContext
from torch.optim.optimizer import register_optimizer_step_post_hook

from .call_checks import (
    check_saved_tensor_hooks,
    follow_backward,
    is_being_traced,
    warn_once,
)
from .report.step_report import write_step_report
from .step.census import take_census
from .step.controller import Controller
from .step.graphs import size_places, sizes_at
from .step.inference import watching_inference
from .step.messages import describe_residents
from .step.planning import StepPlans
from .step.settings import read_step_limit, read_step_reserve
from .step.timeline import Call


if TYPE_CHECKING:
    from collections.abc import Callable

    from .step.graphs import Compile


log = logging.getLogger(__name__)

_controller: Controller | None = None
# Each compile that the controller has seen. One that comes twice follows a reset.
_compile_ids: dict[str, Any] = {}


def _end_step(optimizer: object, *_: Any) -> None:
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
    atexit.register(_at_exit)
    if stamp := os.environ.get("TORCH_STEP_MEMORY_STAMP"):  # for a launcher to find
        Path(stamp).touch()


def _at_exit() -> None:
    if (controller := _controller) is None:
        return
    controller.stop_watching()
    if controller.sharing is None and controller.timelines and not controller.floor:
        plans = StepPlans(controller.timelines, 0)
        write_step_report(controller, plans, plans.as_running(0))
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
    global _controller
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
            _controller.stop_watching()
        _compile_ids.clear()
        _compile_ids[name] = context
        _controller = Controller(device, limit, reserve, write_step_report)
        _watch_the_process()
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


class StepRequest:
    """A graph's passage through the compiler. The partitioner finds it in ``meta``."""

    def __init__(self, examples: Any) -> None:
        self.examples = examples
        self.controller: Controller | None = None
        self.compile: Compile | None = None
        self._setting = config.step_memory_limit
        if (
            self._setting is not None
            and torch._dynamo.config.enable_compiler_collectives
        ):
            raise RuntimeError(
                "step_memory_limit has each rank recompile by itself, so that ranks "
                "would wait for one another under enable_compiler_collectives."
            )
        if _controller is not None:
            _controller.begin_step()
            _controller.mark("other")
        # PyTorch gives up donation only if a graph's first backward retains it, and
        # that of a recompile may fall on a step that does not.
        self.may_donate = _controller is None or not _controller.retains_graphs

    def open(self, device: torch.device) -> Controller | None:
        self.controller = _controller_for(device)
        return self.controller

    def on_guard(self) -> None:
        controller: Any = self.controller
        compile: Any = self.compile
        if config.step_memory_limit not in (None, self._setting):
            compile.is_stale = True  # the next compile starts afresh, for the new limit
        elif self.controller is _controller:
            controller.begin_step()

    def watching(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        controller, compile = self.controller, self.compile
        # They are the first batch's real tensors, which the graph's meta must not keep.
        places, self.examples = size_places(self.examples), ()
        metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
        if not self.may_donate and metadata and metadata.bw_donated_idxs is None:
            metadata.bw_donated_idxs = []  # the backward takes None for a donation
        if controller is None or compile is None:
            return watching_inference(compiled, places, lambda: _controller)
        controller.mark("compiled")
        controller.compiled(compile)
        if controller.limit is not None and CompileContext.try_get() is not None:
            _guard_on(compile)

        def sizes_in(args: Any) -> dict[Any, int]:
            given = sizes_at(places, args)
            return {s: given.get(s, size) for s, size in compile.sizes.items()}

        @functools.wraps(compiled)
        def run(*args: Any) -> Any:
            if is_being_traced():
                return compiled(*args)
            hooked = check_saved_tensor_hooks(warn=controller.limit is not None)
            call = Call(compile, sizes_in(args), holds=not hooked)
            controller.before_forward(call, args)
            first_node, results = torch.autograd._get_sequence_nr(), ()
            try:
                results = compiled(*args)
            finally:
                call.has_backward = follow_backward(
                    results, first_node, lambda e, t: controller.mark(e, call, t)
                )
                controller.mark("returned", call, results)
            return results

        return run
