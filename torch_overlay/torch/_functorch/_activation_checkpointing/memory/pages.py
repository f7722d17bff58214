"""The pager's record of one storage, and of where it was made."""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from .host import Block


_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# A weak reference to a function.
Watcher = Callable[[], Callable[[], None] | None]


class Kind(enum.IntEnum):
    """What a page is for, as far as the moment of its making shows."""

    OTHER = 0
    PARAMETERS = 1
    ACTIVATIONS = 2
    # Gradients, and the backward's temporaries.
    BACKWARD = 3
    OPTIMIZER_STATE = 4


class Place(enum.Enum):
    RESIDENT = "on the device"
    EVICTED = "on the host"
    FOREIGN = "in memory that is not the allocator's, such as NumPy's or a mapped file"


class Page(weakref.ref):  # type: ignore[type-arg]
    """Calling a page gives its storage, or None once that is freed."""

    __slots__ = (
        *("key", "size", "place", "block", "pins", "is_fixed", "is_small"),
        *("was_resizable", "watchers", "kind", "origin", "copy"),
        *("label", "chain", "used_at", "number", "is_from_weights"),
    )

    key: int
    # As the allocator rounds it.
    size: int
    place: Place
    # Its memory on the host, while it is evicted.
    block: Block | None
    pins: int
    is_fixed: bool
    # Small pages are evicted only once all the others have been.
    is_small: bool
    was_resizable: bool
    # Each is called once, before anything may next write to the storage.
    watchers: list[Watcher] | None
    kind: Kind
    # Its place in the order in which pages were made, from 1. It is 0 if the page was
    # made unseen.
    number: int
    # Whether an op has made it from parameters alone, as autocast makes its copies.
    is_from_weights: bool
    # The line that made it, if it is large enough to be worth naming.
    origin: str | None
    # Its ``copies.Copy``, or None.
    copy: Any
    # For ``units.streaming``: its name on the timeline, the hash that the name was made
    # from, and the place of its last use.
    label: int | None
    chain: int
    used_at: int

    @property
    def is_a_weight(self) -> bool:
        return self.kind is Kind.PARAMETERS or self.is_from_weights

    @property
    def can_change_unseen(self) -> bool:
        """Whether something that has its address could write with no ``before_write``.

        A parameter in foreign memory is in a checkpoint's mapped file, which is safe.
        """
        is_foreign = self.place is Place.FOREIGN and not self.is_a_weight
        return is_foreign or self.is_fixed or self.pins > 0

    def watch(self, watcher: Watcher) -> None:
        alive = [other for other in self.watchers or () if other() is not None]
        self.watchers = [*alive, watcher]

    def before_write(self) -> None:
        watchers, self.watchers = self.watchers, None
        for watcher in watchers or ():
            if (method := watcher()) is not None:
                method()

    def assert_place(self, place: Place) -> None:
        if self.place is not place:
            raise AssertionError(f"a page is {self.place.value}, not {place.value}")


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """The pager's own ops are seen by no mode, and by no tensor subclass."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


class _Phase(threading.local):
    # What this thread makes now, unless a backward is running.
    kind = Kind.OTHER


phase = _Phase()


def current_kind() -> Kind:
    is_backward = torch._C._current_graph_task_id() != -1
    if is_backward and phase.kind is Kind.OTHER:
        return Kind.BACKWARD
    return phase.kind


@functools.lru_cache(maxsize=4096)
def _is_the_scripts(file: str) -> bool | None:
    """False for a library's code, and None for PyTorch's or Python's own."""
    if file.startswith(_TORCH) or "torch_knapsack" in file or "torchinductor" in file:
        return None
    if "-packages" in file:
        return None if f"-packages{os.sep}torch{os.sep}" in file else False
    is_generated = file.startswith("<") and file not in ("<string>", "<stdin>")
    return None if is_generated or file.startswith(_STANDARD_LIBRARY) else True


def current_origin() -> str:
    """The script's line that is running, and the line of a library that it is in."""
    if (node := torch._C._current_autograd_node()) is not None:
        inner = f"the backward ({node.name()})"
    else:
        inner = ""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        is_the_scripts = _is_the_scripts(frame.f_code.co_filename)
        if is_the_scripts or (is_the_scripts is not None and not inner):
            line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
            if is_the_scripts:
                return sys.intern(f"{line}, in {inner}" if inner else line)
            inner = f"{line} ({frame.f_code.co_name})"
        frame = frame.f_back
    return sys.intern(inner or "PyTorch")
