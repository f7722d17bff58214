"""Follow a call of a compiled graph from its forward to the end of its backward."""

import enum
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from ..graphs.autograd_nodes import is_compiled_node


# A compiled graph as AOTAutograd calls it. It empties the list, to free its inputs.
BoxedFunction = Callable[[list[Any]], Sequence[Any]]
# A backward starts, and is "done" or "retained" for another. At last autograd's node is
# "dropped", whether or not any backward ran.
BackwardEvent = Literal["backward", "done", "retained", "dropped"]


class SavingMode(enum.Enum):
    """What becomes of the tensors that autograd saves now."""

    PLAIN = "they are kept"
    CHECKPOINT = "a checkpoint of the user's drops them, or is rebuilding them"
    HOOKS = "saved-tensor hooks of the user's pack them"

    @staticmethod
    def current() -> "SavingMode":
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        # Hooks that are FX graphs are compiled into the graph that they pack for.
        if not hooks or isinstance(hooks[0], torch.fx.GraphModule):
            return SavingMode.PLAIN
        is_checkpoint = (
            getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
        )
        return SavingMode.CHECKPOINT if is_checkpoint else SavingMode.HOOKS


def _expose_double_backward(tangents: Any) -> Any:
    """Make the tangents require a gradient, so that a double backward raises.

    Before torch 2.13, it raises only if the backward reads a tensor with a gradient. A
    plan may save none, and the second derivative would then be dropped in silence.
    """
    if not torch.is_grad_enabled():
        return None
    return tuple(
        t if t is None or t.requires_grad else t.detach().requires_grad_()
        for t in tangents
    )


def _compiled_node_of(results: Sequence[Any], first_node: int) -> Any:
    """The compiled graph's node behind ``results``, which may be views; or None."""
    stack = [getattr(result, "grad_fn", None) for result in results]
    while stack:
        node = stack.pop()
        if node is not None and first_node <= node._sequence_nr() < 2**62:
            if is_compiled_node(node):
                return node
            stack += [following for following, _ in node.next_functions]
    return None


def follow_backward(
    results: Sequence[Any],
    first_node: int,
    on_event: Callable[[BackwardEvent, Any], None],
) -> object | None:
    """Report what becomes of a compiled call's backward, and return its node, if any.

    ``first_node`` is autograd's sequence number from before the call. ``on_event`` gets
    the tangents as the backward starts, and its results as it ends.
    """
    node = _compiled_node_of(results, first_node)
    if node is None:
        return None

    def after(gradients: Any, _: Any) -> None:
        retained = torch._C._autograd._get_current_graph_task_keep_graph()
        on_event("retained" if retained else "done", gradients)

    node.register_prehook(lambda tangents: on_event("backward", tangents))
    node.register_prehook(_expose_double_backward)
    node.register_hook(after)
    weakref.finalize(node, on_event, "dropped", ()).atexit = False
    return node


def is_being_traced() -> bool:
    """Whether the call is on fake tensors, as DDP makes one while it compiles."""
    return torch._guards.TracingContext.try_get() is not None
