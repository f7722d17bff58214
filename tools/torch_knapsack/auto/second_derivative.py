"""Let a script differentiate twice through a region, as a gradient penalty does."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn, Tensor
from torch.autograd.graph import Node
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils.checkpoint import get_device_states, set_device_states

from .kv_cache import StandIn
from .nested import leaves, mapped
from .process import Autocast
from .replay import gated


# A call can be run again only if its arguments cannot have changed since.
_CONSTANT = (
    Tensor,
    StandIn,
    bool,
    int,
    float,
    str,
    torch.dtype,
    torch.device,
    type(None),
)


class _Rerun:
    """One call of a region. It holds no tensor of the graph, which would be a cycle."""

    def __init__(
        self,
        module: nn.Module,
        arguments: Any,
        parameters: dict[str, Tensor],
        device: torch.device,
        before: "Before",
    ) -> None:
        self._module, self._names = weakref.ref(module), list(parameters)
        self._arguments = mapped(
            lambda v: ... if isinstance(v, Tensor) else v, arguments
        )
        self._autocast, self._before = Autocast.current(device.type), before
        self._training = [part.training for part in module.modules()]
        self.places: list[int] = []

    def is_needed(self) -> bool:
        if torch.is_grad_enabled():
            self._before.on_rerun()
        return torch.is_grad_enabled() and self._module() is not None

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        module, tensors, device = self._module(), iter(inputs), self._autocast.device
        if module is None:
            raise ReferenceError("the module was deleted during its backward")
        args, kwargs = mapped(
            lambda v: next(tensors) if v is ... else v, self._arguments
        )
        buffers = dict(module.named_buffers()) | self._before.buffers
        state = {name: buffer.clone() for name, buffer in buffers.items()}
        state.update(zip(self._names, tensors))
        cpu_state, (devices, states) = self._before.random
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(devices, device_type=device))
            torch.set_rng_state(cpu_state)
            if devices:
                set_device_states(devices, states, device_type=device)
            for part, was_training in zip(module.modules(), self._training):
                stack.callback(setattr, part, "training", part.training)
                part.training = was_training
            stack.enter_context(self._autocast.restored())
            stack.enter_context(_reparametrize_module(module, state, tie_weights=True))
            results = leaves(module.forward(*args, **dict(kwargs)), edits=True)
        return [results[place] for place in self.places]


class Before:
    """What a call starts from, and then changes."""

    def __init__(
        self, module: nn.Module, keeps_buffers: bool, on_rerun: Callable[[], None]
    ) -> None:
        self.on_rerun, parameter = on_rerun, next(module.parameters())
        self.random = torch.get_rng_state(), get_device_states(parameter)
        # A forward may update a vector that it reads, as spectral norm does.
        buffers = module.named_buffers() if keeps_buffers else ()
        self.buffers = {name: b.clone() for name, b in buffers if b.dim() == 1}


def with_second_derivative(
    result: Any, module: nn.Module, arguments: Any, node: Node, before: Before
) -> Any:
    """``result``, which the compiled ``node`` has made, behind a gate if it can be."""
    given = leaves(arguments)
    tensors = [value for value in given if isinstance(value, Tensor)]
    edges = {
        id(getattr(edge, "variable", edge)): edge
        for edge, _ in node.next_functions
        if edge
    }
    parameters: dict[str, Tensor] = {
        name: p for name, p in module.named_parameters() if id(p.grad_fn or p) in edges
    }
    inputs = [*tensors, *parameters.values()]
    sources = [tensor.grad_fn or tensor for tensor in inputs]
    if edges.keys() - map(id, sources) or not all(
        isinstance(v, _CONSTANT) for v in given
    ):
        return result
    rerun = _Rerun(module, arguments, parameters, inputs[-1].device, before)
    made: dict[int, Tensor] = {}
    bases = {id(t._base if t._is_view() else t) for t in inputs}
    for place, value in enumerate(leaves(result, edits=True)):
        is_own = type(value) is Tensor and bases.isdisjoint(
            (id(value), id(value._base))
        )
        if is_own and value.requires_grad and id(value) not in made:
            made[id(value)] = value
            rerun.places.append(place)
    if not made:
        return result
    new = dict(zip(made, gated(list(made.values()), inputs, rerun, node)))
    return mapped(lambda value: new.get(id(value), value), result, edits=True)
