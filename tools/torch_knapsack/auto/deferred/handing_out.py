"""Read a deferred tensor before it reaches native code, which takes its memory."""

import contextlib
import ctypes
import functools
import os
import sys
import types
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from typing import Any

import torch
from torch import nn, Tensor
from torch._functorch._activation_checkpointing.memory.ledger import storage_of
from torch._functorch._activation_checkpointing.memory.mode import hidden_from_dynamo
from torch._functorch._activation_checkpointing.memory.ops import tensors_in
from torch._functorch._activation_checkpointing.session.unseen import replaced, wrapped


_DATA = vars(torch._C.TensorBase)["data"]


def with_values(value: Any) -> Any:
    """The same value, with an ordinary tensor in place of each deferred one."""
    if type(value) in (list, tuple):
        items = list(map(with_values, value))
        is_same = all(new is old for new, old in zip(items, value))
        return value if is_same else type(value)(items)
    # Until that module has been imported, nothing is deferred.
    module = sys.modules.get(f"{__package__}.tensor")
    return getattr(module, "ordinary", lambda same: same)(value)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    named = {name: with_values(value) for name, value in kwargs.items()}
    return function(*with_values(args), **named)


def _launch(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Asking for the addresses tells the pager that a kernel will use them."""
    given = with_values(tensors_in((*args, *kwargs.values())))
    pins = [tensor.data_ptr() for tensor in given if storage_of(tensor) is not None]
    try:
        return _call(function, *args, **kwargs)
    finally:
        pins.clear()


@hidden_from_dynamo
def _set_data(tensor: Tensor, new: Tensor) -> None:
    # It is read first, or else its recipe would hide the new values.
    if with_values(tensor) is not tensor:
        vars(tensor).pop("_stand_in", None)
    _DATA.__set__(tensor, with_values(new))


def _takes_tensors(module: types.ModuleType) -> bool:
    """Whether it is a native module of another package that is linked to PyTorch."""
    loader = vars(module).get("__loader__")
    if not isinstance(loader, ExtensionFileLoader) or loader.name.startswith("torch."):
        return False
    library = ctypes.CDLL(loader.path, getattr(os, "RTLD_NOLOAD", 0))
    return os.name != "posix" or hasattr(library, "THPVariableClass")


def _adapt(owner: Any, module: str) -> None:
    """For good, since the script may take references to its functions at any time."""
    for name, value in list(vars(owner).items()):
        own = getattr(value, "__module__", None) or getattr(value, "__name__", None)
        if isinstance(value, (type, types.ModuleType)):
            if value is not owner and str(own).startswith(module):
                _adapt(value, module)
        elif type(value).__name__ == "instancemethod" or (
            isinstance(value, types.BuiltinFunctionType) and not isinstance(owner, type)
        ):
            with contextlib.suppress(TypeError):  # its class cannot be changed
                setattr(owner, name, _reading(getattr(owner, name), _launch))


def _reading(function: Callable[..., Any], how: Any = _call) -> Callable[..., Any]:
    @functools.wraps(function)
    @hidden_from_dynamo
    def call(*args: Any, **kwargs: Any) -> Any:
        return how(function, *args, **kwargs)

    return call


def _meet(module: types.ModuleType) -> None:
    if _takes_tensors(module):
        _adapt(module, module.__name__)


def _load(load: Callable[..., None], loader: Any, module: types.ModuleType) -> None:
    load(loader, module)
    _meet(module)


def install(undo: contextlib.ExitStack) -> None:
    for module in list(sys.modules.values()):
        if type(module) is types.ModuleType:
            _meet(module)
    for change in (
        wrapped(ExtensionFileLoader, "exec_module", _load),
        # TorchScript's fused kernels are launched on addresses.
        wrapped(torch.ScriptFunction, "__call__", _call),
        wrapped(torch.ScriptMethod, "__call__", _call),
        wrapped(torch, "to_dlpack", _call),
        wrapped(torch.utils.dlpack, "to_dlpack", _call),
        replaced(
            Tensor, "_make_subclass", staticmethod(_reading(Tensor._make_subclass))
        ),
        wrapped(nn.Parameter, "__new__", _call),
        replaced(Tensor, "data", property(_DATA.__get__, _set_data)),
    ):
        undo.enter_context(change)
