"""See each call of a module, and run it compiled, deferred or as it is.

``nn.Module`` calls its ``_compiled_call_impl``, if it has one. Setting that on the
class stores nothing on any module, so copies, pickles and state dicts are as they were.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn, Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .compiled import Uncompilable
from .eager import EagerChoice
from .logits import heads, running
from .logits.tensor import Deferred
from .nested import leaves
from .process import in_backward, is_transformed, limit_and_room, say
from .regions import Region
from .survey import describe, is_compiled_by_the_script, survey


# With no gradients, a region seldom takes more than this many times its widest tensor.
_EAGER_PEAK = 32


@dataclasses.dataclass
class _Role:
    region: Region | None = None
    # The line to print when it is first compiled.
    announcement: str = ""
    is_in_a_block: bool = False
    # Whether its children have been given their roles, for when it runs eagerly.
    is_open: bool = False
    # How its last call with gradients ran, which a checkpoint's second run must repeat.
    ran_compiled: bool | None = None
    choice: EagerChoice = dataclasses.field(default_factory=EagerChoice)


class _Calls(threading.local):
    # While a root runs, the room that each device had when it was first asked for.
    rooms: dict[torch.device, float] | None = None
    # Only the thread that started the driver is driven, and the backward's threads.
    is_driven = False


_backend, _calls = "none", _Calls()
_roles = WeakIdKeyDictionary()


def _assign(root: nn.Module, is_open: bool = False) -> None:
    parts = list(root.modules())
    for part in parts:
        _roles.setdefault(part, _Role())
    if any(map(is_compiled_by_the_script, parts)):
        return
    found = survey(root, is_open)
    for module in found.blocks + found.others:
        role = _roles[module]
        if role.region is None and not is_open and _calls.rooms is None:
            role.announcement = describe(root, found, _backend)
        role.region = role.region or Region(_backend)
    for block in found.blocks:
        for part in block.modules():
            _roles[part].is_in_a_block = True


def _has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def _fits_eagerly(module: nn.Module, values: list[Any]) -> bool:
    """For a call with no gradients. Those of ``generate`` are not worth compiling."""
    device = next(module.parameters()).device
    rooms = {} if _calls.rooms is None else _calls.rooms
    if device not in rooms:
        rooms[device] = limit_and_room(device)[1]
    tensors = [value for value in values if isinstance(value, Tensor)]
    largest = max((tensor.nbytes for tensor in tensors), default=0)
    if tensors and not tensors[0].is_floating_point():  # each token becomes a row
        widths = (max(p.shape, default=1) for p in module.parameters())
        largest = tensors[0].numel() * max(widths) * 4
    return largest * _EAGER_PEAK < rooms[device]


def _bytes_in(values: list[Any]) -> int:
    """Of the first tensor. Others, such as masks, come and go with the data."""
    tensors = (v for v in values if isinstance(v, Tensor))
    return next((t.numel() * t.element_size() for t in tensors), 0)


def _why_eager(module: nn.Module, values: list[Any]) -> str | None:
    """An empty reason is not worth a line."""
    if any(type(value) is Deferred for value in values):
        return ""
    if any(map(nn.parameter.is_lazy, module.parameters())):
        return ""
    if not torch.is_grad_enabled() and _fits_eagerly(module, values):
        return ""
    if nn.modules.module._has_any_global_hook():
        return "there are hooks on all modules"
    hooked = (name for name, m in module.named_modules() if name and _has_hooks(m))
    return next((f"its {name} has a hook" for name in hooked), None)


def _run_region(module: nn.Module, role: _Role, /, *args: Any, **kwargs: Any) -> Any:
    has_gradients, reason = torch.is_grad_enabled(), None
    if in_backward() and role.ran_compiled is not None:
        reason = None if role.ran_compiled and has_gradients else ""
    else:
        values = leaves((args, tuple(kwargs.values())))
        is_eager = has_gradients and role.choice.runs_eagerly(module, _bytes_in(values))
        reason = "" if is_eager else _why_eager(module, values)
    if has_gradients:
        role.ran_compiled = reason is None
    if reason is None and role.region is not None:
        if role.announcement:
            say(role.announcement)
        try:
            return role.region(module, args, kwargs)
        except Uncompilable as error:
            reason = str(error)
    if has_gradients:
        role.ran_compiled = False
    if reason:
        say(f"{type(module).__name__} stays eager, since {reason}.")
        if not role.is_open:
            role.is_open = True
            _assign(module, is_open=True)
    return module.forward(*args, **kwargs)


def _run_head(module: nn.Module, role: _Role, /, input: Tensor) -> Tensor:
    if role.choice.runs_eagerly(module, _bytes_in([input])):
        return module.forward(input)
    return heads.forward(module, input)


class _SwappedForward:
    """Stands in for a module's ``forward`` until it is called. Hooks run as ever."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self._attributes, self._forward = vars(module), forward
        self._own = self._attributes.get("forward")
        self._attributes["forward"] = self

    def restore(self) -> None:
        if self._attributes.get("forward") is self:
            del self._attributes["forward"]
            if self._own is not None:
                self._attributes["forward"] = self._own

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.restore()
        return self._forward(*args, **kwargs)


def _call(module: nn.Module, role: _Role, args: Any, kwargs: Any) -> Any:
    if role.region is not None:
        forward = functools.partial(_run_region, module, role)
    elif not role.is_in_a_block and heads.is_a_head(module):
        forward = functools.partial(_run_head, module, role)
    else:
        return module._call_impl(*args, **kwargs)
    swapped = _SwappedForward(module, forward)
    try:
        return module._call_impl(*args, **kwargs)
    finally:
        swapped.restore()


def _dispatch(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if (
        torch.compiler.is_dynamo_compiling()
        or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None
        or not (_calls.is_driven or in_backward())
        or is_transformed()
    ):
        return module._call_impl(*args, **kwargs)
    if module not in _roles:
        _assign(module)
    if _calls.rooms is not None:
        return _call(module, _roles[module], args, kwargs)
    _calls.rooms = {}
    try:
        with heads.weights_unchanged():
            return _call(module, _roles[module], args, kwargs)
    finally:
        _calls.rooms = None


@functools.cache
def adapt_dynamo() -> None:
    torch._dynamo.eval_frame.skip_code(_dispatch.__code__)
    from .logits import graphs

    graphs.install()


def start(backend: str) -> None:
    global _backend
    _backend = running.backend = backend
    _calls.is_driven = True
    nn.Module._compiled_call_impl = None if backend == "none" else _dispatch  # type: ignore[assignment]
