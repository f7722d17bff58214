"""Name pages so that the names repeat from step to step."""

import itertools
import threading
from collections import Counter
from collections.abc import Iterable

import torch

from ...memory.pages import current_kind, Kind, Page


_LASTING = Kind.PARAMETERS, Kind.OPTIMIZER_STATE


class _Chain(threading.local):
    # A hash of the ops that this thread has run since one last read a parameter.
    value = 0


class Labels:
    """A new page is named for the ops that have led to it.

    That chain starts anew at each op that reads a parameter, so a difference between
    two steps, such as an expert with no tokens, renames only a few pages. Live pages
    with the same chain, as in a recurrent net, are numbered.
    """

    def __init__(self) -> None:
        self._chain, self._own = _Chain(), itertools.count(1)
        self._alive: Counter[int] = Counter()

    def of(self, page: Page) -> int:
        """The page's label, or 0 for none. One made unseen gets a unique label."""
        if page.label is None:
            page.label = next(self._own)
        return page.label

    def name(self, op: object, operands: Iterable[Page], results: list[Page]) -> None:
        chain = self._chain.value
        for page in operands:
            if page.kind in _LASTING:
                chain = hash((page.label, current_kind(), torch.is_grad_enabled()))
                break
        for page in results:
            page.chain = chain = hash((chain, id(op)))
            page.label = hash((chain, self._alive[chain]))
            self._alive[chain] += 1
        self._chain.value = chain

    def forget(self, page: Page) -> None:
        if (count := self._alive.pop(page.chain, 0) - 1) > 0:
            self._alive[page.chain] = count
