"""Defer the logits that a compiled graph returns, whoever has compiled it.

The graph returns the head's input in their place, and the head runs after it in eager
mode. A loss inside the graph is then the only user of its logits, so the planner can
slice them.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.builder import VariableBuilder
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg
from torch.nn import functional

from ..process import Autocast, pager_of
from .origins import has_no_room
from .tensor import Deferred, graph_inputs


# What a model does to its logits before it returns them. Autocast ignores these.
_METHODS = {
    "contiguous",
    "div",
    "float",
    "mul",
    "reshape",
    "tanh",
    "to",
    "transpose",
    "view",
}
# A head is this many times as wide as its input, or wider at all and this wide.
_WIDENING, _VOCABULARY = 4, 8192
_FUNCTIONS = {operator.getitem, operator.mul, operator.truediv, torch.tanh}
_is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]


def _version(tensor: Tensor) -> int:
    """The number of changes in place. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def _value(node: object) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _is_a_head(node: Node) -> bool:
    if node.target is not functional.linear or node.kwargs:
        return False
    weights = [arg for arg in node.args[1:] if isinstance(arg, Node)]
    # They are read again after the graph, so it must not change them.
    readers = {user.target for weight in weights for user in weight.users}
    shape = _value(weights[0]).shape
    return (
        all(weight.op == "placeholder" for weight in weights)
        and readers <= {functional.linear, functional.embedding}
        and tuple(map(type, shape)) == (int, int)
        and shape[0] > min(_WIDENING * shape[1], max(_VOCABULARY - 1, shape[1]))
        and not statically_known_true(2 * _value(node.args[0]).numel() <= shape[1] ** 2)
    )


def _chain(node: object) -> list[Node]:
    """The ops from a head to ``node``. Empty if it is not made so."""
    value = _value(node)
    if not isinstance(node, Node) or not isinstance(value, Tensor):
        return []
    if _version(value):  # the graph changes it in place
        return []
    if _is_a_head(node):
        return [node]
    tensors = [n for n in node.all_input_nodes if isinstance(_value(n), Tensor)]
    is_known = node.target in (_METHODS if node.op == "call_method" else _FUNCTIONS)
    before = _chain(tensors[0]) if is_known and len(tensors) == 1 else []
    return [*before, node] if before else []


class _Tail:
    """The ops that make a graph's logits, taken out of it to run after it."""

    def __init__(self, module: GraphModule, ops: list[Node]) -> None:
        graph, output = module.graph, module.graph.output_node()
        self._outputs: list[Any] = list(output.args[0])  # type: ignore[arg-type]
        # For each op: whether it has a gradient, and the autocast that it ran under.
        self._modes = {op: (_value(op).requires_grad, self._autocast(op)) for op in ops}
        self._inputs = {n: i for i, n in enumerate(graph.find_nodes(op="placeholder"))}
        needed = [*self._outputs, *(arg for op in ops for arg in op.all_input_nodes)]
        self._returned = [
            node
            for node in dict.fromkeys(needed)
            if node not in self._modes
            and (node in self._outputs or node not in self._inputs)
        ]
        output.args = (tuple(self._returned),)
        module.recompile()

    @staticmethod
    def _autocast(op: Node) -> Autocast:
        value, operands = _value(op), map(_value, op.all_input_nodes)
        is_cast = op.target is functional.linear and any(
            t.dtype != value.dtype for t in operands
        )
        return Autocast(value.device.type, value.dtype if is_cast else None)

    def run(self, args: Any, results: Any) -> list[Any]:
        known = {node: args[index] for node, index in self._inputs.items()}
        known.update(zip(self._returned, results))
        for op, (has_gradient, autocast) in self._modes.items():
            (first, *rest), kwargs = map_arg((op.args, op.kwargs), known.__getitem__)
            if op.op == "call_method":
                function = getattr(first, str(op.target))
            else:
                function = functools.partial(op.target, first)  # type: ignore[arg-type, misc, operator]
            with torch.set_grad_enabled(has_gradient), autocast.restored():
                known[op] = function(*rest, **kwargs)
        return [known[node] for node in self._outputs]


def _most_bytes(module: GraphModule) -> int:
    """About what a call would add if it kept every tensor, with a gradient for each."""
    values = (v for node in module.graph.nodes if isinstance(v := _value(node), Tensor))
    sizes = (v.numel() * v.element_size() for v in values if not v._is_view())
    return 2 * sum(n if isinstance(n, int) else n.node.hint or 0 for n in sizes)


def _may_change(module: GraphModule, tensors: list[Tensor]) -> bool:
    """Whether the graph may write to their memory, be it through ``.data``."""

    def is_a_write(user: Node) -> bool:  # not all of these raise a version
        name = getattr(user.target, "__name__", str(user.target))
        is_in_place = name.endswith("_") and not name.endswith("__")
        return user.op != "output" and (is_in_place or _value(user) is None)

    return any(
        _version(value) or any(map(is_a_write, node.users))
        for node in module.graph.nodes
        if isinstance(value := _value(node), Tensor)
        if any(_is_alias(value, tensor) for tensor in tensors)
    )


def _tail_of(module: GraphModule) -> _Tail | None:
    outputs: Any = module.graph.output_node().args[0]
    if not isinstance(outputs, tuple | list) or not all(
        isinstance(n, Node) for n in outputs
    ):
        return None
    ops = sorted({op for output in outputs for op in _chain(output)})
    kept = [
        _value(n) for n in outputs if n not in ops and isinstance(_value(n), Tensor)
    ]
    operands = [_value(op.args[0]) for op in ops if op.target is functional.linear]
    if not ops or any(_is_alias(_value(op), t) for op in ops for t in kept):
        return None
    pager = pager_of(_value(ops[0]).device)
    if pager is None or not has_no_room(pager, _most_bytes(module)):
        return None
    # The head's input is read after the graph, too.
    is_changed = _may_change(module, [*operands, *map(_value, ops)])
    return None if is_changed else _Tail(module, ops)


@functools.cache
def install() -> None:
    call_user_compiler, wrap = OutputGraph.call_user_compiler, VariableBuilder.__call__

    def compile_graph(self: Any, module: GraphModule, *rest: Any) -> Callable[..., Any]:
        tail = None if self.export else _tail_of(module)
        has_deferred_inputs = bool(graph_inputs.views)
        compiled = call_user_compiler(self, module, *rest)

        def run(*args: Any) -> Any:
            inputs = list(graph_inputs.views.values())
            graph_inputs.release()
            results = compiled(*args)
            for tensor, view in inputs:
                tensor.follow(view)
            return results if tail is None else tail.run(args, results)

        return run if tail or has_deferred_inputs else compiled

    def wrap_input(self: Any, value: object) -> Any:
        """Have Dynamo read a deferred input, so that a graph gets ordinary values."""
        if type(value) is not Deferred:
            return wrap(self, value)
        install_guard(self.source.make_guard(GuardBuilder.TYPE_MATCH))
        view = value.graph_input
        if view in self.tx.output.side_effects:  # it has come by another name
            return wrap(self, view)
        source = AttrSource(self.source, "graph_input")
        variable = wrap(VariableBuilder(self.tx, source), view)
        # Only the graph gets the view. Hooks, attributes and the code after a graph
        # break go by this source, to the script's own tensor.
        variable.source = self.source
        return variable

    OutputGraph.call_user_compiler = compile_graph  # type: ignore[method-assign, assignment]
    VariableBuilder.__call__ = wrap_input  # type: ignore[method-assign]
