"""Warn of what only a running step shows: that a graph's plan does not bound it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..settings import Settings
from ..warn import warn_once
from .calls import (
    BackwardEvent,
    BoxedFunction,
    follow_backward,
    is_being_traced,
    SavingMode,
)


# A token for each call of a planned graph whose backward is still to come.
_waiting: set[object] = set()


def _allow_another_recompile() -> None:
    # A plan guards the sizes that it was made for. Past its limit on recompiles Dynamo
    # would run the frame eagerly, where no memory limit binds it.
    compile_id = torch._guards.CompileContext.current_compile_id()
    needed = (getattr(compile_id, "frame_compile_id", None) or 0) + 2
    if torch._dynamo.config.recompile_limit < needed:
        torch._dynamo.config.recompile_limit = needed


def _warn_of_cuda_graphs() -> None:
    if torch._inductor.config.triton.cudagraphs:
        warn_once(
            "CUDA graphs keep a pool of their own, which the memory limit does not "
            "count, so it can be passed. Use a torch.compile mode without them."
        )


def checking_calls(compiled: BoxedFunction) -> BoxedFunction:
    """``compiled``, with those checks if the peak planner chose its plan."""
    settings = Settings.read()
    if settings.peak_limit is not None:
        _allow_another_recompile()
        _warn_of_cuda_graphs()
    if not settings.plans_for_peak:
        return compiled

    @functools.wraps(compiled)
    def call(args: list[Any]) -> Sequence[Any]:
        if is_being_traced():
            return compiled(args)
        if (saving := SavingMode.current()) is SavingMode.HOOKS:
            warn_once(
                "Saved-tensor hooks are active, and the memory plan does not count "
                "what they allocate. A compiled backward unpacks all of its saved "
                "tensors at once, so the limit can be passed. Remove the hooks, or "
                "leave room."
            )
        first_node, token = torch.autograd._get_sequence_nr(), object()
        results = compiled(args)

        def on_event(event: BackwardEvent, tangents: Any) -> None:
            if event == "backward" and token in _waiting and len(_waiting) > 1:
                warn_once(
                    'activation_memory_peak_limit and the "peak" solver plan one call '
                    "of one graph, but this step keeps several alive at once (graph "
                    "breaks, blocks compiled one by one, or DDP), so its peak is "
                    "higher. Set step_memory_limit, which covers the whole step."
                )
            elif event == "retained":
                warn_once(
                    "A backward with retain_graph=True frees nothing that was saved, "
                    "and the memory plan did not foresee that, so the limit can be "
                    "passed. Leave room."
                )
            _waiting.discard(token)

        node = follow_backward(results, first_node, on_event)
        if node is not None and saving is not SavingMode.CHECKPOINT:
            _waiting.add(token)
        return results

    return call
