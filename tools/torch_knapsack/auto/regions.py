"""Run one module's forward as a compiled graph, so that the script sees no change."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import nn, Tensor
from torch.autograd.graph import Node

from .compiled import CompileRate, OneGraph, Uncompilable
from .kv_cache import stand_in_for, StandIn
from .nested import leaves, mapped
from .process import in_backward, version_of
from .replay import compiled_node_behind
from .second_derivative import Before, with_second_derivative
from .survey import kind_of


_graphs: dict[Hashable, OneGraph] = {}


def region(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)


class _Copies:
    """Copies of the activations that enter and leave a call.

    A compiled backward may read one that eager code would not have saved, and the
    script may have changed it in place by then, as in ``x += block(x)``.
    """

    def __init__(self) -> None:
        # By the id of each tensor that was copied: that tensor, and its copy.
        self.pairs: dict[int, tuple[Tensor, Tensor]] = {}

    def of(self, value: Any) -> Any:
        if type(value) is not Tensor or value.grad_fn is None:
            return value
        if id(value) not in self.pairs:
            self.pairs[id(value)] = value, value.clone()
        return self.pairs[id(value)][1]


def _watch(tensor: Tensor) -> tuple[Tensor, int]:
    """A tensor that shares the version of ``tensor`` but not its memory."""
    watch = tensor.detach()
    watch.data = watch.new_empty(0)
    return watch, tensor._version


class Region:
    """What is known of one module. It holds no reference to the module."""

    def __init__(self, backend: str) -> None:
        self._backend, self._rate = backend, CompileRate()
        self._kind: Hashable = None
        self._failure: str | None = None
        # Copies are made until a backward has shown that the script changes nothing.
        self._makes_copies, self._has_seen_changes = True, False
        self._stands_in = True

    def _graph(self, module: nn.Module, arguments: Any, stands_in: bool) -> OneGraph:
        if self._kind is None:
            # Copies that work at other resolutions are better off with static graphs.
            shapes = (v.shape for v in leaves(arguments) if isinstance(v, Tensor))
            self._kind = kind_of(module), tuple(shapes)
        key = self._kind, torch.is_grad_enabled(), stands_in
        if key not in _graphs:
            _graphs[key] = OneGraph(region, self._backend)
        return _graphs[key]

    def _run(self, module: nn.Module, arguments: Any) -> tuple[Any, Any]:
        """The result, and the arguments that the graph was given."""
        caches: dict[StandIn, Any] = {}

        def stand_in(value: Any) -> Any:
            if self._stands_in and (found := stand_in_for(value, module)) is not None:
                caches[found] = value
                return found
            return value

        args, kwargs = given = mapped(stand_in, arguments)
        graph = self._graph(module, arguments, bool(caches))
        try:
            result = graph(self._rate, module, args, dict(kwargs))
        except Uncompilable:
            if not caches:
                raise
            self._stands_in = False
            return self._run(module, arguments)
        for found, cache in caches.items():
            while found.updates:
                update, named = found.updates.pop(0)
                cache.update(*update, **named)
        if caches:
            result = mapped(
                lambda v: caches[v] if isinstance(v, StandIn) else v, result
            )
        return result, given

    def _look_for_changes(self, node: Node, tensors: list[Tensor]) -> None:
        watches = list(map(_watch, tensors))

        def before_backward(_: object) -> None:
            self._has_seen_changes |= any(t._version != v for t, v in watches)
            self._makes_copies = self._has_seen_changes

        node.register_prehook(before_backward)

    def _give_up(self) -> None:
        self._failure = "the script takes its second derivative"

    def __call__(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Raises ``Uncompilable`` if the caller has to run the forward itself."""
        arguments = args, tuple(kwargs.items())
        if not torch.is_grad_enabled():
            return self._run(module, arguments)[0]
        if self._failure is not None and not in_backward():
            raise Uncompilable(self._failure)
        inputs, results, makes_copies = _Copies(), _Copies(), self._makes_copies
        if makes_copies:
            arguments = mapped(inputs.of, arguments)
        versions = [(v, version_of(v)) for v in leaves(arguments) if type(v) is Tensor]
        before = Before(module, makes_copies, self._give_up)
        first_node = torch.autograd._get_sequence_nr()
        result, given = self._run(module, arguments)
        for original, copy in inputs.pairs.values():
            if copy._version:  # the forward itself works in place
                original.copy_(copy)
        tensors = [v for v in leaves(result, edits=True) if type(v) is Tensor]
        if (node := compiled_node_behind(tensors, first_node)) is None:
            return result
        if all(version_of(tensor) == version for tensor, version in versions):
            result = with_second_derivative(result, module, given, node, before)
        if makes_copies:
            result = mapped(results.of, result, edits=True)
            seen = [original for original, _ in inputs.pairs.values()]
            self._look_for_changes(node, seen + [c for _, c in results.pairs.values()])
        return result
