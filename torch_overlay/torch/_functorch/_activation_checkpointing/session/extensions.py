"""Tell the pager which tensors are passed to a C++ extension.

Native code takes a tensor's address with no call that Python could see. So each
function of an extension that is linked to PyTorch gets a wrapper, which first asks for
those addresses from Python. That pins the pages, and counts as a write to them.
"""

import contextlib
import ctypes
import functools
import os
import sys
import types
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from typing import Any

from ..memory.ledger import storage_of
from ..memory.mode import hidden_from_dynamo
from ..memory.ops import tensors_in
from .wrapping import calling, wrapped


# Each takes an argument of an extension's function, and returns what to pass instead.
converters: list[Callable[[Any], Any]] = []


def with_pins(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    for convert in converters:
        args = tuple(map(convert, args))
        kwargs = {name: convert(value) for name, value in kwargs.items()}
    given = tensors_in((*args, *kwargs.values()))
    pins = [tensor.data_ptr() for tensor in given if storage_of(tensor) is not None]
    try:
        return function(*args, **kwargs)
    finally:
        pins.clear()


def _takes_tensors(module: types.ModuleType) -> bool:
    """Whether it is a native module of another package that is linked to PyTorch."""
    loader = vars(module).get("__loader__")
    if not isinstance(loader, ExtensionFileLoader) or loader.name.startswith("torch."):
        return False
    try:
        library = ctypes.CDLL(loader.path, getattr(os, "RTLD_NOLOAD", 0))
    except OSError:  # mypyc's modules name a file that was never loaded
        return False
    return os.name != "posix" or hasattr(library, "THPVariableClass")


class _Builtin:
    """Wraps a builtin. Like one, it does not become a method when put on a class."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = function

    @hidden_from_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return with_pins(self._function, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._function.__name__


def _wrap_members(owner: Any, module: str, seen: set[int]) -> None:
    """The wrappers are never removed, since the script may keep references to them."""
    seen.add(id(owner))
    for name, value in list(vars(owner).items()):
        own = getattr(value, "__module__", None) or getattr(value, "__name__", None)
        if isinstance(value, (type, types.ModuleType)):
            if id(value) not in seen and str(own).startswith(module):
                _wrap_members(value, module, seen)
        elif type(value).__name__ == "instancemethod":  # a method of pybind11's
            with contextlib.suppress(TypeError):  # its class cannot be changed
                setattr(owner, name, calling(with_pins, getattr(owner, name)))
        elif isinstance(value, types.BuiltinFunctionType) and not isinstance(
            owner, type
        ):
            setattr(owner, name, _Builtin(value))


def _meet(module: types.ModuleType) -> None:
    if _takes_tensors(module):
        _wrap_members(module, module.__name__, set())


def _load(load: Callable[..., None], loader: Any, module: types.ModuleType) -> None:
    load(loader, module)
    _meet(module)


def watch_extensions(undo: contextlib.ExitStack) -> None:
    for module in list(sys.modules.values()):
        if type(module) is types.ModuleType:
            _meet(module)
    undo.enter_context(wrapped(ExtensionFileLoader, "exec_module", _load))
