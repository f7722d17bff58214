"""The tensor that stands in for logits, before and after it is read."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import TensorBase
from torch.utils import _pytree as pytree

from ..process import say
from .ops import Layout
from .recipes import Recipe
from .running import computed, joined, plain_modes


# What a deferred tensor can answer without its values.
_PROPERTIES = """
    device dtype grad_fn is_cpu is_cuda is_leaf is_meta is_mps is_nested is_quantized
    is_sparse is_xla is_xpu itemsize layout nbytes ndim requires_grad shape
"""
_METHODS = """
    __len__ dim element_size get_device is_complex is_contiguous is_floating_point
    ndimension nelement numel size stride
"""
_FACTS = {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()} | {
    getattr(space, name)
    for name in _METHODS.split()
    for space in (torch, Tensor)
    if hasattr(space, name)
}
# FSDP2 asks it of every output.
_BASE = vars(TensorBase)["_base"].__get__
_COPIES = {Tensor.item, Tensor.tolist}


def _total(parts: Iterable[Tensor | None]) -> Tensor | None:
    known = [part for part in parts if part is not None]
    return functools.reduce(torch.add, known) if known else None


# Each is answered from the tensors that retain a deferred tensor's gradient.
_GRADIENT_FACTS: dict[object, Callable[[list[Tensor]], object]] = {
    vars(TensorBase)["grad"].__get__: lambda parts: _total(part.grad for part in parts),
    vars(TensorBase)["retains_grad"].__get__: bool,
}


class _Wrap(torch.autograd.Function):
    """Gives a deferred tensor a history, for C++ code and for other Functions."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, layout: Layout) -> Tensor:
        ctx.set_materialize_grads(False)
        return Deferred.empty(layout)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


class _Follow(torch.autograd.Function):
    """Gives ``tensor`` the history of ``source``, which has the same values."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, source: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None]:
        return None, gradient


class Deferred(Tensor):
    # Records an op on deferred tensors, or returns NotImplemented. ``record`` sets it.
    recorder: Callable[[Any, Any, Any], Any]

    # None once a change in place has given it another history.
    recipe: Recipe | None
    # The head's input, or a view of it, if FSDP has to hook the start of its backward.
    hidden: Tensor | None
    # The deferred tensor that it is a view of, and those that are views of it.
    _viewed: Deferred | None
    _views: list[weakref.ref[Deferred]]
    _value: Tensor | None
    # For a view, whether its value's gradient passes through its anchor.
    _is_joined = False
    # Its history and its value's version, when the two last agreed.
    _agreed: tuple[object, int]
    # Its value's history when it was read. A change with gradients off keeps that.
    _first_history: object
    _excluded_keys: Any

    @staticmethod
    def empty(layout: Layout) -> Deferred:
        shape, stride, dtype, device = layout
        self = Tensor._make_wrapper_subclass(
            Deferred, shape, strides=stride, dtype=dtype, device=device
        )
        # C++ that takes its address without asking gets an error, and not a crash.
        torch._C._set_throw_on_mutable_data_ptr(self)
        return self

    @staticmethod
    def of(
        recipe: Recipe,
        layout: Layout,
        viewed: Deferred | None = None,
        hidden: Tensor | None = None,
    ) -> Deferred:
        with plain_modes(layout.device.type, recipe.op.keeps_gradient):
            if recipe.op.keeps_gradient:
                zero = torch.zeros((), dtype=layout.dtype, device=layout.device)
                recipe.anchor = joined(
                    zero.expand(layout.shape), recipe, is_anchor=True
                )
                self = _Wrap.apply(recipe.anchor, layout)
            else:
                self = Deferred.empty(layout)
            self._excluded_keys = torch._C._dispatch_tls_local_exclude_set()
        self.recipe, self.hidden, self._value = recipe, hidden, None
        self._viewed, self._views, self._agreed = viewed, [], (self._history(), 0)
        if viewed is not None:
            viewed._views = [
                *(v for v in viewed._views if v() is not None),
                weakref.ref(self),
            ]
        return self

    def _history(self) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            return self.grad_fn

    def _base_tensor(self) -> Deferred:
        return self if self._viewed is None else self._viewed._base_tensor()

    def _family(self) -> Iterator[tuple[Deferred, Deferred | None]]:
        """Itself and its views, each after the tensor that it is a view of."""
        yield self, self._viewed
        for view in (ref() for ref in self._views):
            if view is not None:
                yield from view._family()

    @property
    def is_read(self) -> bool:
        return self._value is not None

    def _read(self) -> None:
        for member, viewed in self._base_tensor()._family():
            if (recipe := member.recipe) is None:
                continue
            if viewed is None:
                value = computed(recipe)
            else:  # views share their memory, as they would have
                (_, *args), kwargs = recipe.arguments
                with plain_modes(recipe.op.autocast.device, True):
                    value = recipe.op.run((viewed._value, *args), kwargs)
                    member._is_joined = recipe.watch.is_observed
                    value = joined(value, recipe) if member._is_joined else value
            member._value, member._agreed = value, (member._agreed[0], value._version)
            member._first_history = value.grad_fn

    def _catch_up(self) -> None:
        """Read it, or pass on the history that a Function has given it in place."""
        if self._value is not None and self._history() is self._agreed[0]:
            return
        # Under ``__torch_dispatch__``, autograd is switched off.
        included = torch._C._dispatch_tls_local_include_set()
        with torch._C._ForceDispatchKeyGuard(included, self._excluded_keys):
            if self._value is None:
                self._read()
            else:
                self._follow(self._value, self)
                self._drop_recipe(self._value)

    def _drop_recipe(self, value: Tensor) -> None:
        """A retained gradient goes on adding up after a change in place."""
        anchor = None if self.recipe is None else self.recipe.anchor
        if anchor is not None and anchor.retains_grad and value.requires_grad:
            total = _total(part.grad for part in self._retained())
            value.retain_grad()
            value.grad = total
        self.recipe = self.hidden = None

    @property
    def value(self) -> Tensor:
        """The ordinary tensor that it stands for."""
        self._catch_up()
        return self._value  # type: ignore[return-value]

    def _follow(self, tensor: Tensor, source: Tensor) -> None:
        with (
            torch._C.DisableTorchFunctionSubclass(),
            plain_modes(self.device.type, True),
        ):
            if source.grad_fn is not None:
                _Follow.apply(tensor, source)
        self._agreed = self._history(), self._value._version  # type: ignore[union-attr]

    def _note_changes(self) -> None:
        """After an op in place, the recipe and the history are those of old values."""
        for member, _ in self._base_tensor()._family():
            value = member._value
            if value is not None and value._version != member._agreed[1]:
                if value.grad_fn is not member._first_history:
                    member._drop_recipe(value)
                member._follow(member, value)

    def _observed(self) -> list[Tensor]:
        """The tensors whose gradients add up to this one's. Mostly there is one."""
        if self.is_read:
            self._catch_up()
            self._note_changes()
        recipe, is_view = self.recipe, self._viewed is not None
        if not recipe or recipe.anchor is None:
            return [self.value]
        if is_view and self.is_read and not self._is_joined:
            # What reads a view's values goes straight to its base, past the anchor.
            recipe.watch.is_observed |= recipe.watch.has_users
            return [self.value, recipe.anchor][: 1 + recipe.watch.has_users]
        recipe.watch.is_observed = True
        return [recipe.anchor]

    def _register_hook(self, hook: Any) -> Any:
        function = hook.func if isinstance(hook, functools.partial) else hook
        module = str(getattr(function, "__module__", ""))
        if module.startswith("torch.distributed.fsdp") and self.hidden is not None:
            # This hook only marks the start of a backward, and reads no gradient.
            return self.hidden.register_hook(hook)
        if len(parts := self._observed()) == 1:
            return parts[0].register_hook(hook)
        say("a hook on a view of the logits gets its gradient in two parts.")
        handles = tuple(part.register_hook(hook) for part in parts)
        return torch.autograd.graph._MultiHandle(handles)

    def _retained(self) -> list[Tensor]:
        parts = self.recipe.anchor if self.recipe else None, self._value
        return [part for part in parts if part is not None and part.retains_grad]

    @staticmethod
    def call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self = args[0] if args and type(args[0]) is Deferred else None
        if self is not None and not self.is_read and function in _FACTS:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if self is not None and not self.is_read and function == _BASE:
            return None if self._viewed is None else self._base_tensor()
        fact = _GRADIENT_FACTS.get(function)
        if self is not None and fact and (self._retained() or not self.is_read):
            return fact(self._retained())
        if self is not None and function is Tensor.retain_grad and self.requires_grad:
            for part in self._observed():
                part.retain_grad()
            return None
        if self is not None and function is Tensor.register_hook:
            return self._register_hook(args[1])
        is_unread_view = self is not None and not (self.is_read or self._viewed is None)
        if is_unread_view and function in _COPIES:
            # Reading it would compute all of its base, and keep that.
            return function(computed(args[0].recipe))
        if function is torch.autograd.grad:
            return _gradients(*args, **kwargs)
        if (result := Deferred.recorder(function, args, kwargs)) is not NotImplemented:
            return result
        return _on_values(function, args, kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return Deferred.call(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Only C++ code gets here, such as TorchScript. Autograd has seen the op."""
        given = pytree.tree_map_only(Deferred, lambda t: t.value, (args, kwargs or {}))
        return function(*given[0], **given[1])


def _gradients(outputs: Any, inputs: Sequence[Any], **kwargs: Any) -> Any:
    """``torch.autograd.grad``."""
    groups = [t._observed() if type(t) is Deferred else [t] for t in inputs]
    if any(len(group) > 1 for group in groups):
        kwargs["allow_unused"] = True
    parts = [part for group in groups for part in group]
    found = iter(_on_values(torch.autograd.grad, (outputs, parts), kwargs))
    return tuple(_total([next(found) for _ in group]) for group in groups)


def backward(function: Any, *args: Any, **kwargs: Any) -> None:
    """``torch.autograd.backward``, whose ``inputs`` may be deferred."""
    given = args[5] if len(args) > 5 else kwargs.get("inputs")
    inputs = [given] if isinstance(given, Tensor) else given
    if isinstance(inputs, list | tuple) and any(type(t) is Deferred for t in inputs):
        groups = (t._observed() if type(t) is Deferred else [t] for t in inputs)
        args, kwargs = (
            args[:5],
            {**kwargs, "inputs": [t for group in groups for t in group]},
        )
    function(*args, **kwargs)


def with_values(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*(a.value if type(a) is Deferred else a for a in args), **kwargs)


def _on_values(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    seen: list[Deferred] = []

    def read(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(read, value))
        if type(value) is not Deferred:
            return value
        seen.append(value)
        return value.value

    args, kwargs = read(args), {name: read(value) for name, value in kwargs.items()}
    if seen:
        result = function(*args, **kwargs)
    else:  # it is in some other container, and is read once the op is dispatched
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs)
    for tensor in seen:
        tensor._note_changes()
    return next((tensor for tensor in seen if tensor._value is result), result)
