"""The contents of a storage between two writes, and views of those contents."""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ...memory.link import bytes_in
from ...memory.pages import Page, plainly


# Up to this size a storage is copied freely, as a batch norm's statistics are.
SMALL = 2**15


class Layout(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    def on(self, storage: UntypedStorage) -> Tensor:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
            return tensor.set_(storage, self.offset, self.shape, self.stride)


def layout_of(tensor: Any) -> Layout:
    return Layout(tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)


def is_plain(tensor: Tensor) -> bool:
    """Whether a dense tensor's layout and storage are all that there is to it."""
    is_lazy = tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor()
    return not (is_lazy or tensor.is_quantized or tensor.is_nested)


def copy_of(storage: UntypedStorage) -> UntypedStorage:
    with plainly():
        source = bytes_in(storage)
    with torch.no_grad():
        return source.clone().untyped_storage()


class Buffer:
    """Contents that are in ``storage``, or that ``maker`` can rebuild, or both.

    Only what a backward may still need is alive: a saved tensor refers to its buffer, a
    buffer to its maker, and a maker to its operands' buffers.
    """

    __slots__ = (
        *("storage", "maker", "page", "size", "number", "readers", "saves", "tape"),
        *("is_made", "is_blank", "is_lost", "checksum", "label", "__weakref__"),
    )

    def __init__(self, tape: weakref.ref[Any], page: Page, number: int) -> None:
        self.storage: UntypedStorage | None = None
        self.maker: Any = None
        self.tape, self.number, self.size = tape, number, page.size
        self.label = page.label
        # How many notes read it, and the saved tensors that are views of it.
        self.readers = 0
        self.saves: list[weakref.ref[Any]] = []
        # Whether a note has made it, and whether that op left it uninitialized.
        self.is_made = self.is_blank = False
        # Set while its tape records, if its contents will be gone by the backward and
        # cannot be rebuilt. No note that reads it can then be replayed.
        self.is_lost = False
        self.checksum: int | None = None
        self.watch(page)

    def watch(self, page: Page) -> None:
        """Note that ``page`` has this buffer's contents, until the next write to it."""
        self.page: Page | None = page
        page.watch(weakref.ref(self))

    def __call__(self) -> None:
        """Called before a write to its storage. It copies what is still needed."""
        page, self.page = self.page, None
        if page is None or (storage := page()) is None:
            return
        # Saved tensors get the storage itself. As in eager mode, the backward then
        # reads the new values after a write through ``.data``, and otherwise raises.
        while self.saves:
            if (saved := self.saves.pop()()) is not None:
                saved.replace(functools.partial(saved.layout.on, storage))
        tape = self.tape()
        is_needed = self.maker is None and self.readers and tape is not None
        if is_needed and (self.size <= SMALL or not tape.do_without(self)):  # type: ignore[union-attr]
            self.storage = copy_of(storage)
        else:
            self.storage = None

    def before_set_data(self, tensor: Tensor) -> None:
        """A node that has saved ``tensor`` itself will read its new ``.data``."""
        for saved in [ref() for ref in self.saves]:
            if saved is not None and saved.original() is tensor:
                saved.replace(lambda: tensor)


class View(NamedTuple):
    """An operand of a note."""

    buffer: Buffer
    layout: Layout
