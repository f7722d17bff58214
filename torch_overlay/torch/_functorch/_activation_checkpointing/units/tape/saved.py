"""Find the tensors that autograd has saved, and stand in for them.

Each is hooked on its own, once its tape has ended. Default saved-tensor hooks would
clash with the script's, are refused by ``torch.func``, and would hand a custom function
other objects than it has saved.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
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
        """False for a custom function's tensor, which its backward may write to unseen.

        Also False if the tensor has been edited in place since it was saved. Autograd
        has to raise that error in the backward, and a hook would hide it.
        """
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


def _node_of(tensor: Tensor) -> Any:
    """A view saves nothing, and its own ``grad_fn`` may raise after an edit."""
    return (tensor if tensor._base is None else tensor._base).grad_fn


def slots_since(first_node: int, results: Iterable[Tensor]) -> Iterator[Slot]:
    """Those of the nodes behind ``results``, back to that sequence number."""
    stack, seen = [_node_of(result) for result in results], set()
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
    """The watchers of those pages that hold a ``tensor``, and take hooks like a node.

    A deferred tensor holds its operands that way, so tapes can drop those too.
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
        "original",
        "_get",
        "layout",
        "counter",
        "version",
        "__weakref__",
    )

    def __init__(self, tape: Any, buffer: Buffer, slot: Slot, empty: Tensor) -> None:
        """Take the slot's place. ``empty`` is an empty tensor on the same device."""
        self.tape, self.layout = tape, layout_of(slot.tensor)
        self.buffer: Buffer | None = buffer
        self.original = weakref.ref(slot.tensor)
        self._get: Any = None
        # It shares the tensor's version, but not its memory.
        self.counter, self.version = slot.tensor.detach(), slot.tensor._version
        self.counter.data = empty
        buffer.saves.append(weakref.ref(self))
        # The node keeps the pack hook even after its backward. So the hook gives up
        # ``self`` when it is called, or the buffer would never be freed.
        packed = [self]
        slot.raw.register_hooks(lambda _: packed.pop(), Saved.unpack)

    def replace(self, get: Callable[[], Tensor]) -> None:
        """From now on, the backward gets its tensor from ``get``, and not the tape."""
        if (buffer := self.buffer) is not None:
            buffer.saves = [ref for ref in buffer.saves if ref() is not self]
        self._get, self.buffer = get, None

    def unpack(self) -> Tensor:
        if self.version not in (None, self.counter._version):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been "
                f"modified by an inplace operation: [{self.layout.dtype} "
                f"{list(self.layout.shape)}] is at version {self.counter._version}; "
                f"expected version {self.version} instead."
            )
        buffer = self.buffer
        return self._get() if buffer is None else self.layout.on(self.tape.read(buffer))


def register_hooks(original: Any, raw: Any, pack_hook: Any, unpack_hook: Any) -> None:
    """Wraps ``SavedTensor.register_hooks``, which refuses a second pair of hooks."""
    if IS_SUPPORTED and raw.unpack_hook is Saved.unpack:
        with torch.no_grad():
            packed = pack_hook(raw.data.unpack())
        raw.data.replace(functools.partial(unpack_hook, packed))
        raw.data.version = None  # autograd checks no hooked tensor for edits
    else:
        original(raw, pack_hook, unpack_hook)
