"""What AOTAutograd calls as it compiles a graph, to make it part of the step."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._functorch import config
from torch._guards import CompileContext

from ..graphs.autograd_nodes import in_backward
from ..session import session as sessions
from ..units.compiled.request import CompileRecord, current_request, StepRequest
from . import autograd_cache, step
from .calls import BoxedFunction, SavingMode
from .dynamo import guard_on
from .peak import checking_calls
from .step_calls import watching_training


# The config is part of the cache's key, so all limits are made to look alike in it. The
# session ignores changes during a compile, and ``reuse`` checks that an entry suits.
_ANY_LIMIT = {
    "step_memory_limit": "auto",
    "step_memory_reserve": None,
    "step_memory_offload": True,
    "step_memory_max_slowdown": None,
}


@contextlib.contextmanager
def joining_the_step(
    module: object, fake_args: Sequence[object]
) -> Iterator[StepRequest | None]:
    """AOTAutograd compiles a graph inside this."""
    from torch._inductor import config as inductor_config

    if (session := sessions.current()) is None:
        yield None
        return
    # Each thread has its own config, and a backward may run on the device's thread.
    settings = dict(step.settings) if step.current() and in_backward() else {}
    has_limit = session.settings.policy.limit is not None
    if has_limit and torch._dynamo.config.enable_compiler_collectives:
        raise RuntimeError(
            "step_memory_limit has each rank recompile by itself, so that ranks "
            "would wait for one another under enable_compiler_collectives."
        )
    is_hooked = SavingMode.current() is not SavingMode.PLAIN
    is_cached = has_limit and not is_hooked
    is_cached = is_cached and autograd_cache.may_use_the_cache(module, fake_args)
    settings.update(enable_autograd_cache=is_cached, enable_remote_autograd_cache=False)
    if has_limit:
        # Ranks recompile at different times, so they cannot agree on a plan.
        settings.update(_sync_decision_cross_ranks=False)
        # A backward that overwrites its saved tensors cannot be retained. PyTorch
        # decides that at a graph's first backward, but the first backward of a
        # recompile, or of a cached compile, says nothing of the later ones.
        settings.update(donated_buffer=False)
        # This launcher takes addresses unseen. The setting is read at a kernel's first
        # launch, so it has to stay off.
        if hasattr(inductor_config, "use_fast_triton_launcher"):
            inductor_config.use_fast_triton_launcher = False
        if CompileContext.current_compile_id():
            settings.update(_ANY_LIMIT)
            step.clock.start()
    request = StepRequest(
        has_limit=has_limit,
        is_hooked=is_hooked,
        controller_for=functools.cache(step.controller_for),
        environment=autograd_cache.kernel_environment(),
        may_use_the_cache=is_cached,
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


def note_trace(request: StepRequest | None, metadata: Any) -> None:
    """The graph was not in the cache, which will pickle ``metadata`` with its code."""
    if request is not None:
        request.offered = None
        if request.may_use_the_cache:
            request.record = metadata.step_record = CompileRecord(request.environment)


def watching_calls(
    compiled: BoxedFunction, fake_args: Sequence[Any], request: StepRequest | None
) -> BoxedFunction:
    """``compiled``, with each of its calls reported to the controller."""
    if request is None or not request.has_limit:
        compiled = checking_calls(compiled)
    if request is None:
        return compiled
    autograd_cache.answer_from_the_cache(request)
    controller, compile = request.answer or (None, None)
    is_guarded = request.has_limit and (compile is not None or request.is_set_aside)
    if is_guarded and CompileContext.current_compile_id():
        guard_on(compile)
    if controller is None or compile is None:
        return compiled
    controller.compiled(compile)
    return watching_training(compiled, fake_args, controller, compile)
