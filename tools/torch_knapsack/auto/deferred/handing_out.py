"""Read a deferred tensor before it reaches native code, which takes its memory."""

import contextlib
import operator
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
from torch.utils import _pytree as pytree


def with_values(value: Any) -> Any:
    """The same value, with an ordinary tensor in place of each deferred one."""
    # Until that module has been imported, nothing is deferred.
    module = sys.modules.get(f"{__package__}.tensor")
    if (ordinary := getattr(module, "ordinary", None)) is None:
        return value
    given, structure = pytree.tree_flatten(value)
    leaves = list(map(ordinary, given))
    is_same = all(map(operator.is_, leaves, given))
    return value if is_same else pytree.tree_unflatten(leaves, structure)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*with_values(args), **with_values(kwargs))


def _export(
    export: Callable[..., Any], mod: Any, args: Any, kwargs: Any = None, **options: Any
) -> Any:
    # Such a collection knows the examples by their identity.
    if isinstance(
        shapes := options.get("dynamic_shapes"), torch.export.ShapesCollection
    ):
        options["dynamic_shapes"] = shapes.dynamic_shapes(mod, args, kwargs)
    return _call(export, mod, args, kwargs, **options)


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
        wrapped(torch.export, "export", _export),
        wrapped(torch, "to_dlpack", _call),
        wrapped(torch.utils.dlpack, "to_dlpack", _call),
        wrapped(Tensor, "_make_subclass", _call),
        wrapped(nn.Parameter, "__new__", _call),
        wrapped_setter(Tensor, "data", _set_data),
    ):
        undo.enter_context(change)
