"""Find out who has the address of a page. See NOTE [When a page may move]."""

import contextlib
import ctypes
import functools
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from .pages import Page, plainly
from .swap import deleter_of


_MOST_FRAMES = 96
_TORCH_LIBRARY = re.compile(r"lib(torch|c10)(_(cpu|cuda\w*|hip|xpu|python))?\.")
# The system libraries at the bottom of every thread's native stack.
_SYSTEM_LIBRARY = re.compile(r"lib(c|c\+\+|stdc\+\+|pthread|gomp|system_pthread)[.-]")
# With more leases than this, those of freed pages are dropped.
_MANY_LEASES = 4096


class Address(int):
    """The result of ``data_ptr()``. Its page is pinned for as long as it is kept."""

    page: Page

    def __del__(self) -> None:
        if (page := vars(self).get("page")) is not None:
            page.pins -= 1

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def pinning_address(value: int, page: Page) -> Address:
    address = Address(value)
    address.page = page
    page.pins += 1
    return address


def _autograd_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def _entry_into_its_package(frame: FrameType) -> CodeType:
    """The function by which control has come into the package that ``frame`` is in."""

    def package(frame: FrameType) -> str:
        return str(frame.f_globals.get("__name__")).partition(".")[0]

    own = package(frame)
    while frame.f_back is not None and package(frame.f_back) == own:
        frame = frame.f_back
    return frame.f_code


class _Lease(NamedTuple):
    address: Address
    # How many calls of modules and optimizers were running.
    depth: int
    # If no such call was running, the function by which the caller's library was
    # entered. The lease ends when that function returns.
    entry: CodeType | None


class _Held(dict[int, _Lease]):
    """One thread's leases, by the id of their page, the oldest first."""


_by_thread: weakref.WeakValueDictionary[int, _Held] = weakref.WeakValueDictionary()


class Leases(threading.local):
    """Addresses that a thread may still have, in a form that cannot be followed.

    Code often turns an address into a ``ctypes`` pointer, and allocates before it calls
    its kernel. So a page stays pinned until the call in which its address was taken has
    ended: that of a module, of an optimizer's step, or of an autograd node. Outside any
    such call, it stays pinned until the next one starts, or until the library that has
    taken the address returns to its caller.
    """

    def __init__(self) -> None:
        self.held = _by_thread[threading.get_ident()] = _Held()
        self.depth = 0
        # The operands of the kernels that were launched since this thread's last op.
        self.launching: list[Address] = []
        self._node: int | None = None

    def take(self, page: Page, caller: FrameType) -> None:
        self.end_if_the_node_has()
        held = self.held
        if len(held) > _MANY_LEASES and not len(held) % _MANY_LEASES:
            for key in [k for k, lease in held.items() if lease.address.page() is None]:
                del held[key]
        if id(page) not in held or not self.depth:
            entry = None if self.depth else _entry_into_its_package(caller)
            held[id(page)] = _Lease(pinning_address(0, page), self.depth, entry)

    def _end(self) -> None:
        for key, lease in reversed(list(self.held.items())):
            if lease.depth < self.depth:
                break
            self.held.pop(key, None)

    def end_if_the_node_has(self) -> None:
        if (node := _autograd_node()) != self._node:
            self._node = node
            self._end()

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        if not self.depth and _autograd_node() is None:
            self.held.clear()
        self.depth += 1
        try:
            yield
        finally:
            if self.held:
                self._end()
            self.depth -= 1


leases = Leases()


def end_stale_leases() -> None:
    """In every thread, end the leases whose library has returned to its caller."""
    for thread, held in list(_by_thread.items()):
        if rows := [row for row in list(held.items()) if row[1].entry is not None]:
            frame, running = sys._current_frames().get(thread), set()
            while frame is not None:
                running.add(id(frame.f_code))  # what Dynamo generates may not hash
                frame = frame.f_back
            for key, lease in rows:
                if id(lease.entry) not in running and held.get(key) is lease:
                    del held[key]


class _SymbolInfo(ctypes.Structure):
    _fields_ = [("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3)]


@functools.cache
def _libc() -> Any:
    """The C library, whose calls keep the GIL; None if it cannot read the stack."""
    libc = ctypes.PyDLL(None) if os.name == "posix" else None
    return libc if hasattr(libc, "backtrace") and hasattr(libc, "dladdr") else None


def _file_at(address: int | None) -> bytes:
    _libc().dladdr(ctypes.c_void_p(address), ctypes.byref(info := _SymbolInfo()))
    return info.file or b""


_backends: set[bytes] = set()


def trust_the_backend_of(device: torch.device) -> None:
    """Do not take the library of an out-of-tree device for an extension.

    It has kernels of its own, such as autocast's, which call into PyTorch.

    That library is found by the function that frees the device's memory.
    """
    if _libc() is not None and device.type == torch._C._get_privateuse1_backend_name():
        with plainly(), contextlib.suppress(RuntimeError):
            storage = torch.empty(1, device=device).untyped_storage()
            _backends.add(_file_at(deleter_of(storage)))
            _letter_for.cache_clear()


@functools.cache
def _letter_for(address: int) -> str:
    """T for PyTorch's code, P for Python's or the system's, and E for an extension."""
    file = _file_at(address)
    name = os.path.basename(os.fsdecode(file))
    if _TORCH_LIBRARY.match(name) or file in _backends:
        return "T"
    python = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value
    return "P" if _SYSTEM_LIBRARY.match(name) or file == _file_at(python) else "E"


def is_called_by_an_extension() -> bool:
    """Whether native code that is not PyTorch's has called into PyTorch's C++.

    Such code may have taken the address of any tensor that it was given, and nothing
    tells Python of that.
    """
    if (libc := _libc()) is None:
        return False
    frames = (ctypes.c_void_p * _MOST_FRAMES)()
    count = libc.backtrace(frames, _MOST_FRAMES)
    return "TE" in "".join(map(_letter_for, frames[:count]))
