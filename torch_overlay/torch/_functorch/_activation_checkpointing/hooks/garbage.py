"""Free what a compile leaves behind, without going through all of Python's objects.

A compile leaves cycles that hold the traced frame's tensors. Dynamo collects the young
generations as it ends, but those cycles are still in use then, and so grow old. Only a
full collection would free them, and that takes about half a second. So nothing may grow
old during a compile, and the collection waits until the compiled code is called.
"""

import gc

import torch


# The middle generation waits for this many collections of the youngest. That outlasts a
# compile, and yet bounds the garbage if no compiled code is ever called again.
_LONG_WAIT = 20_000


def _old_collections() -> int:
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


class CompileGarbage:
    def __init__(self) -> None:
        # The collector's own thresholds, while a collection is due.
        self._thresholds: tuple[int, ...] | None = None
        # The older generations' collections before the compile; None if not known.
        self._collections: int | None = None

    def watch(self) -> None:
        """Call it again after ``torch._dynamo.reset()``, which removes callbacks."""
        handler = torch._dynamo.callback_handler
        if self._hold not in handler.start_callbacks:
            handler.register_start_callback(self._hold)
            if torch._guards.CompileContext.current_compile_id():  # it has begun
                self._hold()
                self._collections = None

    def _hold(self, *_: object) -> None:
        torch._dynamo.config.run_gc_after_compile = False
        if self._thresholds is None:
            young, _middle, old = self._thresholds = gc.get_threshold()
            gc.set_threshold(young, _LONG_WAIT, old)
            # Python's incremental collector has no third threshold, and no generations.
            self._collections = _old_collections() if old else None

    def collect(self) -> None:
        if (thresholds := self._thresholds) is not None:
            self._thresholds = None
            gc.collect(1 if self._collections == _old_collections() else 2)
            gc.set_threshold(*thresholds)


compile_garbage = CompileGarbage()
