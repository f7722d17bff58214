"""Find the tensors that autograd has saved, and stand in for them.

Each is hooked on its own, once its tape has ended. Default saved-tensor hooks would
clash with the script's, are refused by ``torch.func``, and would hand a custom function
other objects than it has saved.
"""

import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.function import BackwardCFunction

from ...memory.pages import Page
from .buffers import Buffer, layout_of


# Torch 2.9 cannot show what a node has saved without running the script's hooks.
IS_SUPPORTED = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")


class Slot(NamedTuple):
    """One tensor that a node has saved, with no hook of the script's."""

    node: Any
    name: str
    raw: Any
    tensor: Tensor

    def may_be_hooked(self) -> bool:
        """A custom backward may write to it unseen. An edit has to stay an error."""
        if self.node is None or isinstance(self.node, BackwardCFunction):
            return self.node is None
        try:
            if self.tensor._version:
                getattr(self.node, self.name.removeprefix("_raw"))
        except RuntimeError:
            return False
        return True


@functools.cache
def _slot_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def slots_since(first_node: int, results: Iterable[Tensor]) -> Iterator[Slot]:
    """Those of the nodes behind ``results``, back to that sequence number."""
    stack, seen = [result.grad_fn for result in results], set()
    while stack:
        node: Any = stack.pop()
        if node is None or node in seen or node._sequence_nr() < first_node:
            continue
        seen.add(node)
        stack += [earlier for earlier, _ in node.next_functions]
        for name in _slot_names(node.__class__):
            try:
                found = getattr(node, name)
            except RuntimeError:  # a backward has freed it
                continue
            for raw in found if isinstance(found, tuple) else (found,):
                is_unhooked = raw is not None and raw.unpack_hook is None
                if is_unhooked and (tensor := raw.data) is not None:
                    yield Slot(node, name, raw, tensor)


def holders_of(pages: Iterable[Page]) -> Iterator[Slot]:
    """A page's watcher may keep a ``tensor`` for later, and take hooks as a node's
    does.
    """
    for page in pages:
        for holder in (watcher() for watcher in page.watchers or ()):
            if hasattr(holder, "register_hooks"):
                yield Slot(None, "", holder, holder.tensor)  # type: ignore[union-attr]


class Saved:
    """What a node holds in place of a tensor."""

    __slots__ = (
        "tape",
        "buffer",
        "kept",
        "layout",
        "counter",
        "version",
        "__weakref__",
    )

    def __init__(self, tape: Any, buffer: Buffer, slot: Slot, empty: Tensor) -> None:
        """``empty`` is a tensor with no elements, on the same device."""
        self.tape, self.layout = tape, layout_of(slot.tensor)
        self.buffer: Buffer | None = buffer
        self.kept: Any = None
        # It shares the tensor's version, but not its memory.
        self.counter, self.version = slot.tensor.detach(), slot.tensor._version
        self.counter.data = empty
        buffer.saves.append(weakref.ref(self))
        # The node keeps the first function as well, which must not hold on to ``self``.
        packed = [self]
        slot.raw.register_hooks(lambda _: packed.pop(), Saved.unpack)

    def keep(self, storage: UntypedStorage) -> None:
        self.kept, self.buffer = storage, None

    def unpack(self) -> Tensor:
        if self.counter._version != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been "
                f"modified by an inplace operation: [{self.layout.dtype} "
                f"{list(self.layout.shape)}] is at version {self.counter._version}; "
                f"expected version {self.version} instead."
            )
        buffer = self.buffer
        return self.layout.on(self.kept if buffer is None else self.tape.read(buffer))
