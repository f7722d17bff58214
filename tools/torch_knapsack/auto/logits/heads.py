"""Have a head return deferred logits."""

from typing import Any

import torch
from torch import nn, Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from ..process import Autocast
from .operands import Leaf
from .ops import outcome_of
from .recipes import Op, Recipe
from .record import is_worth_slicing, may_defer
from .tensor import Deferred


# The width from which a layer that widens at all is taken for a vocabulary's.
_VOCABULARY = 8192
# No MLP's hidden layer is this many times as wide as its input.
_WIDER_THAN_ANY_MLP = 16

_is_repeated = WeakIdKeyDictionary()


def is_wide(outputs: int, inputs: int) -> bool:
    """Wider than an MLP's hidden layer usually is."""
    return outputs > 4 * inputs or outputs >= max(_VOCABULARY, inputs + 1)


def is_a_head(module: Any, root: Any) -> bool:
    """A hook has to get real tensors, and a layer that a model repeats is no head."""
    if not isinstance(module, nn.Linear):
        return False
    if type(module).forward is not nn.Linear.forward or "forward" in vars(module):
        return False
    shape = module.out_features, module.in_features
    if not is_wide(*shape) or module._compiled_call_impl is not None:
        return False
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks
    if (
        any(hooks)
        or module._backward_pre_hooks
        or nn.modules.module._has_any_global_hook()
    ):
        return False
    if module not in _is_repeated:
        layers = (m for m in root.modules() if isinstance(m, nn.Linear))
        twins = sum((m.out_features, m.in_features) == shape for m in layers)
        _is_repeated[module] = twins > 1 and shape[0] < _WIDER_THAN_ANY_MLP * shape[1]
    return not _is_repeated[module]


def linear(
    hidden: Tensor, weight: Tensor, bias: Tensor | None = None, is_decided: bool = False
) -> Tensor:
    """``functional.linear``, put off if holding the result whole would force paging.

    If that ``is_decided``, it is put off wherever it can be.
    """
    weights = [weight] if bias is None else [weight, bias]
    is_plain = all(
        type(t) in (Tensor, nn.Parameter)
        and t.layout == torch.strided
        and not t.is_nested
        for t in (hidden, *weights)
    )
    nbytes = (
        hidden.numel() // max(weight.size(-1), 1) * len(weight) * hidden.element_size()
    )
    # With few rows, the logits take less than the copy of the weights would.
    is_large = is_plain and 2 * hidden.numel() > weight.size(-1) ** 2
    if (
        is_large
        and (is_decided or is_worth_slicing(nbytes, hidden.device))
        and may_defer()
    ):
        keeps_gradient = torch.is_grad_enabled() and any(
            t.requires_grad for t in (hidden, *weights)
        )
        op = Op(functional.linear, keeps_gradient, Autocast.current(hidden.device.type))
        outcome = outcome_of(op, ((hidden, *weights), ()))
        if outcome and outcome.layout:
            args = (
                Leaf.copy_of(hidden, keeps_gradient),
                *(Leaf.borrowing(tensor, keeps_gradient) for tensor in weights),
            )
            recipe = Recipe(op, (args, ()), outcome.nbytes)
            hooked = args[0].tensor if args[0].tensor.requires_grad else None
            return Deferred.of(recipe, outcome.layout, hidden=hooked)
    return functional.linear(hidden, weight, bias)
