"""One tape, from its start until its backward has run."""

from __future__ import annotations

import enum
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import UntypedStorage

from ...memory.pager import Pager
from .buffers import Buffer
from .replay import is_at_hand, rebuild, storage_of_buffer


class TapeState(enum.Enum):
    RECORDING = "its forward is running"
    WAITING = "it awaits a backward, and its saved buffers can be dropped"
    REPLAYING = "it is rebuilding a buffer"
    SPENT = "nothing more of it can be dropped"


def _gain_of_dropping(buffer: Buffer) -> int:
    """It has just let go of its storage, which something else may still have."""
    if (page := buffer.page) is None or (storage := page()) is None:
        return buffer.size
    # The next tape keeps its input until its own backward, so a replay would only cost.
    others = (watcher() for watcher in page.watchers or ())
    if any(isinstance(other, Buffer) and other.storage is storage for other in others):
        buffer.storage = storage
    return 0


class Tape:
    """Its saved tensors keep it alive."""

    # Its ``prices.Prices``, once it has ended.
    prices: Any

    def __init__(self, pager: Pager, on_rebuilt: Callable[[Tape], None]) -> None:
        """``on_rebuilt`` is called when a retained graph has buffers to drop again."""
        self.pager, self._on_rebuilt = pager, on_rebuilt
        self.state, self._lock = TapeState.RECORDING, threading.RLock()
        self.saved: list[weakref.ref[Buffer]] = []
        # The bytes of its saved buffers, and of those that are dropped.
        self.size = self.dropped = 0
        # How far down its ladder it is, and whether it has ever been.
        self.rung, self.has_dropped = 0, False

    def _buffers(self) -> list[Buffer]:
        return [buffer for ref in self.saved if (buffer := ref()) is not None]

    def _spend(self) -> None:
        """What is at hand now stays, so its notes and their operands can be freed."""
        self.state = TapeState.SPENT
        for buffer in self._buffers():
            if buffer.saves and is_at_hand(buffer):
                buffer.maker = None

    def do_without(self, operand: Buffer) -> bool:
        """A large operand is about to be written. False if it has to be copied.

        FSDP frees a block's parameters that way, and a copy would undo its sharding.
        """
        with self._lock:
            if self.state is TapeState.RECORDING:
                operand.is_lost = True
            elif self.state is TapeState.WAITING and not self.has_dropped:
                self._spend()
            else:
                return False
            return True

    def step_down(self) -> int | None:
        """Drop the next rung's buffers. Returns their bytes, or None if it cannot."""
        # The caller has the pager's lock, which a replay in another thread may await.
        if not self._lock.acquire(blocking=False):
            return None
        try:
            if self.state is not TapeState.WAITING:
                return None
            rung, size = self.prices.rungs[self.rung], 0
            self.rung, self.has_dropped = self.rung + 1, True
            for buffer in (self.saved[place]() for place in rung.buffers):
                if buffer is not None and buffer.storage is not None and buffer.maker:
                    buffer.storage = None
                    size += _gain_of_dropping(buffer)
            self.dropped += size
            return size
        finally:
            self._lock.release()

    def read(self, buffer: Buffer) -> UntypedStorage:
        with self._lock:
            is_retained = torch._C._autograd._get_current_graph_task_keep_graph()
            if self.state is TapeState.WAITING and not is_retained:
                self._spend()
            if is_at_hand(buffer):
                return storage_of_buffer(buffer)
            before, self.state = self.state, TapeState.REPLAYING
            try:
                storage = rebuild(buffer, self.pager, before is TapeState.SPENT)
            finally:
                self.state = before
        if before is TapeState.WAITING:
            self._on_rebuilt(self)
        return storage

    def restore(self) -> None:
        """Rebuild all that is dropped, since no write will be seen from now on."""
        with self._lock:
            self._spend()
            for buffer in self._buffers():
                if buffer.saves:
                    self.read(buffer)
