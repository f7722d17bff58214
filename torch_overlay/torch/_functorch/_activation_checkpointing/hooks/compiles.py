"""What AOTAutograd calls as it compiles a graph, to make it part of the step."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._functorch import config
from torch._guards import CompileContext, TracingContext

from ..graphs.autograd_nodes import in_backward
from ..graphs.joint import compiling_with_inductor
from ..units.compiled.graphs import Compile
from ..units.compiled.request import current_request, StepRequest
from . import autograd_cache, step
from .calls import BoxedFunction, is_being_traced, SavingMode
from .dynamo import guard_on
from .eager_code import EagerCompiler
from .peak import checking_calls
from .step_calls import collecting_garbage, size_reader, watching_training
from .traces import Trace


log = logging.getLogger(__name__)


@contextlib.contextmanager
def _requesting(
    fake_args: Sequence[object], may_use_the_cache: Callable[[], bool]
) -> Iterator[StepRequest | None]:
    controller = step.current()
    # A backward may run on the device's own thread, which has a config of its own.
    settings = dict(step.settings) if controller and in_backward() else {}
    has_limit = settings.get("step_memory_limit", config.step_memory_limit) is not None
    if not (has_limit or settings or config.activation_memory_report_step):
        yield None
        return
    if has_limit and torch._dynamo.config.enable_compiler_collectives:
        raise RuntimeError(
            "step_memory_limit has each rank recompile by itself, so that ranks "
            "would wait for one another under enable_compiler_collectives."
        )
    is_plain = has_limit and autograd_cache.is_plain(fake_args)
    is_cached = is_plain and may_use_the_cache()
    settings.update(enable_autograd_cache=is_cached, enable_remote_autograd_cache=False)
    if has_limit:  # ranks recompile at different times
        settings.update(_sync_decision_cross_ranks=False)
        if CompileContext.current_compile_id():
            step.clock.start()
    # PyTorch stops donating buffers only if a graph's first backward retains it, and
    # the first backward of a recompile may fall on a step that does not. Only Inductor
    # has any use for them.
    if has_limit and (step.retains_graphs() or not compiling_with_inductor()):
        settings.update(donated_buffer=False)
    request = StepRequest(
        has_limit=has_limit,
        is_checkpointed=SavingMode.current() is SavingMode.CHECKPOINT,
        controller_for=functools.cache(step.controller_for),
        environment=autograd_cache.kernel_environment(),
        may_use_the_cache=is_cached,
        may_keep_trace=is_plain,
    )
    token = current_request.set(request)
    # Under the pager's setting, a constant would be copied to the device at each call.
    lifts_on_cpu = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(False)
    try:
        with config.patch(settings):
            yield request
    finally:
        torch._C._set_only_lift_cpu_tensors(lifts_on_cpu)
        current_request.reset(token)


def joining_the_step(
    module: object, fake_args: Sequence[object]
) -> contextlib.AbstractContextManager[StepRequest | None]:
    """AOTAutograd compiles a graph inside this."""
    return _requesting(fake_args, lambda: autograd_cache.may_use_the_cache(module))


def note_trace(
    request: StepRequest | None,
    state: Any,
    capture: Any,
    fw_compiler: object,
    compilers: Sequence[Any],
) -> None:
    """A graph has been traced. ``compilers`` are what the second stage is given."""
    if request is None:
        return
    autograd_cache.start_record(request, state.fw_metadata)
    is_ddp = getattr(TracingContext.try_get(), "ddp_optimizer_ctx", None)
    is_eager = isinstance(fw_compiler, EagerCompiler) and state.needs_autograd
    is_dynamos = CompileContext.current_compile_id() and not is_ddp
    if request.may_keep_trace and is_eager and is_dynamos:
        request.trace = Trace(state, capture, compilers)


def _guest_of(
    first: Compile, trace: Trace, fake_args: Sequence[object], is_cached: bool
) -> tuple[BoxedFunction, Callable[[Sequence[Any]], bool]] | None:
    """None if Dynamo has to compile the share, which it then does at the next call."""
    graph = first.graph
    if in_backward():
        return None
    try:
        with trace.resumed(), _requesting(fake_args, lambda: is_cached) as request:
            if request is None or not request.has_limit:
                return None
            autograd_cache.start_record(request, trace.metadata)
            function, admits = trace.compile(fake_args)
    except Exception:
        log.debug("A traced graph cannot be cut again", exc_info=True)
        return None
    if request.answer is None:
        return None
    controller, compile = request.answer
    if compile.graph is not graph or not compile.has_share:
        return None
    controller.compiled(compile)
    first.guest = compile
    return watching_training(function, fake_args, controller, compile), admits


def _hosting(
    run: BoxedFunction,
    first: Compile,
    request: StepRequest,
    fake_args: Sequence[object],
) -> BoxedFunction:
    """``run``, which is the ``first`` compile, or its guest while that is current."""
    traces, is_cached, guest = [request.trace], request.may_use_the_cache, None
    first.has_trace, graph, read_sizes = True, first.graph, size_reader(fake_args)
    # A call that is larger than its share was made for is better off with a low plan.
    is_low = first.room < first.ample_room

    @functools.wraps(run)
    def call(args: list[Any]) -> Sequence[Any]:
        nonlocal guest
        if first.awaits_guest and not is_being_traced():
            first.has_trace = False
            guest = _guest_of(first, traces.pop(), fake_args, is_cached)
        if not (guest and first.guest and first.guest.is_current and guest[1](args)):
            return run(args)
        if not (is_low and graph.can_mix) or graph.is_within_share(read_sizes(args)):
            return guest[0](args)
        return run(args)

    return call


def watching_calls(
    compiled: BoxedFunction, fake_args: Sequence[Any], request: StepRequest | None
) -> BoxedFunction:
    """``compiled``, with each of its calls reported to the controller."""
    if request is None or not request.has_limit:
        compiled = checking_calls(compiled)
    if request is None:
        return compiled
    autograd_cache.answer_from_the_cache(request)
    if request.answer is None:
        return collecting_garbage(compiled)
    controller, compile = request.answer
    controller.compiled(compile)
    if request.has_limit and (compile_id := CompileContext.current_compile_id()):
        compile.graph.frames.add(compile_id.frame_id)
        guard_on(compile)
    run = watching_training(compiled, fake_args, controller, compile)
    if request.trace is None or compile.has_share:
        return run
    return _hosting(run, compile, request, fake_args)
