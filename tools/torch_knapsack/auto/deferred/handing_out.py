"""Read a deferred tensor before it reaches native code, which takes its memory."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn, Tensor
from torch._functorch._activation_checkpointing.session.extensions import converters
from torch._functorch._activation_checkpointing.session.wrapping import (
    listed,
    wrapped,
    wrapped_setter,
)


def with_values(value: Any) -> Any:
    """The same value, with an ordinary tensor in place of each deferred one."""
    if type(value) in (list, tuple):
        items = list(map(with_values, value))
        is_same = all(new is old for new, old in zip(items, value))
        return value if is_same else type(value)(items)
    if type(value) is dict:
        items = with_values(given := list(value.values()))
        return value if items is given else dict(zip(value, items))
    # Until that module has been imported, nothing is deferred.
    module = sys.modules.get(f"{__package__}.tensor")
    return getattr(module, "ordinary", lambda same: same)(value)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*with_values(args), **with_values(kwargs))


def _set_data(original: Callable[..., None], tensor: Tensor, new: Tensor) -> None:
    # A deferred target is read first, or else its recipe would hide the new values.
    with_values(tensor)
    original(tensor, with_values(new))


def install(undo: contextlib.ExitStack) -> None:
    for change in (
        listed(converters, with_values),
        # TorchScript's fused kernels are launched on addresses.
        wrapped(torch.ScriptFunction, "__call__", _call),
        wrapped(torch.ScriptMethod, "__call__", _call),
        wrapped(torch.export, "export", _call),
        wrapped(torch, "to_dlpack", _call),
        wrapped(torch.utils.dlpack, "to_dlpack", _call),
        wrapped(Tensor, "_make_subclass", _call),
        wrapped(nn.Parameter, "__new__", _call),
        wrapped_setter(Tensor, "data", _set_data),
    ):
        undo.enter_context(change)
