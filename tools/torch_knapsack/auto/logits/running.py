"""Run a recipe, compiled or eagerly, and join its result to autograd's graph."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch._activation_checkpointing.session import session
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes

from ..process import Autocast, has_saved_tensor_hooks, say
from .compiled import CompileRate, OneGraph, Uncompilable
from .recipes import Program, Recipe, run_steps, Step
from .replay import compiled_node_behind, gated


backend = "aot_eager"


@contextlib.contextmanager
def plain_modes(device: str, keeps_gradient: bool) -> Iterator[None]:
    """A recipe has its own modes, whichever the script has on when it is run."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(temporarily_clear_interpreter_stack())
        stack.enter_context(_disable_current_modes())
        if (current := session.current()) is not None:
            stack.enter_context(current.mode.in_this_thread())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(keeps_gradient))
        stack.enter_context(Autocast(device, None).restored())
        if has_saved_tensor_hooks():  # a checkpoint would not see this work again
            hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)
            stack.enter_context(hooks)
        yield


class _Rerun:
    """A recipe's ops, for a backward that has to show their gradients to the script."""

    def __init__(self, program: Program, is_always_needed: bool) -> None:
        self._steps, self._is_always_needed = program.steps, is_always_needed
        self._inputs = [None if isinstance(v, Tensor) else v for v in program.inputs]
        self._watches = {
            index: recipe.watch
            for index, recipe in enumerate(program.recipes)
            if recipe.anchor is not None
        }
        self._originals = program.originals
        self.is_compiled = False
        # Of a result with several tensors, those that have a gradient.
        self.places: list[int] = []

    def is_needed(self) -> bool:
        return (
            self._is_always_needed
            or (self.is_compiled and torch.is_grad_enabled())
            or any(watch.is_observed for watch in self._watches.values())
            or any(original.is_edited() for original in self._originals.values())
        )

    def release(self) -> None:
        for original in self._originals.values():
            original.release()

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        tensors = iter(inputs)
        values = [next(tensors) if value is None else value for value in self._inputs]
        pairs = zip(self._watches.items(), tensors)
        anchors = {i: anchor for (i, watch), anchor in pairs if watch.is_observed}
        edited = {i: o for i, o in self._originals.items() if o.is_edited()}
        for index, original in edited.items():
            values[index] = original.as_it_was(values[index]).clone()
        with Autocast(inputs[0].device.type, None).restored():
            result = run_steps(self._steps, values, anchors)
        # As in eager mode, the forward has read the old values, and the backward reads
        # the new.
        for index, original in edited.items():
            values[index].data.copy_(original.edited)
        return [result[i] for i in self.places] if self.places else [result]


def joined(
    result: Any, recipe: Recipe, node: Any = None, is_anchor: bool = False
) -> Any:
    """``result`` behind a gate, with an edge to each deferred tensor in its recipe."""
    program = Program(recipe, takes_shortcuts=False)
    rerun = _Rerun(program, is_anchor)
    rerun.is_compiled = node is not None
    inputs = [value for value in program.inputs if isinstance(value, Tensor)]
    inputs += [r.anchor for r in program.recipes if r.anchor is not None]
    if isinstance(result, Tensor):
        return gated([result], inputs, rerun, node)[0]
    rerun.places = [i for i, part in enumerate(result) if part.requires_grad]
    new = dict(
        zip(rerun.places, gated([result[i] for i in rerun.places], inputs, rerun, node))
    )
    return type(result)([new.get(i, part) for i, part in enumerate(result)])


@functools.cache
def _compiled(
    steps: tuple[Step, ...], keeps_gradient: bool, backend: str
) -> tuple[OneGraph, CompileRate]:
    def logits(*inputs: Any) -> Any:
        return run_steps(steps, inputs, {})

    return OneGraph(logits, backend), CompileRate()


def computed(recipe: Recipe, compiles: bool = False) -> Any:
    """The recipe's result, as ordinary tensors."""
    program, op = Program(recipe, takes_shortcuts=True), recipe.op
    with plain_modes(op.autocast.device, op.keeps_gradient):
        result, first_node = None, torch.autograd._get_sequence_nr()
        if compiles:
            graph, rate = _compiled(program.steps, op.keeps_gradient, backend)
            try:
                result = graph(rate, *program.inputs)
            except Uncompilable as error:
                say(f"an op on the logits stays eager, since {error}.")
        if result is None:
            result = run_steps(program.steps, program.inputs, {})
        parts = [result] if isinstance(result, Tensor) else result
        if not any(part.requires_grad for part in parts):
            return result
        return joined(result, recipe, compiled_node_behind(parts, first_node))
