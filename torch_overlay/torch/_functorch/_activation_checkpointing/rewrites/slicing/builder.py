"""Add nodes to a joint graph, each with its fake value."""

import functools
import operator
from typing import Any

import sympy
import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import disable_fake_tensor_cache
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import py_sym_types
from torch.fx.node import map_arg
from torch.utils._ordered_set import OrderedSet
from torch.utils._sympy.functions import FloorDiv, Max

from ...graphs.nodes import base_of, view_source
from ...graphs.planning_graph import NEVER_SAVED, PlanningGraph
from ...graphs.sizes import tensors_of
from .axes import expr_of, packet_of, Size


aten, prims = torch.ops.aten, torch.ops.prims

_OPERATORS = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    FloorDiv: operator.floordiv,
    Max: torch.sym_max,
}
_MATMULS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
# The keys of ``meta`` that a new node copies from the node that it replaces.
_INHERITED = (
    "nn_module_stack",
    "fwd_nn_module_stack",
    "stack_trace",
    "original_aten",
    "source_fn_stack",
    "custom",
    "low_precision_pointwise_barrier",
)


def _value(node: Node) -> Any:
    return node.meta["val"]


def _can_view(tensor: torch.Tensor, shape: list[Any]) -> bool:
    storage = tensor.untyped_storage()
    return tensor.reshape(shape).untyped_storage()._cdata == storage._cdata


class Builder:
    def __init__(self, joint: PlanningGraph) -> None:
        self.graph, self.inductor = joint.graph, joint.inductor
        inputs = self.graph.find_nodes(op="placeholder")
        self._mode: Any = detect_fake_mode([node.meta.get("val") for node in inputs])
        # The forward's nodes, which a rewrite keeps up to date.
        self.forward = OrderedSet(joint.node_info.required_fw_nodes)
        self.created: list[Node] = []
        self._sizes: dict[sympy.Expr, Node] = {
            node.meta["val"].node.expr: node
            for node in inputs
            if isinstance(node.meta.get("val"), torch.SymInt)
        }
        self._last_size = inputs[-1]
        self._descriptions: dict[Node, Any] = {}
        self._values: dict[Any, Any] = {}

    def _add(self, like: Node | None, target: Any, args: Any, kwargs: Any) -> Node:
        node = self.graph.call_function(target, args, kwargs)
        if like is not None:
            node.meta.update((k, like.meta[k]) for k in _INHERITED if k in like.meta)
        self.created.append(node)
        return node

    def call(self, like: Node | None, target: Any, *args: Any, **kwargs: Any) -> Node:
        """Add a call at the graph's insertion point, with the metadata of ``like``."""
        node = self._add(like, target, args, kwargs)
        node.meta["val"] = self.evaluate(target, *args, **kwargs)
        return node

    def describe(self, value: Any) -> Any:
        """A key that is equal for nodes, tensors or lists of them that look alike."""
        if isinstance(value, torch.fx.Node):
            if value not in self._descriptions:
                fake = value.meta.get("val", value.name)
                self._descriptions[value] = self.describe(fake)
            return self._descriptions[value]
        if isinstance(value, torch.Tensor):
            stride = value.stride() if value.layout == torch.strided else value.layout
            return self.describe((value.shape, stride)), value.dtype, value.device
        if isinstance(value, (tuple, list)):
            return tuple(map(self.describe, value))
        if isinstance(value, py_sym_types):  # hashing one would guard on its value
            return type(value), value.node.expr
        return type(value), value

    def evaluate(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        """A call's fake value. It is cached, since symbolic shapes make ops slow."""
        key = self.describe((args, list(kwargs.items())))
        if (target, key) not in self._values:
            # The mode's own cache would take almost as long again to fill.
            with self._mode, disable_fake_tensor_cache(self._mode), torch.no_grad():
                value = target(*map_arg(args, _value), **map_arg(kwargs, _value))
            self._values[target, key] = value
        return self._values[target, key]

    def can_express(self, size: Size) -> bool:
        if isinstance(size, int) or size in self._sizes or size.is_Integer:
            return True
        if size.is_Pow:
            is_product = size.exp.is_Integer and size.exp > 0
            return bool(is_product) and self.can_express(size.base)
        return size.func in _OPERATORS and all(map(self.can_express, size.args))

    def size(self, size: Size) -> Any:
        """An int, or a node that computes ``size`` from the graph's inputs."""
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size not in self._sizes:
            terms = [size.base] * int(size.exp) if size.is_Pow else size.args
            combine = operator.mul if size.is_Pow else _OPERATORS[size.func]

            def add_node(a: Any, b: Any) -> Node:
                with self.graph.inserting_after(self._last_size):
                    self._last_size = self.call(None, combine, a, b)
                self.forward.add(self.created.pop())
                return self._last_size

            self._sizes[size] = functools.reduce(add_node, list(map(self.size, terms)))
        return self._sizes[size]

    def narrow(
        self, like: Node, tensor: Node, dim: int, start: Size, stop: Size
    ) -> Node:
        """Rows ``start`` to ``stop``. A fake ``slice`` would guard on the bounds."""
        ends = self.size(start), self.size(stop)
        node = self._add(like, aten.slice.Tensor, (tensor, dim, *ends), {})
        shape, value = list(_value(tensor).shape), _value(tensor)
        shape[dim] = map_arg(self.size(stop - start), _value)
        node.meta["val"] = self.evaluate(
            aten.as_strided.default, tensor, shape, value.stride()
        )
        return node

    def reshape(self, like: Node, tensor: Node, shape: list[Size]) -> Node:
        """A view, after a copy if need be, so that the memory model sees which."""
        sizes = list(map(self.size, shape))
        if not self.evaluate(_can_view, tensor, sizes):
            layout = torch.contiguous_format
            tensor = self.call(like, aten.clone.default, tensor, memory_format=layout)
        return self.call(like, aten.view.default, tensor, sizes)

    def cast(self, like: Node, tensor: Node, dtype: torch.dtype) -> Node:
        if _value(tensor).dtype == dtype:
            return tensor
        if self.inductor:  # which has no lowering for _to_copy
            return self.call(like, prims.convert_element_type.default, tensor, dtype)
        return self.call(like, aten._to_copy.default, tensor, dtype=dtype)

    def stored(self, like: Node, tensor: Node) -> Node:
        """Make Inductor store ``tensor`` at this point in the graph.

        It would otherwise inline the op into its user, and keep the inputs until then.
        """
        op = packet_of(base_of(tensor))
        if not self.inductor or op in _MATMULS:
            return tensor
        strides = [self.size(expr_of(step)) for step in _value(tensor).stride()]
        force = prims.inductor_force_stride_order.default
        return self.call(like, force, tensor, strides)

    def refresh_views(self) -> None:
        """Give each view its base's fake storage, now that some bases are new.

        AOTAutograd compares storages to find the saved tensors that it may donate.
        """
        for node in self.graph.nodes:
            if NEVER_SAVED in node.meta or (source := view_source(node)) is None:
                continue
            values = tensors_of(node) + tensors_of(source)
            if len({value.untyped_storage()._cdata for value in values}) > 1:
                args, kwargs = map_arg((node.args, node.kwargs), _value)
                with self._mode, torch.no_grad():
                    node.meta["val"] = node.target(*args, **kwargs)

    def assign(self, to_forward: bool) -> None:
        """Assign the nodes added since the last ``assign`` to one of the passes."""
        if to_forward:
            self.forward.update(self.created)
        self.created.clear()

    def replace(self, old: Node, new: Node) -> None:
        self.assign(old in self.forward)
        old.replace_all_uses_with(new)
        self.graph.erase_node(old)
