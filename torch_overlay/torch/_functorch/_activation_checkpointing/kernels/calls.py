"""An op and its arguments, with a ``TensorSpec`` for each tensor, as a cache key."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from ..graphs.sizes import Sizes, TensorSpec


_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
_PLAIN = (int, float, complex, str, type(None), torch.device, *_ENUMS)
# Stands for an argument that a probe cannot make up, such as a generator or a subgraph.
UNKNOWN = object()


def _map(fn: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (tuple, list)) and not isinstance(value, TensorSpec):
        return tuple(_map(fn, item) for item in value)
    if isinstance(value, dict):
        return tuple((key, _map(fn, item)) for key, item in value.items())
    return fn(value)


def _flatten(value: Any) -> list[Any]:
    found: list[Any] = []
    _map(found.append, value)
    return found


def _is_builtin(target: object) -> bool:
    return getattr(target, "namespace", None) in ("aten", "prims")


class KernelCall(NamedTuple):
    target: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: Any

    @classmethod
    def of(
        cls, sizes: Sizes, target: Any, args: Any, kwargs: Any, results: Any
    ) -> KernelCall:
        is_custom, shaped = not _is_builtin(target), set[object]()
        for value in _flatten((args, list(kwargs.values()))) if is_custom else ():
            value = value.meta.get("val") if isinstance(value, Node) else value
            shaped.update(free_symbols(value) if torch.is_tensor(value) else ())

        # This closure is a cycle, so it must not hold a tensor that a dry run counts.
        def describe(value: Any) -> Any:
            # A custom kernel may not check its bounds, so no number is invented for it.
            if is_custom and isinstance(value, torch.SymFloat):
                return UNKNOWN
            if is_custom and isinstance(value, torch.SymInt):
                is_size = shaped.issuperset(free_symbols(value))
                if not is_size and sizes.of(value) != value.node.hint:
                    return UNKNOWN
            if isinstance(value, Node):
                if isinstance(tensor := value.meta.get("val"), torch.Tensor):
                    return sizes.spec_of_value(tensor)
                return _map(describe, value.meta.get("val", UNKNOWN))
            if isinstance(value, torch.Tensor):
                return sizes.spec(value)
            if isinstance(value, torch.SymInt):
                return sizes.of(value)
            if isinstance(value, torch.SymFloat):
                return 0.5  # any value will do, since no shape depends on a float
            return value if isinstance(value, _PLAIN) else UNKNOWN

        return cls(target, *(_map(describe, part) for part in (args, kwargs, results)))

    @classmethod
    def of_tensors(
        cls, target: Any, args: Any, kwargs: Any, results: Any
    ) -> KernelCall:
        """Describe a call on real tensors, whose sizes are plain numbers."""

        def describe(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                shape = tuple(value.shape)
                return TensorSpec(shape, value.stride(), value.dtype, value.device)
            return value if isinstance(value, _PLAIN) else UNKNOWN

        return cls(target, *(_map(describe, part) for part in (args, kwargs, results)))

    @classmethod
    def of_node(cls, sizes: Sizes, node: Node) -> KernelCall:
        return cls.of(sizes, node.target, node.args, node.kwargs, node)

    def map(self, fn: Callable[[Any], Any]) -> KernelCall:
        """The call with ``fn`` applied to each argument and each result."""
        kwargs = tuple((name, _map(fn, value)) for name, value in self.kwargs)
        return KernelCall(
            self.target, _map(fn, self.args), kwargs, _map(fn, self.results)
        )

    def arguments(self) -> list[Any]:
        return _flatten((self.args, [value for _, value in self.kwargs]))

    def operands(self) -> list[TensorSpec]:
        return [value for value in self.arguments() if isinstance(value, TensorSpec)]

    def outputs(self) -> list[TensorSpec]:
        return [v for v in _flatten(self.results) if isinstance(v, TensorSpec)]

    def traffic(self) -> int:
        """The bytes read and written, if each is touched once."""
        return sum(spec.distinct_bytes for spec in self.operands() + self.outputs())

    def device(self) -> torch.device:
        devices = [spec.device for spec in self.outputs() + self.operands()]
        return next((d for d in devices if d.type != "cpu"), torch.device("cpu"))

    def is_builtin(self) -> bool:
        return _is_builtin(self.target)
