"""The script's tensors that a recipe reads, which the script may change meanwhile."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..process import version_of, watch_writes


class _WithValues(torch.autograd.Function):
    """``values``, whose gradient goes to ``tensor``."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Original:
    """Watches one of the script's tensors, without keeping it alive.

    A recipe has to read the values that the tensor had. But eager mode's backward would
    read the tensor itself, and so would see an edit that autograd does not notice, such
    as one through ``.data``.
    """

    def __init__(self, tensor: Tensor, is_borrowed: bool) -> None:
        self._tensor, self._version = weakref.ref(tensor), version_of(tensor)
        self._is_borrowed, self._is_released = is_borrowed, False
        # From the first write on: the tensor, and if it is borrowed, its old values.
        self.edited: Any = None
        self._old: Tensor | None = None
        self.leaf: Any = lambda: None
        self.is_watched = watch_writes(tensor, self._before_write)

    def _before_write(self) -> None:
        is_needed = not self._is_released or (
            self.leaf() and self.leaf().original is self
        )
        if (tensor := self._tensor()) is not None and is_needed:
            with torch.inference_mode(False), torch.no_grad():
                self.edited, self._old = (
                    tensor,
                    tensor.clone() if self._is_borrowed else None,
                )

    def release(self) -> None:
        """No backward will ask any more. Its leaf still may."""
        self._is_released = True

    def is_edited(self) -> bool:
        """Whether it may have been, in a way that autograd has not noticed."""
        tensor = self.edited
        if tensor is None or version_of(tensor) != self._version:
            return False
        return tensor.untyped_storage().nbytes() > 0  # FSDP has only freed it

    def as_it_was(self, tensor: Tensor) -> Tensor:
        """``tensor`` is a recipe's input: a copy, or else the borrowed tensor."""
        if self._old is None:
            return tensor
        with torch.inference_mode(False), torch.enable_grad():
            return _WithValues.apply(tensor, self._old)


class _Lent(threading.local):
    # While a root runs, the leaves that have no copy of their own.
    leaves: list[weakref.ref[Leaf]] | None = None


_lent = _Lent()


class Leaf:
    """An ordinary tensor that a recipe reads. Its values never change."""

    def __init__(self, tensor: Tensor, original: Original | None = None) -> None:
        self._tensor, self.original = tensor, original
        if original is not None:
            original.leaf = weakref.ref(self)

    @property
    def tensor(self) -> Tensor:
        return self.original.as_it_was(self._tensor) if self.original else self._tensor

    @staticmethod
    def copy_of(tensor: Tensor, keeps_gradient: bool) -> Leaf:
        """The copy is never an inference tensor, since a backward may save it."""
        with torch.inference_mode(False), torch.set_grad_enabled(keeps_gradient):
            return Leaf(
                tensor.clone(), Original(tensor, False) if keeps_gradient else None
            )

    @staticmethod
    def borrowing(weight: Tensor, keeps_gradient: bool) -> Leaf:
        """A weight is large, so it is copied only if the leaf outlives its root."""
        # With several ranks, FSDP may free a weight as soon as its module returns.
        has_ranks = (
            torch.distributed.is_available() and torch.distributed.is_initialized()
        )
        may_borrow = (
            isinstance(weight, torch.nn.Parameter) and not weight.is_inference()
        )
        if _lent.leaves is not None and may_borrow and not has_ranks:
            leaf = Leaf(weight, original := Original(weight, True))
            if original.is_watched:
                _lent.leaves.append(weakref.ref(leaf))
                return leaf
        return Leaf.copy_of(weight, keeps_gradient)

    def stop_borrowing(self) -> None:
        if self.original is not None and self.original.edited is None:
            copy = Leaf.copy_of(self._tensor, True)
            self._tensor, self.original = copy._tensor, copy.original


@contextlib.contextmanager
def lending_weights() -> Iterator[None]:
    """A root runs inside this. Logits that outlive it get a copy of their weights.

    An optimizer's own kernel may write to a weight unseen, so the copy cannot wait.
    """
    leaves: list[weakref.ref[Leaf]] = []
    _lent.leaves = leaves
    try:
        yield
    finally:
        _lent.leaves = None
    for ref in leaves:
        if (leaf := ref()) is not None:
            leaf.stop_borrowing()
