"""Numbers for a graph's symbolic sizes, so that its memory can be counted in bytes."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import (
    free_symbols,
    free_unbacked_symbols,
    StrictMinMaxConstraint,
)
from torch.utils import _pytree as pytree


# The value that the partitioner, too, assumes for a data-dependent size with no bound.
GUESSED_SIZE = 4096
# An upper bound beyond this only says that the size fits an integer type.
_NO_BOUND = 2**31 - 2
# CUDA's caching allocator rounds every block up to a multiple of this.
_BLOCK_BYTES = 512
# Each of these returns at most one row for each element that it is given.
_SELECTING = ("nonzero", "masked_select", "unique")


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def distinct_bytes(self) -> int:
        """Like ``nbytes``, but a broadcast element counts once."""
        sizes = (size for size, step in zip(self.shape, self.stride) if step)
        return math.prod(sizes) * self.dtype.itemsize

    @property
    def storage_bytes(self) -> int:
        """What ``empty`` allocates, with the gaps in a slice of a larger tensor."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride))
        return (last + 1) * self.dtype.itemsize if self.nbytes else 0

    def empty(self) -> torch.Tensor:
        shape, stride, dtype, device = self
        return torch.empty_strided(shape, stride, dtype=dtype, device=device)


def tensors_of(node: Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return [value]
    return [v for v in pytree.tree_leaves(value) if isinstance(v, torch.Tensor)]


def limited_device(graph: Graph) -> torch.device:
    """The device that a limit applies to: the first accelerator, if one is used."""
    devices = (value.device for node in graph.nodes for value in tensors_of(node))
    return next((d for d in devices if d.type != "cpu"), torch.device("cpu"))


class Sizes:
    """A value for each symbol of one graph. Only ``require`` adds a guard."""

    def __init__(self, graph: Graph, chosen: dict[sympy.Symbol, int] | None = None):
        """The symbols that are not ``chosen`` take the sizes of the compiling call."""
        inputs = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
        self.shape_env: Any = getattr(detect_fake_mode(inputs), "shape_env", None)
        self.device = limited_device(graph).type
        # The sizes in the call that is being compiled.
        hints = getattr(self.shape_env, "backed_var_to_val", None)
        self.hints = (
            getattr(self.shape_env, "var_to_val", {}) if hints is None else hints
        )
        # The symbols in the inputs' shapes.
        self.values: dict[sympy.Symbol, int] = {}
        # The symbols that depend on data, and the ones among them with no known bound.
        self._data_dependent: dict[sympy.Symbol, int] = {}
        self.guessed: set[sympy.Symbol] = set()
        # If not 0, the value of every data-dependent symbol that has no hint.
        self._unhinted = 0
        self._known: dict[sympy.Expr, int] = {}
        # By the identity of a node's value, which the copies of a graph share.
        self._specs: dict[int, tuple[torch.Tensor, TensorSpec]] = {}
        for value in inputs:
            if isinstance(value, (torch.Tensor, torch.SymInt)):
                for symbol in free_symbols(value):
                    if hint := self._hint(symbol):
                        self.values[symbol] = (chosen or {}).get(symbol, hint)
        for node in graph.nodes:
            # The value, not the binding, has the name that the other nodes use.
            if node.meta.get("unbacked_bindings"):
                for symbol in free_unbacked_symbols(node.meta["val"]):
                    self._data_dependent.setdefault(symbol, self._bound(symbol, node))

    @functools.cached_property
    def marked(self) -> set[sympy.Symbol]:
        """The symbols with a range from ``mark_dynamic``. No guard may narrow that."""
        return {
            symbol
            for tracked in getattr(self.shape_env, "tracked_fakes", None) or ()
            for size, constraint in zip(
                getattr(tracked.fake, "shape", ()),
                getattr(tracked.symbolic_context, "constraint_sizes", None) or (),
            )
            if isinstance(constraint, StrictMinMaxConstraint) and type(size) is not int
            for symbol in size.node.expr.free_symbols & self.values.keys()
        }

    def _hint(self, symbol: sympy.Symbol) -> int:
        """The larger of the size in this call and the user's hint; 0 for neither."""
        override = getattr(self.shape_env, "var_to_hint_override", {}).get(symbol, 0)
        hint = sympy.sympify(self.hints.get(symbol, 0))  # a jagged size is no number
        return max(int(hint), override) if symbol.is_integer and hint.is_Integer else 0

    def upper_bound(self, symbol: sympy.Symbol) -> int | None:
        known = self.shape_env.var_to_range.get(symbol)
        return int(known.upper) if known and known.upper < _NO_BOUND else None

    def _bound(self, symbol: sympy.Symbol, node: Node) -> int:
        if size := self._hint(symbol) or self.upper_bound(symbol):
            return size
        if any(name in str(node.target) for name in _SELECTING):
            return self.of(node.all_input_nodes[0].meta["val"].numel())
        if node.target is torch.ops.aten.index.Tensor:  # by a mask
            return self.of(node.all_input_nodes[-1].meta["val"].numel())
        return 0

    def with_little_data(self) -> Sizes | None:
        """These sizes with the data-dependent ones at 2; None if there are none."""
        unhinted = [s for s in self._data_dependent if not self._hint(s)]
        little = copy.copy(self)
        little._known, little._specs, little._unhinted = {}, {}, 2
        return little if unhinted else None

    def _value(self, symbol: sympy.Symbol) -> int:
        if symbol in self.values:
            return self.values[symbol]
        size = self._hint(symbol) or self._unhinted or self._data_dependent.get(symbol)
        if not (size := size or self.upper_bound(symbol) or 0):
            self.guessed.add(symbol)
        return size or GUESSED_SIZE

    def of(self, size: Any) -> int:
        """The value of an int, a SymInt or an expression."""
        if isinstance(size, int):
            return size
        expr = size.node.expr if isinstance(size, torch.SymInt) else size
        if expr not in self._known:
            values = {s: sympy.Integer(self._value(s)) for s in expr.free_symbols}
            self._known[expr] = int(expr.xreplace(values))
        return self._known[expr]

    def least(self, size: sympy.Expr) -> int:
        """The largest n for which a guard may require ``size >= n``."""
        ranges = self.shape_env.var_to_range
        lowest = {s: ranges[s].lower for s in self.marked}
        return int(size.xreplace(lowest).xreplace(self.hints))

    def require(self, condition: sympy.Basic) -> None:
        """Guard on a condition that holds for this call."""
        self.shape_env.evaluate_expr(condition)

    @contextlib.contextmanager
    def deferring_guards(self) -> Iterator[list[Callable[[], object]]]:
        """Code inside adds no guards. Each of the yielded functions adds one later."""
        env = self.shape_env
        guards: list[Callable[[], object]] = []
        if env is None:
            yield guards
            return
        evaluate = env.evaluate_expr

        def record(*args: Any, **kwargs: Any) -> object:
            result = evaluate(*args, **kwargs)
            guards.append(functools.partial(evaluate, *args, **kwargs))
            return result

        # A fake op that is found in this cache does not evaluate its guards again.
        env.fake_tensor_cache.clear()
        try:
            with env.suppress_guards(), mock.patch.object(env, "evaluate_expr", record):
                yield guards
        finally:
            env.fake_tensor_cache.clear()

    def spec(self, tensor: torch.Tensor) -> TensorSpec:
        shape = tuple(map(self.of, tensor.shape))
        strided = tensor.layout == torch.strided
        stride = tuple(map(self.of, tensor.stride())) if strided else ()
        return TensorSpec(shape, stride, tensor.dtype, tensor.device)

    def spec_of_value(self, value: torch.Tensor) -> TensorSpec:
        """Like ``spec``, but cached. The cache keeps ``value`` alive."""
        if (known := self._specs.get(id(value))) is None:
            known = self._specs[id(value)] = value, self.spec(value)
        return known[1]

    def allocated(self, nbytes: int, device: torch.device) -> int:
        """The bytes that an allocation takes on the limited device; 0 on any other."""
        if device.type != self.device:
            return 0
        block = 1 if device.type == "cpu" else _BLOCK_BYTES
        return -(-nbytes // block) * block

    def bytes_of(self, node: Node) -> int:
        """The bytes that the node's results are allocated, if none is a view."""
        specs = map(self.spec_of_value, tensors_of(node))
        return sum(self.allocated(spec.nbytes, spec.device) for spec in specs)
