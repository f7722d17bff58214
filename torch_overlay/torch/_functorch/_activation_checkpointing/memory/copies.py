"""Copy pages beside the compute, so that a later move only has to swap a pointer.

NOTE [A copy is a guess until it is used]

A page stays where it is while it is copied, so a kernel that the pager does not see
finds whole values. But such a kernel may write to the page, during the copy or after
it. No version counts those writes, and yet they leave a trace: C++ has to ask a storage
for a mutable pointer, and that ends the storage's copy-on-write state.

So a storage is *sealed* when its copy starts. It is put in that state with no other
owner, which PyTorch ends for free. The copy is used only if the seal is still whole.
"""

import enum
from dataclasses import dataclass
from typing import Any

import torch
from torch import UntypedStorage

from .clock import Clock
from .host import Block
from .ledger import Ledger
from .link import bytes_in, Link
from .pages import Page, Place, plainly
from .swap import address_of


# The newest copies are never discarded to make room on the host, up to this share of
# the pinned memory. Their pages have just been fetched, and may leave again soon.
_SPARED = 1 / 32


class CopyState(enum.Enum):
    LEAVING = "a resident page is being copied to the host"
    ON_HOST = "the host has the values of a resident page"
    ARRIVING = "an evicted page is being copied to the device, or has been"


@dataclass(slots=True)
class Copy:
    state: CopyState
    # Where the copy is: a ``Block`` on the host, or if ARRIVING, a storage on the
    # device.
    memory: Any
    # While it is in flight: the event and the reckoned time of its end, and its source,
    # which must not be freed yet.
    event: Any = None
    end: float = 0
    source: UntypedStorage | None = None
    # Whether its page is expected to be evicted. If not, the copy may be discarded to
    # make room on the host.
    is_wanted: bool = False
    is_spoiled: bool = False
    # For a prefetch: its start and the expected use, as places on the guide's timeline.
    since: int = 0
    due: int = 0


def _seal(storage: UntypedStorage) -> bool:
    try:
        bytes_in(storage)._lazy_clone()
    except RuntimeError:  # its memory is not an ordinary allocator's
        return False
    return True


class Copies:
    """The copies of one device's pages. The caller holds the pager's lock."""

    def __init__(self, link: Link, ledger: Ledger, clock: Clock) -> None:
        self._link, self._ledger, self._clock = link, ledger, clock
        # The pages that have a copy, by their id, the oldest copy first.
        self.pages: dict[int, Page] = {}
        ledger.on_free.append(self.discard)

    def _add(self, page: Page, storage: UntypedStorage, copy: Copy) -> None:
        page.copy, self.pages[id(page)] = copy, page
        if page.place is Place.RESIDENT:
            self._link.share(storage)  # ``record_stream`` ignores a sealed storage
        copy.is_spoiled = not _seal(storage)

    def new_block(self, size: int) -> Block:
        """Allocate on the host. Unwanted copies are discarded before more is pinned."""
        host = self._link.host
        spared = _SPARED * host.reserved
        for page in () if host.has_room(size) else list(self.pages.values())[::-1]:
            if page.copy.state is CopyState.ON_HOST and not page.copy.is_wanted:
                if spared > 0:
                    spared -= page.size
                    continue
                self.discard(page)
                if host.has_room(size):
                    break
        return host.allocate(size)

    def send(self, page: Page, storage: UntypedStorage) -> None:
        block = self.new_block(size := storage.nbytes())
        copy = Copy(CopyState.LEAVING, block, source=storage, is_wanted=True)
        target = self._link.host.bytes_of(block, size)
        copy.event = self._link.copy_beside(target, bytes_in(storage))
        copy.end = self._clock.copy(size, is_outward=True)
        self._add(page, storage, copy)

    def prefetch(
        self, page: Page, storage: UntypedStorage, memory: UntypedStorage
    ) -> None:
        copy = Copy(CopyState.ARRIVING, memory, source=storage)
        source = storage._host_memory  # type: ignore[attr-defined]
        copy.event = self._link.copy_beside(bytes_in(memory), source)
        copy.end = self._clock.copy(memory.nbytes(), is_outward=False)
        self._ledger.arriving += page.size
        self._add(page, storage, copy)

    def keep(self, page: Page, storage: UntypedStorage, block: Block) -> None:
        """Keep the block that a page has just been fetched from, as its copy."""
        self._add(page, storage, Copy(CopyState.ON_HOST, block))

    def finish(self, copy: Copy) -> None:
        """Order all later work after the copy."""
        if copy.event is not None:
            self._link.wait(copy.event)
            self._clock.wait(copy.end)
        copy.event = copy.source = None
        if copy.state is CopyState.LEAVING:
            copy.state = CopyState.ON_HOST

    def finish_all(self) -> None:
        for page in list(self.pages.values()):
            if page.copy is not None:
                self.finish(page.copy)

    def _remove(self, page: Page) -> Copy:
        self.finish(copy := page.copy)
        page.copy = None
        del self.pages[id(page)]
        if copy.state is CopyState.ARRIVING:
            self._ledger.arriving -= self._ledger.rounded(copy.memory.nbytes())
        return copy

    def discard(self, page: Page) -> None:
        """Drop the copy of a page that is about to be written, or has been freed."""
        if page.copy is None:
            return
        page.copy.is_spoiled = True
        if page.copy.event is not None and self._link.note_stream():
            return  # nothing can wait inside the capture of a CUDA graph
        if (copy := self._remove(page)).state is CopyState.ON_HOST:
            self._link.host.free(copy.memory)
        self.unseal(page)

    def is_valid(self, page: Page) -> bool:
        """Whether the page's copy has its current values. A stale one is discarded."""
        if page.copy is None:
            return False
        if not page.copy.is_spoiled and (storage := page()) is not None:
            with plainly():
                if torch._C._is_cow_tensor(bytes_in(storage)):  # type: ignore[attr-defined]
                    return True
        self.discard(page)
        return False

    def unseal(self, page: Page) -> None:
        if (storage := page()) is not None:
            address_of(storage)

    def seal_again(self, page: Page) -> None:
        """Restore the seal that ``unseal`` took off for an op that only reads."""
        if page.copy is not None and (storage := page()) is not None:
            with plainly():
                _seal(storage)

    def take(self, page: Page) -> Any:
        """Hand over the memory of the page's copy; None if it has no valid copy."""
        return self._remove(page).memory if self.is_valid(page) else None

    def discard_all(self, state: CopyState | None = None) -> None:
        self._link.await_side_streams()  # Ctrl-C may have kept a copy off the record
        for page in list(self.pages.values()):
            if state in (None, page.copy.state):
                self.discard(page)
