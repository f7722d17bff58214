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

from ..process import jit_trace


# Through these, ``torch.jit.trace`` and the TorchScript ONNX exporter call a script.
_TRACERS = (
    (torch._C, "_create_function_from_trace"),
    (torch._C, "_create_function_from_trace_with_dict"),
    (torch._C, "_create_graph_by_tracing"),
    (torch._C.ScriptModule, "_create_method_from_trace"),
    (torch._C.ScriptModule, "_create_method_from_trace_with_dict"),
)


def _ordinary(value: Any) -> Any:
    # Until that module has been imported, nothing is deferred.
    module = sys.modules.get(f"{__package__}.tensor")
    return getattr(module, "ordinary", lambda same: same)(value)


def with_values(value: Any) -> Any:
    """The same value, with an ordinary tensor in place of each deferred one.

    In a container of another class they are only read, since it may not be rebuilt.
    """
    if type(value) in (list, tuple):
        items = list(map(with_values, value))
        is_same = all(map(operator.is_, items, value))
        return value if is_same else type(value)(items)
    if type(value) is dict:
        items = with_values(given := list(value.values()))
        return value if items is given else dict(zip(value, items))
    if isinstance(value, (list, tuple, dict)):
        with_values(list(value.values() if isinstance(value, dict) else value))
    return _ordinary(value)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*with_values(args), **with_values(kwargs))


def _export(
    export: Callable[..., Any], mod: Any, args: Any, kwargs: Any = None, **options: Any
) -> Any:
    given, structure = pytree.tree_flatten((args, kwargs))
    # Export and a ShapesCollection both know the examples by their identity.
    views = {id(leaf): _ordinary(leaf) for leaf in given}
    if any(views[id(leaf)] is not leaf for leaf in given):
        shapes = options.get("dynamic_shapes")
        if isinstance(shapes, torch.export.ShapesCollection):
            options["dynamic_shapes"] = shapes.dynamic_shapes(mod, args, kwargs)
        args, kwargs = structure.unflatten([views[id(leaf)] for leaf in given])
    return export(mod, args, kwargs, **options)


def _trace(trace: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Any tensor may become a constant of the trace, which C++ then saves."""
    from .contents import read_all

    read_all()
    before, jit_trace.is_running = jit_trace.is_running, True
    try:
        return _call(trace, *args, **kwargs)
    finally:
        jit_trace.is_running = before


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
        *(wrapped(owner, name, _trace) for owner, name in _TRACERS),
        wrapped(torch.export, "export", _export),
        wrapped(torch, "to_dlpack", _call),
        wrapped(torch.utils.dlpack, "to_dlpack", _call),
        wrapped(Tensor, "_make_subclass", _call),
        wrapped(nn.Parameter, "__new__", _call),
        wrapped_setter(Tensor, "data", _set_data),
    ):
        undo.enter_context(change)
