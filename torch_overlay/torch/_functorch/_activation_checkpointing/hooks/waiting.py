"""While compiles keep the user waiting, say now and then what they are for."""

import logging
import threading
import time
from collections.abc import Callable

import torch


log = logging.getLogger(__name__)

# A line comes after this many seconds of compiling. Each one doubles that.
_FIRST_LINE_SECONDS = 30


class CompileClock:
    """Adds up the time of all compiles, so that many short ones get a line too."""

    def __init__(self, purpose: Callable[[], str]) -> None:
        self._purpose, self._due = purpose, _FIRST_LINE_SECONDS
        self._seconds = self._start = 0.0
        self._stopped: threading.Event | None = None

    def start(self, *_: object) -> None:
        """Start the clock, inside a compile. Dynamo stops it, and restarts it later."""
        handler = torch._dynamo.callback_handler
        if self.start not in handler.start_callbacks:  # a reset removes them
            handler.register_start_callback(self.start)
            handler.register_end_callback(self.stop)
        if self._stopped is None:
            self._start, self._stopped = time.monotonic(), threading.Event()
            threading.Thread(
                target=self._tell, args=(self._stopped,), daemon=True
            ).start()

    def stop(self, *_: object) -> None:
        if self._stopped is not None:
            self._stopped.set()
            self._seconds += time.monotonic() - self._start
            self._stopped = None

    def _tell(self, stopped: threading.Event) -> None:
        before, start = self._seconds, self._start
        while not stopped.wait(self._due - before - (time.monotonic() - start)):
            if purpose := self._purpose():
                log.warning(
                    "step_memory_limit has compiled for %d s so far, %s.",
                    self._due,
                    purpose,
                )
            self._due *= 2
