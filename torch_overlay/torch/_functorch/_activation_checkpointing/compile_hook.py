"""What planning needs from around the partitioner, in ``aot_module_simplified``."""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any, TYPE_CHECKING

import torch
from torch._functorch import config

from .backends.inductor_order import drawing_in_order, planned_order
from .call_checks import checking_calls, warn_of_cuda_graphs
from .constraints.updated_inputs import INFERENCE_INPUTS
from .graphs.joint import compiling_with_inductor
from .settings import Settings
from .step_limit import StepRequest
from .step_planner import STEP_REQUEST


if TYPE_CHECKING:
    from collections.abc import Callable


def _tell_partitioner(options: dict[str, Any], key: str, value: Any) -> None:
    """Put ``value`` in the joint graph's ``meta``, which every backend passes on."""
    partition_fn = options["partition_fn"]

    def partition(joint_module: Any, *args: Any, **kwargs: Any) -> Any:
        joint_module.meta[key] = value
        return partition_fn(joint_module, *args, **kwargs)

    options["partition_fn"] = partition


def _note_inference_inputs(
    options: dict[str, Any], stack: contextlib.ExitStack
) -> None:
    """Neither a fake tensor nor the cache's key says that a tensor is one."""
    inputs = enumerate(options["args"])
    found = [i for i, x in inputs if type(x) is torch.Tensor and x.is_inference()]
    if found and torch.is_grad_enabled():
        _tell_partitioner(options, INFERENCE_INPUTS, found)
        stack.enter_context(_without_cache())


def _without_cache() -> Any:
    return config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False)


def _compile_within(options: dict[str, Any], name: str, context: Any) -> None:
    """Make Inductor's compiler called ``name`` run in ``context(graph_module)``."""
    if not compiling_with_inductor():
        return
    compiler = options[name]

    def compile_pass(module: Any, *args: Any, **kwargs: Any) -> Any:
        with context(module):
            return compiler(module, *args, **kwargs)

    # Only a compiler of this type has its results cached.
    kind = getattr(compiler, "output_code_ty", None)
    options[name] = type(compiler)(kind, compile_pass) if kind else compile_pass


def _allow_another_recompile() -> None:
    """Past its limit on recompiles Dynamo runs eagerly, which no memory limit binds."""
    compile_id = torch._guards.CompileContext.current_compile_id()
    needed = (getattr(compile_id, "frame_compile_id", None) or 0) + 2
    if torch._dynamo.config.recompile_limit < needed:
        torch._dynamo.config.recompile_limit = needed


def _join_the_step(
    options: dict[str, Any], stack: contextlib.ExitStack, settings: Settings
) -> StepRequest | None:
    if not (settings.has_step_limit or config.activation_memory_report_step):
        return None
    request = StepRequest(options["args"])
    _tell_partitioner(options, STEP_REQUEST, request)
    # A hit would skip the planner. Inductor's own cache still spares the kernels.
    stack.enter_context(_without_cache())
    if not request.may_donate:
        stack.enter_context(config.patch(donated_buffer=False))
    if settings.has_step_limit:  # ranks recompile at different times
        stack.enter_context(config.patch(_sync_decision_cross_ranks=False))
    return request


def with_memory_planning(
    aot_module_simplified: Callable[..., Any],
) -> Callable[..., Any]:
    signature = inspect.signature(aot_module_simplified)

    @functools.wraps(aot_module_simplified)
    def compile_graph(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        options = bound.arguments
        settings = Settings.read()
        if settings.plans_for_peak:
            _compile_within(options, "bw_compiler", planned_order)
            _compile_within(options, "fw_compiler", planned_order)
        if settings.plans_for_peak or config.activation_memory_budget != 1:
            _compile_within(options, "fw_compiler", drawing_in_order)
        if settings.has_limit_on_peak:
            _allow_another_recompile()
            warn_of_cuda_graphs()
        with contextlib.ExitStack() as stack:
            _note_inference_inputs(options, stack)
            step_request = _join_the_step(options, stack, settings)
            compiled = aot_module_simplified(**options)
        if step_request is not None:
            compiled = step_request.watching(compiled)
        if settings.has_step_limit:
            return compiled
        if settings.plans_for_peak:
            compiled = checking_calls(compiled)
        return compiled

    return compile_graph
