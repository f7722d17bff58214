"""The tensor that stands in for a large result, before and after it is read."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import TensorBase
from torch._functorch._activation_checkpointing.memory.kernels import (
    without_the_jit_tracer,
)
from torch._functorch._activation_checkpointing.memory.mode import hidden_from_dynamo
from torch._functorch._activation_checkpointing.memory.ops import is_custom, tensors_in
from torch._functorch._activation_checkpointing.units.tape.buffers import layout_of
from torch._guards import CompileContext
from torch.utils import _pytree as pytree

from .contents import Contents, View
from .gates import guard_the_next_nodes
from .running import computed
from .steps import Leaf, Step, Value


_ON_ITS_MEMORY = (
    *("__array__", "__dlpack__", "apply_", "as_subclass", "const_data_ptr", "data_ptr"),
    *("is_shared", "map_", "numpy", "share_memory_", "storage", "untyped_storage"),
    "_typed_storage",
)


class _GraphInputs(threading.local):
    """Keeps the views that ``graph_input`` returns, until the script goes on.

    A tensor cannot keep its own view, since that cycle would never be collected.
    """

    def __init__(self) -> None:
        self.views: dict[int, tuple[Deferred, Tensor]] = {}

    def release(self) -> None:
        if CompileContext.try_get() is None:
            self.views.clear()


graph_inputs = _GraphInputs()


def _on_its_memory(name: str) -> Callable[..., Any]:
    @hidden_from_dynamo
    def method(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.ordinary, name)(*args, **kwargs)

    return method


class Deferred(Tensor):
    # Runs an op that has deferred operands. ``recording`` sets it.
    recorder: Callable[[Any, Any, Any], Any]

    contents: Contents
    view_ops: View

    @staticmethod
    def of(contents: Contents, view_ops: View, meta: Tensor) -> Deferred:
        graph_inputs.release()
        self = Tensor._make_wrapper_subclass(
            Deferred,
            meta.shape,
            strides=meta.stride(),
            storage_offset=meta.storage_offset(),
            dtype=meta.dtype,
            device=contents.storage.device,
        )
        torch._functionalize_unsafe_set(self, contents.empty)
        self.contents, self.view_ops = contents, view_ops
        guard_the_next_nodes(ordinary)
        return self

    @property
    def recipe(self) -> Value | None:
        """The recipe for its values; None once it has been read."""
        base = self.contents.value
        return None if base is None else self.view_ops.value(base)

    def alias(self) -> Tensor:
        """Read it. Returns an ordinary tensor on its memory, with no history."""
        self.contents.read()
        with torch._C.DisableTorchFunction(), torch.inference_mode(self.is_inference()):
            return layout_of(self).on(TensorBase.untyped_storage(self))

    def snapshot(self) -> Tensor:
        """Its values, for reading only. A small view is computed without its base."""
        contents = self.contents
        if 2 * self.numel() <= contents.meta.numel() and (recipe := self.recipe):
            return computed(recipe)
        return self.alias()

    @property
    def ordinary(self) -> Tensor:
        """Read it. Returns an ordinary view of it, which shares its history."""
        self.contents.read()
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch.inference_mode(self.is_inference()),
            torch.enable_grad(),
        ):
            return torch.ops.aten.alias.default(self)

    @property
    @hidden_from_dynamo
    def graph_input(self) -> Tensor:
        """``ordinary``, as the same object for all of Dynamo's guards on one call."""
        if id(self) not in graph_inputs.views:
            graph_inputs.views[id(self)] = self, self._with_attributes(self.ordinary)
        return graph_inputs.views[id(self)][1]

    @hidden_from_dynamo
    def follow(self, view: Tensor) -> None:
        """Take the memory of its ``graph_input``, if a graph has assigned ``.data``."""
        with torch._C.DisableTorchFunction():
            own, other = map(TensorBase.untyped_storage, (self, view))
            if own is not other or layout_of(self) != layout_of(view):
                self.data = view

    def _with_attributes(self, tensor: Tensor) -> Tensor:
        """Give ``tensor`` the script's attributes, such as ``mark_dynamic``'s."""
        # With the last, Dynamo would guard on the identity of a view made for one call.
        own = "contents", "view_ops", "_dynamo_static_input_type"
        vars(tensor).update((k, v) for k, v in vars(self).items() if k not in own)
        return tensor

    def _detached(self) -> Tensor:
        return self._with_attributes(self.alias().requires_grad_(self.requires_grad))

    def __repr__(self, **kwargs: Any) -> str:  # type: ignore[override]
        return repr(self.snapshot().detach().requires_grad_(self.requires_grad))

    def __format__(self, spec: str) -> str:
        return (
            format(self.item(), spec)
            if not self.dim()
            else object.__format__(self, spec)
        )

    def fill_diagonal_(self, fill_value: Any, wrap: bool = False) -> Tensor:
        """Fill through a mask. PyTorch's own method would need the tensor's memory."""
        if (
            self.contents.value is None
            or self.dim() != 2
            or self.size(0) != self.size(1)
        ):
            return super().fill_diagonal_(fill_value, wrap)
        places = torch.arange(len(self), device=self.device)
        is_diagonal = expanded(places[:, None], self.shape) == places
        return self.masked_fill_(is_diagonal, fill_value)

    def tolist(self) -> Any:
        return self.snapshot().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._detached().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self._detached() if self.is_leaf else self.ordinary, memo)

    @property
    def _cdata(self) -> int:  # type: ignore[override]
        self.contents.read()
        return super()._cdata

    @property
    def __cuda_array_interface__(self) -> Any:  # type: ignore[override]
        if not self.is_cuda:
            raise AttributeError("only a CUDA tensor has __cuda_array_interface__")
        return self.ordinary.__cuda_array_interface__

    @classmethod
    @hidden_from_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction(), without_the_jit_tracer():
            return Deferred.recorder(op, args, kwargs or {})

    @classmethod
    @hidden_from_dynamo
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        graph_inputs.release()
        given = tensors_in((*args, *(kwargs := kwargs or {}).values()))
        deferred = [tensor for tensor in given if type(tensor) is Deferred]
        if is_custom(function):  # its kernel may run above autograd, and pass no mode
            for tensor in deferred:
                tensor.contents.read()
        has_a_say = any(kind not in (Deferred, Tensor) for kind in types)
        if has_a_say or getattr(function, "__name__", "") in _ON_ITS_MEMORY:
            args, kwargs = pytree.tree_map(ordinary, (args, kwargs))
            return function(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)


for _name in _ON_ITS_MEMORY:
    if hasattr(Tensor, _name):
        setattr(Deferred, _name, _on_its_memory(_name))


def deferred_results(step: Step, is_large: bool = True) -> Any:
    results = []
    for index, meta in enumerate(step.form.results):
        is_own_large = is_large and 2 * meta.numel() >= step.form.results[0].numel()
        contents = Contents(Value(step, index), meta, is_own_large)
        results.append(Deferred.of(contents, View(None), meta))
    return pytree.tree_unflatten(results, step.form.structure)


def expanded(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """``tensor.expand(shape)``, deferred so that what is made from it is too."""
    if type(tensor) is Deferred:
        return tensor.expand(shape)
    op = torch.ops.aten.expand.default
    return deferred_results(Step.of(op, tensor.device, Leaf(tensor), shape).step)


def ordinary(value: Any) -> Any:
    return value.ordinary if type(value) is Deferred else value
