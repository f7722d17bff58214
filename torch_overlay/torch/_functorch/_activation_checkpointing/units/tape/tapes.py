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
from .replay import is_at_hand, rebuild, share, storage_of_buffer


class TapeState(enum.Enum):
    RECORDING = "its forward is running"
    WAITING = "it awaits a backward, and its saved buffers can be dropped"
    REPLAYING = "it is rebuilding a buffer"
    SPENT = "nothing more of it can be dropped"


def _gain_of_dropping(buffer: Buffer) -> int:
    """The bytes freed, now that the buffer has let go of its storage."""
    if (page := buffer.page) is None or (storage := page()) is None:
        return buffer.size
    # Something else holds the storage. If that is the next tape, as its input, it stays
    # until the backward anyway. The buffer then takes it back, to spare the replay.
    others = (watcher() for watcher in page.watchers or ())
    if any(isinstance(other, Buffer) and other.storage is storage for other in others):
        buffer.storage = storage
    return 0


class Tape:
    """A tape lives as long as autograd holds any of its saved tensors."""

    # Its ``prices.Prices``, once it has ended.
    prices: Any

    def __init__(self, pager: Pager, on_rebuilt: Callable[[Tape], None]) -> None:
        """``on_rebuilt`` is called when a retained backward has rebuilt a buffer."""
        self.pager, self._on_rebuilt = pager, on_rebuilt
        self.state, self._lock = TapeState.RECORDING, threading.RLock()
        self.saved: list[weakref.ref[Buffer]] = []
        # The bytes of its saved buffers, and of those that are dropped.
        self.size = self.dropped = 0
        # The index of its next rung, and whether it has ever dropped anything.
        self.rung, self.has_dropped = 0, False

    def _buffers(self) -> list[Buffer]:
        return [buffer for ref in self.saved if (buffer := ref()) is not None]

    def _spend(self) -> None:
        """Drop nothing more. The notes of buffers that have their values are freed."""
        self.state = TapeState.SPENT
        for buffer in self._buffers():
            if buffer.saves and is_at_hand(buffer):
                buffer.maker = None

    def do_without(self, operand: Buffer) -> bool:
        """Stop depending on a large operand that is about to be written, if possible.

        If this returns False, the caller has to copy the operand. FSDP frees a block's
        parameters by writing to them, and a copy would undo its sharding.
        """
        # The caller may hold the lock on random draws, which a replay may await.
        if not self._lock.acquire(blocking=False):
            return False
        try:
            if self.state is TapeState.RECORDING:
                operand.is_lost = True
            elif self.state is TapeState.WAITING and not self.has_dropped:
                self._spend()
            else:
                return False
            return True
        finally:
            self._lock.release()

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
                    share(self.pager, buffer.storage)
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
                # The script may keep a node that this backward does not run, such as
                # that of a logged statistic. Its notes must not keep their operands.
                torch.autograd.Variable._execution_engine.queue_callback(self.restore)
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
        """Rebuild all that is dropped and still saved, so that no note is needed."""
        with self._lock:
            self._spend()
            for buffer in self._buffers():
                if buffer.saves:
                    self.read(buffer)
