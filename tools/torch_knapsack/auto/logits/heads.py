"""Have a head return deferred logits."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn, Tensor
from torch.nn import functional

from ..process import Autocast
from .ops import outcome_of
from .recipes import Leaf, Op, private_copy, Recipe
from .record import is_worth_slicing, may_defer
from .tensor import Deferred


# The width from which a layer that widens at all is taken for a vocabulary's.
_VOCABULARY = 8192


class _Borrowed(threading.local):
    # While a root runs, the weights that recipes read with no copy of their own.
    leaves: list[weakref.ref[Leaf]] | None = None


_borrowed = _Borrowed()


def is_wide(outputs: int, inputs: int) -> bool:
    """Wider than an MLP's hidden layer usually is."""
    return outputs > 4 * inputs or outputs >= max(_VOCABULARY, inputs + 1)


def is_a_head(module: nn.Module) -> bool:
    return (
        type(module).forward is nn.Linear.forward
        and "forward" not in vars(module)
        and not module._backward_hooks
        and is_wide(module.out_features, module.in_features)  # type: ignore[arg-type]
    )


@contextlib.contextmanager
def weights_unchanged() -> Iterator[None]:
    """A root runs inside this. Logits that outlive it get a copy of their weights.

    Nothing tells of every change to a weight, so the copy cannot wait for one.
    """
    leaves: list[weakref.ref[Leaf]] = []
    _borrowed.leaves = leaves
    try:
        yield
    finally:
        _borrowed.leaves = None
    for ref in leaves:
        if (leaf := ref()) is not None:
            leaf.stop_borrowing()


def _weight(tensor: Tensor, keeps_gradient: bool) -> Leaf:
    # With several ranks, FSDP may free a weight as soon as its module returns.
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    if _borrowed.leaves is None or has_ranks or tensor.is_inference():
        return Leaf(private_copy(tensor, keeps_gradient))
    leaf = Leaf(tensor, is_borrowed=True)
    _borrowed.leaves.append(weakref.ref(leaf))
    return leaf


def linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``functional.linear``, put off if that is likely to save memory."""
    weights = [weight] if bias is None else [weight, bias]
    is_plain = all(
        type(t) in (Tensor, nn.Parameter)
        and t.layout == torch.strided
        and not t.is_nested
        for t in (hidden, *weights)
    )
    # With few rows, the logits take less than the copy of the weights would.
    if is_plain and may_defer() and 2 * hidden.numel() > weight.size(-1) ** 2:
        keeps_gradient = torch.is_grad_enabled() and any(
            t.requires_grad for t in (hidden, *weights)
        )
        op = Op(functional.linear, keeps_gradient, Autocast.current(hidden.device.type))
        outcome = outcome_of(op, ((hidden, *weights), ()))
        if (
            outcome
            and outcome.layout
            and is_worth_slicing(outcome.nbytes, hidden.device)
        ):
            hidden = private_copy(hidden, keeps_gradient)
            args = Leaf(hidden), *(_weight(t, keeps_gradient) for t in weights)
            recipe = Recipe(op, (args, ()), outcome.nbytes)
            hooked = hidden if hidden.requires_grad else None
            return Deferred.of(recipe, outcome.layout, hidden=hooked)
    return functional.linear(hidden, weight, bias)


def forward(module: Any, input: Tensor) -> Tensor:
    return linear(input, module.weight, module.bias)
