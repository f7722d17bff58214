"""Warn of what only a running step shows: that a graph's plan does not bound it."""

from __future__ import annotations

import functools
import logging
import weakref
from typing import Any, TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Callable


log = logging.getLogger(__name__)


@functools.cache
def warn_once(message: str) -> None:
    log.warning("%s", message)


def check_saved_tensor_hooks(warn: bool = True) -> bool:
    """Warn of hooks that the plan does not count. True inside a checkpoint."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if not hooks or isinstance(hooks[0], torch.fx.GraphModule):  # those are compiled in
        return False
    if getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint":
        return True
    if warn:
        warn_once(
            "Saved-tensor hooks are active, and the memory plan does not count what "
            "they allocate. A compiled backward unpacks all of its saved tensors at "
            "once, so the limit can be passed. Remove the hooks, or leave room."
        )
    return False


def warn_of_cuda_graphs() -> None:
    if torch._inductor.config.triton.cudagraphs:
        warn_once(
            "CUDA graphs keep a pool of their own, which the memory limit does not "
            "count, so it can be passed. Use a torch.compile mode without them."
        )


def warn_of_retained_graph() -> None:
    warn_once(
        "A backward with retain_graph=True frees nothing that was saved, and the "
        "memory plan did not foresee that, so the limit can be passed. Leave room."
    )


def is_compiled_node(node: Any) -> bool:
    return hasattr(getattr(node, "_forward_cls", None), "compiled_fw")


def _expose_double_backward(tangents: Any) -> Any:
    """Before torch 2.13, it is refused only if the backward reads a tensor with a grad.

    A plan may save none, and the second derivative would then be dropped in silence.
    """
    if not torch.is_grad_enabled():
        return None
    return tuple(
        t if t is None or t.requires_grad else t.detach().requires_grad_()
        for t in tangents
    )


def follow_backward(
    results: Any, first_node: int, on_event: Callable[[str, Any], None]
) -> bool:
    """Report what becomes of a compiled call's backward. False if it has none.

    ``first_node`` is autograd's sequence number from before the call. The events are
    "backward", with the tangents, and then "done" or "retained"; and at last "dropped".
    """
    # A result may be a view or a wrapper of what the compiled function returned.
    stack = [getattr(result, "grad_fn", None) for result in results]
    while stack:
        node = stack.pop()
        if node is None or not first_node <= node._sequence_nr() < 2**62:
            continue
        if not is_compiled_node(node):
            stack += [following for following, _ in node.next_functions]
            continue

        def after(*_: Any) -> None:
            retained = torch._C._autograd._get_current_graph_task_keep_graph()
            on_event("retained" if retained else "done", ())

        node.register_prehook(lambda tangents: on_event("backward", tangents))
        node.register_prehook(_expose_double_backward)
        node.register_hook(after)
        weakref.finalize(node, on_event, "dropped", ()).atexit = False
        return True
    return False


def is_being_traced() -> bool:
    """Under DDP, a compiled function is also called on fake tensors."""
    return torch._guards.TracingContext.try_get() is not None


# The calls of graphs planned for a peak whose backward is still to come.
_waiting: set[object] = set()


def checking_calls(compiled: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compiled)
    def call(*args: Any) -> Any:
        if is_being_traced():
            return compiled(*args)
        is_checkpointed = check_saved_tensor_hooks()
        first_node, token = torch.autograd._get_sequence_nr(), object()
        results = compiled(*args)

        def on_event(event: str, tangents: Any) -> None:
            if event == "backward" and token in _waiting and len(_waiting) > 1:
                warn_once(
                    'activation_memory_peak_limit and the "peak" solver plan one call '
                    "of one graph, but this step keeps several alive at once (graph "
                    "breaks, blocks compiled one by one, or DDP), so its peak is "
                    "higher. Set step_memory_limit, which covers the whole step."
                )
            elif event == "retained":
                warn_of_retained_graph()
            _waiting.discard(token)

        if follow_backward(results, first_node, on_event) and not is_checkpointed:
            _waiting.add(token)
        return results

    return call
