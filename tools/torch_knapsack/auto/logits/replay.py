"""Give compiled results a second way back through autograd, by running their ops again.

A compiled graph has no second derivative, and shows none of its inner tensors to hooks.
So its results pass through a *gate*. Normally the gate hands their gradients on to the
compiled backward. When that will not do, it runs the same ops eagerly, and hands their
gradients straight to the inputs.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node


class Replay(Protocol):
    def is_needed(self) -> bool:
        """Asked as each backward reaches the gate."""

    def release(self) -> None:
        """No other backward will reach the gate."""

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The results, computed eagerly."""


def compiled_node_behind(results: Sequence[Tensor], first_node: int) -> Node | None:
    """``first_node`` is autograd's sequence number from before the compiled call."""
    stack = [result.grad_fn for result in results]
    while stack:
        node = stack.pop()
        if node is not None and first_node <= node._sequence_nr() < 2**62:
            if node.name() == "CompiledFunctionBackward":
                return node
            stack += [following for following, _ in node.next_functions]
    return None


def _silence(node: Any) -> None:
    """In this backward ``node`` gets no gradients, so let it return none, not zeros.

    Its zeros would carry a second derivative that raises.
    """
    task = torch._C._current_graph_task_id()

    def hook(made: tuple[Any, ...], given: tuple[Any, ...]) -> Any:
        handle.remove()
        is_idle = all(gradient is None for gradient in given)
        if is_idle and task == torch._C._current_graph_task_id():
            return (None,) * len(made)

    handle = node.register_hook(hook)


def replayed_gradients(
    replay: Replay, inputs: Sequence[Tensor], gradients: Sequence[Tensor | None]
) -> list[Tensor | None]:
    is_differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep one input's gradient from counting what flows through another.
        inputs = [t.view_as(t) if t.requires_grad else t for t in inputs]
        results = replay.run(inputs)
    pairs = [(r, g) for r, g in zip(results, gradients) if g is not None]
    found = iter(
        torch.autograd.grad(
            [result for result, _ in pairs],
            [t for t in inputs if t.requires_grad],
            [gradient for _, gradient in pairs],
            create_graph=is_differentiable,
            allow_unused=True,
        )
    )
    return [next(found) if t.requires_grad else None for t in inputs]


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, replay: Replay, node: Node | None, count: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.replay, ctx.node = replay, node
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors[count:])
        # Autograd would make a view of a tensor returned as it is, and forbid changes.
        return tuple(result.detach() for result in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        nothing = [None] * len(ctx.needs_input_grad)
        if not ctx.replay.is_needed() or all(g is None for g in gradients):
            if not torch._C._autograd._get_current_graph_task_keep_graph():
                ctx.replay.release()
            # So the compiled backward is its parameters' only user.
            ctx.live_edges = torch._C._current_graph_task_id(), len(gradients)
            return None, None, None, *gradients, *nothing[3 + len(gradients) :]
        if ctx.node is not None:
            _silence(ctx.node)
        found = replayed_gradients(ctx.replay, ctx.saved_tensors, gradients)
        return *nothing[: 3 + len(gradients)], *found


def gated(
    results: Sequence[Tensor],
    inputs: Sequence[Tensor],
    replay: Replay,
    node: Node | None,
) -> Sequence[Tensor]:
    """``results``, which the compiled ``node`` has made from ``inputs``."""
    return _Gate.apply(replay, node, len(results), *results, *inputs)
