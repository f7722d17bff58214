"""Run one of Inductor's Python wrappers on fake tensors, and count what it holds.

Generated kernels allocate nothing, so they are skipped. Every other call goes through
the dispatcher, where its results are counted until Python frees them.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ..graphs.sizes import Sizes
from ..kernels.calls import KernelCall
from ..kernels.workspace import kernel_usage


class Wrapper(NamedTuple):
    source: str
    constants: dict[str, torch.Tensor]


class _Nothing:
    """Stands in for a compiler, a kernel or an assertion. Using it does nothing."""

    def __getattr__(self, name: str) -> _Nothing:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> _Nothing:
        return self


def _allocate(device: str, shape: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, stride, dtype=dtype, device=device)


def _reinterpret(tensor: Any, shape: Any, stride: Any, offset: int = 0) -> torch.Tensor:
    return tensor.as_strided(shape, stride, tensor.storage_offset() + offset)


def _stand_in(name: str) -> Any:
    """A replacement for a helper of the wrapper's that bypasses the dispatcher."""
    if name == "empty_strided_p2p":  # symmetric memory, which the ranks share
        return lambda *args, **_: _allocate(args[3], *args[:3])
    if name.startswith("empty_strided_"):
        return functools.partial(_allocate, name.split("_")[2])
    if name == "reinterpret_tensor":
        return _reinterpret
    if "misaligned" in name:
        return lambda tensor: tensor
    if name in ("async_compile", "get_raw_stream") or name.startswith("assert_"):
        return _Nothing()
    return None


def _load(wrapper: Wrapper) -> Any:
    scope: dict[str, Any] = {"__name__": "dry_run"}
    for statement in ast.parse(wrapper.source).body:
        exec(compile(ast.Module([statement], []), "<dry run>", "exec"), scope)
        for name, value in scope.items():
            scope[name] = _stand_in(name) or value
    scope.update(wrapper.constants)
    return scope["call"]


class DryRun(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, sizes: Sizes, room: Callable[[object], float]) -> None:
        """``room`` gives the most bytes that probing an op may take."""
        super().__init__()
        self._sizes, self._room = sizes, room
        self._bytes: dict[int, int] = {}  # by storage
        self.held = self._peak = 0
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> DryRun:
        mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
        self._stack.enter_context(mode)
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._stack.close()

    def _free(self, key: int) -> None:
        self.held -= self._bytes.pop(key)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        results = func(*args, **(kwargs or {}))
        if func.namespace == "prim" or getattr(func, "is_view", False):
            return results
        workspace = surplus = 0
        if func is not torch.ops.aten.empty_strided.default:
            call = KernelCall.of(self._sizes, func, args, kwargs or {}, results)
            if call.device().type == self._sizes.device:
                workspace, surplus = kernel_usage(call, self._room(func))
        for tensor in filter(torch.is_tensor, pytree.tree_leaves(results)):
            storage = tensor.untyped_storage()
            if (key := storage._cdata) not in self._bytes:
                size, surplus = self._sizes.of(storage.nbytes()) + surplus, 0
                self._bytes[key] = self._sizes.allocated(size, tensor.device)
                self.held += self._bytes[key]
                weakref.finalize(storage, self._free, key)
        self._peak = max(self._peak, self.held + workspace)
        return results

    def make_up(self, value: Any) -> Any:
        """A stand-in for a fake tensor or a size of the graph, at the chosen sizes."""
        if isinstance(value, torch.Tensor):
            with torch.utils._python_dispatch._disable_current_modes():
                spec = self._sizes.spec(value)
            return spec.empty()
        return self._sizes.of(value) if isinstance(value, torch.SymInt) else value

    def ignore_what_is_held(self) -> None:
        self._bytes = dict.fromkeys(self._bytes, 0)
        self.held = self._peak = 0

    def call(self, wrapper: Wrapper, arguments: list[Any]) -> list[Any]:
        """Run a wrapper. It empties ``arguments``, so that it can free them."""
        return list(_load(wrapper)(arguments))

    def bytes_of(self, values: list[Any]) -> int:
        keys = {v.untyped_storage()._cdata for v in values if torch.is_tensor(v)}
        return sum(self._bytes.get(key, 0) for key in keys)

    def take_peak(self) -> int:
        """The most bytes held since the last ``take_peak``."""
        peak, self._peak = self._peak, self.held
        return peak
