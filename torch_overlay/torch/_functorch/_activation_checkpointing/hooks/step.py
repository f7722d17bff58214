"""Keep the process's controller, and join it to Dynamo and to the optimizers."""

import atexit
import functools
import logging
import math
import sys
from collections.abc import Callable

import torch
from torch._functorch import config
from torch._guards import CompileContext
from torch.optim import optimizer as optimizers

from ..graphs.autograd_nodes import in_backward
from ..report.step_report import write_step_report
from ..step import messages
from ..step.census import take_census
from ..step.controller import Controller
from ..step.errors import is_out_of_memory, StepLimitError
from ..step.hand_over import abandon_backward
from ..step.planning import as_running
from ..step.refusal import describe_residents
from ..step.settings import read_step_settings
from ..warn import warn_once
from .calls import is_being_traced, SavingMode
from .dynamo import allows_recompile, in_compiled_autograd, may_recompile
from .garbage import compile_garbage
from .lines import trace_lines
from .restart import this_restart
from .waiting import CompileClock


log = logging.getLogger(__name__)

_controller: Controller | None = None
# The compiles that the controller has seen, by id. An id that comes back with another
# context shows that ``torch._dynamo.reset()`` was called.
_compile_ids: dict[str, CompileContext | None] = {}
_stop_tracing: Callable[[], None] | None = None


def _purpose() -> str:
    if _controller is None or _controller.plans.current is None:
        return "with lean plans on which to measure the first two steps"
    return "with the faster plans that fit" if _controller.has_limit else ""


clock = CompileClock(_purpose)


def _before_guards() -> None:
    if _controller is None or is_being_traced():
        return
    compile_garbage.collect()
    if (
        config.step_memory_limit in (None, _controller.settings["step_memory_limit"])
        or in_backward()
    ):
        _controller.before_guards(
            SavingMode.current() is SavingMode.HOOKS, may_recompile()
        )
        return
    # The limit was changed. The next compile starts afresh, with a new controller.
    for graph in _controller.graphs.values():
        for compile in graph.compiles:
            compile.is_stale = True


def _allows_recompile(cache_size: object, compile_id: object) -> bool:
    graphs = () if _controller is None else _controller.graphs.values()
    return allows_recompile(graphs, cache_size, compile_id)


def _backward_failed(error: BaseException) -> None:
    if _controller is not None and not is_being_traced():
        abandon_backward()
        _controller.observer.offloader.bring_back()
        if isinstance(error, RuntimeError):
            _controller.refuse_if_full(error)


def _before_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
    compile_garbage.collect()
    if _controller is not None:
        _controller.before_optimizer(optimizer)


def _end_step(optimizer: object, *_: object) -> None:
    global _stop_tracing
    if _controller is None or not _controller.graphs:
        if config.step_memory_limit is not None:
            messages.warn_of_no_graph()
        return
    history, observer = _controller.plans.history, _controller.observer
    steps = history.steps
    try:
        _controller.end_step(optimizer)
    finally:
        has_ended = history.steps > steps or _controller.plans.history is not history
        if _stop_tracing is not None and (has_ended or steps > 1):
            _stop_tracing = _stop_tracing()
    is_over = any(step.peak > _controller.plans.limit.size for step in history.measured)
    if (steps, history.steps) == (0, 1) and is_over:
        _stop_tracing = trace_lines(lambda line: observer.mark("other", None, (), line))


def end_step() -> None:
    """Mark the end of a training step, in a loop with no ``torch.optim`` optimizer.

    Call it after the parameters are updated. Without ``step_memory_limit`` it does
    nothing. In the first steps, it raises ``StepLimitError`` for too low a limit.
    """
    _end_step(None)


@functools.cache
def watch_optimizers() -> None:
    optimizers.register_optimizer_step_pre_hook(
        torch._dynamo.disable(_before_optimizer)
    )
    optimizers.register_optimizer_step_post_hook(torch._dynamo.disable(_end_step))


@functools.cache
def _watch_the_process() -> None:
    watch_optimizers()
    torch._dynamo.eval_frame.before_guards_hooks.append(_before_guards)
    torch._dynamo.cache_size.recompile_hooks.append(_allows_recompile)
    torch.autograd.graph._backward_error_hooks.append(_backward_failed)
    atexit.register(_at_exit)


def _at_exit() -> None:
    if (controller := _controller) is None:
        return
    controller.observer.read()
    controller.check_peak("The run")
    controller.observer.meter.stop()
    controller.keep_unfinished_step()
    if (plans := controller.plans).current is None and plans.history.measured:
        write_step_report(plans, as_running(plans.evidence(), plans.limit.size))
    error = getattr(sys, "last_value", None)
    if not controller.has_limit or isinstance(error, StepLimitError):
        return
    if error is None and controller.graphs and not controller.plans.history.steps:
        messages.warn_of_no_step()
    elif error is not None and is_out_of_memory(error):
        controller.keep_no_plan()
        census = take_census(controller.device.type)
        log.warning(
            "The device ran out of memory where step_memory_limit could not act. The "
            "traceback shows where. It held:%s",
            describe_residents(census, controller.device),
        )


def warn_if_unused() -> None:
    if _controller is None or not _controller.graphs:
        messages.warn_of_no_graph()


def _is_for(
    known: Controller, device: torch.device, settings: dict[str, object]
) -> bool:
    names = "step_memory_limit", "step_memory_reserve"
    return known.device == device and all(
        known.settings[n] == settings[n] for n in names
    )


def controller_for(device: torch.device) -> Controller | None:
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
    settings, context = read_step_settings(), CompileContext.try_get()
    name = str(CompileContext.current_trace_id())
    was_reset = _compile_ids.setdefault(name, context) is not context
    if _controller and not was_reset and _is_for(_controller, device, settings):
        _controller.note_compile()
        return _controller
    if _controller is not None:
        _controller.observer.meter.stop()
        for graph in _controller.graphs.values():
            graph.stay_lean()
    _compile_ids.clear()
    _compile_ids[name] = context
    _controller = Controller(device, settings, write_step_report)
    _controller.lean.uses_compiled_autograd = (
        torch._dynamo.config.compiled_autograd or in_compiled_autograd()
    )
    if _controller.has_limit:
        this_restart().hand_to(_controller)
    _watch_the_process()
    compile_garbage.watch()
    return _controller


def can_limit(device: torch.device) -> bool:
    """Whether the step could be on ``device``, for all that is known so far."""
    if _controller is not None:
        return _controller.device == device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return device.type == (accelerator or torch.device("cpu")).type != "mps"


def controller_on(device: torch.device) -> Controller | None:
    """An optimizer may step before anything is compiled, to make state for a load."""
    if not can_limit(device):
        return None
    known = _controller and _controller.settings["step_memory_limit"]
    if config.step_memory_limit not in (None, known) and not in_backward():
        return controller_for(device)
    return _controller


def is_watching() -> bool:
    return _controller is not None


def limit_and_room(device: torch.device) -> tuple[float, float]:
    """The bytes that plans may fill on ``device``, and how many of them are free."""
    controller = _controller
    if controller is None or controller.device.type == "cpu" != device.type:
        controller = controller_for(device)
    if controller is None or not controller.has_limit or controller.device != device:
        return math.inf, math.inf
    limit = controller.plans.limit
    if limit.wants_lowest:
        return 0, 0
    controller.observer.read()
    return limit.target, limit.target - controller.observer.level


def spare_room(device: torch.device) -> tuple[object, float | None]:
    """What stands for the plan, and ``Controller.spare_room``."""
    if _controller is None or _controller.device != device:
        return None, None
    return _controller.plans.eager, _controller.spare_room()


def retains_graphs() -> bool:
    """Whether a backward has kept its graph, in this run or in the one before."""
    if _controller is not None:
        return _controller.retains_graphs
    earlier = config.step_memory_limit is not None and this_restart().earlier
    return bool(earlier and earlier.plan.retains_graphs)


def current() -> Controller | None:
    return _controller
