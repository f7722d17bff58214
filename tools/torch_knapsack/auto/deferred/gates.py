"""Keep deferred gradients from the autograd nodes that are not PyTorch's own.

Those may use a gradient's memory with no op, and ``AccumulateGrad`` would store it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch


_MARK = "torch_knapsack_gate"


def is_safe(node: Any) -> bool:
    name = type(node).__name__
    is_builtin = getattr(torch._C._functions, name, None) is type(node)
    return is_builtin and name != "AccumulateGrad"


def _gate(ordinary: Callable[[Any], Any], gradients: tuple[Any, ...]) -> Any:
    node: Any = torch._C._current_autograd_node()
    node.metadata.pop(_MARK).remove()
    if not is_safe(node):
        return tuple(map(ordinary, gradients))
    if any(type(gradient) not in (torch.Tensor, type(None)) for gradient in gradients):
        guard_the_next_nodes(ordinary)  # it may hand a gradient on as it is
    return None


def guard_the_next_nodes(ordinary: Callable[[Any], Any]) -> None:
    """Put a gate before each node that gets the running node's gradients.

    ``ordinary`` reads such a gradient, and returns any other as it is.
    """
    running: Any = torch._C._current_autograd_node()
    if running is not None:
        for node, _ in running.next_functions:
            if node is not None and _MARK not in node.metadata:
                gate = functools.partial(_gate, ordinary)
                node.metadata[_MARK] = node.register_prehook(gate)
