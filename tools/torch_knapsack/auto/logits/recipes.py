"""How to compute a deferred tensor, and a program that does so."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..process import Autocast
from .nested import leaves, mapped
from .operands import Leaf, Original


class Op(NamedTuple):
    # A function, or the name of a method of its first argument.
    target: Callable[..., Any] | str
    keeps_gradient: bool
    autocast: Autocast

    # Not ``__call__``, which Dynamo cannot trace on a named tuple in torch 2.9.
    def run(self, args: Any, kwargs: Any) -> Any:
        device, dtype = self.autocast
        if dtype is None:
            result = self._plainly(args, dict(kwargs))
        else:
            with torch.autocast(device, dtype, cache_enabled=False):
                result = self._plainly(args, dict(kwargs))
        is_cut = not self.keeps_gradient and isinstance(result, Tensor)
        return result.detach() if is_cut else result

    def _plainly(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.target == "__getitem__":
            return args[0][args[1]]
        if isinstance(self.target, str):
            return getattr(args[0], self.target)(*args[1:], **kwargs)
        return self.target(*args, **kwargs)


@dataclasses.dataclass(eq=False)
class Watch:
    """What a backward has to know of a deferred tensor, which may be gone by then."""

    # Whether the script wants its gradient, for a hook or for itself.
    is_observed: bool = False
    # Whether any recipe has used it.
    has_users: bool = False


@dataclasses.dataclass(eq=False)
class Recipe:
    op: Op
    # The arguments, and the keyword arguments in pairs. A recipe or a leaf stands in
    # for each tensor.
    arguments: tuple[Any, Any]
    nbytes: int = 0
    is_elementwise: bool = False
    # The same values with less work, from only the needed rows of the head's input.
    shortcut: Recipe | None = None
    # Zeros that take no memory, and hold the tensor's place in autograd's graph.
    anchor: Tensor | None = None
    watch: Watch = dataclasses.field(default_factory=Watch)

    def on_rows(self, select: Callable[[Tensor], Tensor]) -> Recipe | None:
        """This recipe with ``select`` applied to the head's input, if that commutes."""
        recipe = self.shortcut or self
        (first, *rest), kwargs = recipe.arguments
        if isinstance(first, Recipe):
            first = first.on_rows(select) if recipe.is_elementwise else None
        elif recipe.op.target is torch.nn.functional.linear:
            first = Leaf(select(first.tensor))
        else:
            return None
        if first is None:
            return None
        return Recipe(recipe.op, ((first, *rest), kwargs), 0, recipe.is_elementwise)


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where an argument is found: among a program's inputs, or its results so far."""

    index: int
    is_input: bool


@dataclasses.dataclass(frozen=True)
class _Slice:
    ends: tuple[Any, ...]


def _filled(template: Any, inputs: Sequence[Any], results: list[Any]) -> Any:
    if isinstance(template, _Place):
        return (inputs if template.is_input else results)[template.index]
    if isinstance(template, _Slice):
        return slice(*_filled(template.ends, inputs, results))
    if isinstance(template, tuple):
        return tuple([_filled(item, inputs, results) for item in template])
    return template


class Step(NamedTuple):
    op: Op
    arguments: Any
    # The earlier results that no later step reads.
    frees: tuple[int, ...] = ()


def run_steps(
    steps: Sequence[Step], inputs: Sequence[Any], anchors: dict[int, Tensor]
) -> Any:
    """The last step's result. The gradient of a step with an anchor goes there."""
    results: list[Any] = []
    for step in steps:
        result = step.op.run(*_filled(step.arguments, inputs, results))
        if len(results) in anchors:
            result = result.detach() + anchors[len(results)]
        results.append(result)
        for index in step.frees:
            results[index] = None
    return results[-1]


class Program:
    """A recipe as a list of steps.

    Its tensors and numbers are inputs, so that the steps are equal from call to call.
    """

    def __init__(self, recipe: Recipe, takes_shortcuts: bool) -> None:
        self._takes_shortcuts = takes_shortcuts
        self.inputs: list[Any] = []
        self.recipes: list[Recipe] = []
        # By the index of each input that stands for one of the script's tensors.
        self.originals: dict[int, Original] = {}
        self._steps: list[Step] = []
        self._places: dict[Recipe | Leaf, _Place] = {}
        self._add(recipe)
        last_uses = {
            place.index: index
            for index, step in enumerate(self._steps)
            for place in leaves(step.arguments)
            if isinstance(place, _Place) and not place.is_input
        }
        self.steps = tuple(
            step._replace(
                frees=tuple(i for i, use in last_uses.items() if use == index)
            )
            for index, step in enumerate(self._steps)
        )

    def _input(self, value: Any) -> _Place:
        self.inputs.append(value)
        return _Place(len(self.inputs) - 1, True)

    def _add(self, value: Any) -> Any:
        if isinstance(value, slice):
            return _Slice(mapped(self._add, (value.start, value.stop, value.step)))
        if not isinstance(value, Recipe | Leaf):
            return self._input(value) if type(value) in (int, float) else value
        if value in self._places:
            return self._places[value]
        if isinstance(value, Leaf):
            place = self._input(value.tensor)
            if value.original is not None:
                self.originals[place.index] = value.original
        elif self._takes_shortcuts and value.shortcut is not None:
            place = self._add(value.shortcut)
        else:
            self._steps.append(Step(value.op, mapped(self._add, value.arguments)))
            self.recipes.append(value)
            place = _Place(len(self._steps) - 1, False)
        self._places[value] = place
        return place
