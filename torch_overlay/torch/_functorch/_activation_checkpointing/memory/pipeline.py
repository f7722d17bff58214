"""Move pages beside the compute, in both directions at once.

An ordinary move waits for all streams, since a kernel that the pager does not see might
use the page. That cannot happen while PyTorch's own optimizer runs a list of pieces. So
there, the next piece comes in and the last one goes out while this one is computed.
"""

import contextlib
from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch import Tensor, UntypedStorage

from .host import Block
from .pager import Pager, plainly
from .pages import Kind, Page, Place


# State is not needed until the next update. Gradients never come back, but their room
# is needed again in the next backward.
_ORDER_OF_LEAVING = Kind.OPTIMIZER_STATE, Kind.BACKWARD, Kind.PARAMETERS


def _evicted_bytes(pages: Iterable[Page]) -> int:
    return sum(page.size for page in pages if page.place is Place.EVICTED)


class Pipeline:
    """On an accelerator. It takes the link's place in the moves that it starts."""

    def __init__(self, pager: Pager) -> None:
        self._pager, self._link = pager, pager.link
        # The pages that may leave.
        self._offered: dict[Kind, list[Page]] = {kind: [] for kind in _ORDER_OF_LEAVING}
        # The copies in flight. Each is pinned, and has the event of its end.
        self._arriving: dict[int, tuple[Page, Any, list[Block]]] = {}
        self._leaving: list[tuple[Page, Any, UntypedStorage]] = []
        self._event: Any = None
        self._blocks: list[Block] = []

    def copy(self, target: Tensor, source: Tensor) -> None:
        self._event = self._link.copy_beside(target, source)

    def free(self, block: Block) -> None:
        """A copy is still reading it."""
        self._blocks.append(block)

    def _await_leaving(self) -> None:
        """Only then is their memory on the device free."""
        while self._leaving:
            self._link.wait(self._leaving[-1][1])
            page, _, memory = self._leaving.pop()
            self._pager.promised -= memory.nbytes()
            page.pins -= 1

    def _await_arrival(self, pages: Iterable[Page]) -> None:
        for key in map(id, pages):
            if key in self._arriving:
                self._link.wait(self._arriving[key][1])
                page, _, blocks = self._arriving.pop(key)
                page.pins -= 1
                for block in blocks:
                    self._link.free(block)

    def _may_send(self) -> bool:
        pager = self._pager
        return pager.may_move and pager.may_swap() and pager.works_in_place

    def _send(self, kinds: Iterable[Kind], size: int, needed: Container[int]) -> None:
        pager = self._pager
        for pages in map(self._offered.__getitem__, kinds):
            while pages and size > 0:
                page = pages.pop()
                stays = id(page) in needed or page.is_fixed or page.is_small
                if (
                    stays
                    or page.place is not Place.RESIDENT
                    or not pager.can_evict(page)
                ):
                    continue
                if (memory := pager.evict_page(page, self)) is not None:
                    page.pins += 1
                    pager.promised += memory.nbytes()
                    self._leaving.append((page, self._event, memory))
                    size -= page.size

    def _prefetch(self, pages: list[Page], spare: int) -> None:
        for page in pages:
            if page.place is Place.EVICTED and page.size + spare <= self._pager.room:
                self._event, self._blocks = None, []
                if self._pager.fetch(page, mover=self):
                    page.pins += 1
                    self._arriving[id(page)] = page, self._event, self._blocks

    def advance(self, coming: list[list[Page]], spare: int) -> None:
        """The first of ``coming`` is about to run, and to allocate ``spare`` bytes."""
        pager, (now, *later) = self._pager, coming
        with pager.lock, plainly(), pager.explaining_a_full_host():
            self._await_leaving()
            self._await_arrival(now)
            pager.fetch_all(now)
            needed = {id(page): page for pages in coming for page in pages}
            missing = spare + _evicted_bytes(needed.values()) - pager.room
            if not ((missing > 0 or pager.ledger.evicted) and self._may_send()):
                return
            self._prefetch(later[0] if later else [], spare)
            # Where parameters and gradients fit, the next passes need them back.
            sizes = pager.ledger.by_kind
            fit = sizes[Kind.PARAMETERS] + sizes[Kind.BACKWARD] + spare < pager.target
            self._send(_ORDER_OF_LEAVING[: 1 if fit else None], missing, needed)
            if spare > pager.room:
                self._await_leaving()

    def offer(self, pages: list[Page]) -> None:
        """These may leave. Of each kind, those that were offered last go first."""
        for page in pages:
            self._offered.get(page.kind, self._offered[Kind.PARAMETERS]).append(page)

    def close(self) -> None:
        with self._pager.lock:
            # Ctrl-C may have come between the start of a copy and its record.
            self._link.await_side_streams()
            self._await_leaving()
            self._await_arrival([page for page, _, _ in self._arriving.values()])


@contextlib.contextmanager
def pipeline_of(pager: Pager) -> Iterator[Pipeline | None]:
    if pager.device.type == "cpu":  # which never fetches
        yield None
    else:
        with contextlib.closing(Pipeline(pager)) as pipeline:
            yield pipeline
