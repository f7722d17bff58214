"""What the step knows of a graph, and of each time that Dynamo compiled it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TYPE_CHECKING

import torch

from ..memory_model.simulator import Footprint


if TYPE_CHECKING:
    from collections.abc import Callable

    from .sharing import Choice


# A value for each of a graph's symbolic sizes.
SizeValues = dict[Any, int]
# For each symbol, an argument that holds it, and the dimension if it has any.
SizePlaces = dict[Any, tuple[int, int | None]]
# More would leave a tenth of the limit unused.
_HEADROOM = 1.05


def size_places(examples: Any) -> SizePlaces:
    places: SizePlaces = {}
    for index, example in enumerate(examples):
        sizes = (
            enumerate(example.shape) if torch.is_tensor(example) else [(None, example)]
        )
        for dim, size in sizes:
            if isinstance(size, torch.SymInt):
                places.setdefault(size.node.expr, (index, dim))
    return places


def sizes_at(places: SizePlaces, args: Any) -> SizeValues:
    return {
        symbol: args[index] if dim is None else args[index].size(dim)
        for symbol, (index, dim) in places.items()
    }


@dataclass(eq=False)
class StepGraph:
    """One graph. It keeps its identity when Dynamo compiles it again."""

    name: str
    input_shapes: str = ""
    # The bytes that it allocates, as a polynomial in its symbols; empty if static.
    growth: dict[Any, float] = field(default_factory=dict)
    # Its plans at ``sizes``, which are those of its first compile.
    sizes: SizeValues = field(default_factory=dict)
    options: list[Choice] = field(default_factory=list)
    forward_flops: int = 0
    # The parameters' gradients, which no plan and no batch size changes.
    gradient_bytes: int = 0
    # The largest sizes that it was called with, and those to plan for, a little above.
    seen: SizeValues = field(default_factory=dict)
    largest: SizeValues = field(default_factory=dict)
    # The sizes that its share of the limit is for; None until it has one.
    shared_sizes: SizeValues | None = None
    compiles: list[Compile] = field(default_factory=list)
    # How many of its calls await their backward, and how many of those take the share.
    waiting: int = 0
    shared_calls: int | None = None
    # False if a guard could not tell its calls apart: under a checkpoint, or under DDP.
    can_mix: bool = True
    _loads: dict[tuple[int, ...], float] = field(default_factory=dict)

    def lean_compile(self) -> Compile | None:
        """One that can take some of the calls, beside a compile with a share."""
        lean = [c for c in self.compiles if not c.has_share]
        return lean[-1] if lean and self.can_mix and not self.growth else None

    def takes_share_now(self) -> bool:
        return self.shared_calls is None or self.waiting < self.shared_calls

    def load(self, sizes: SizeValues) -> float:
        """A number that is proportional to its activations at these sizes."""
        key = tuple((sizes := {**self.sizes, **sizes}).values())
        if key not in self._loads:
            terms = (size * float(e.xreplace(sizes)) for e, size in self.growth.items())
            self._loads[key] = sum(terms) or 1
        return self._loads[key]

    def is_outgrown_by(self, sizes: SizeValues) -> bool:
        if not sizes:
            return False
        return not self.largest or self.load(sizes) > self.load(self.largest)

    def is_ahead_of_its_share(self) -> bool:
        """Whether larger calls were seen than its share is for. They run lean."""
        return self.shared_sizes not in (None, self.largest)

    def grow_to(self, sizes: SizeValues) -> None:
        """A size that varies will soon be a little larger still, so plan for that."""
        self.seen, self.largest = sizes, dict(sizes)
        for symbol, size in sizes.items():
            if size != self.sizes.get(symbol):
                power_of_two = 1 << (size - 1).bit_length()
                self.largest[symbol] = min(int(size * _HEADROOM), power_of_two)

    def resized(self, choice: Choice, old: SizeValues, new: SizeValues) -> Choice:
        """A rough figure, to divide the room by. A recompile finds the true one."""
        if old == new:
            return choice
        ratio, (forward, held, backward) = (
            self.load(new) / self.load(old),
            choice.footprint,
        )
        fixed = min(self.gradient_bytes, backward)
        backward = max(fixed + int((backward - fixed) * ratio), int(held * ratio))
        footprint = Footprint(int(forward * ratio), int(held * ratio), backward)
        time, flops = choice.time * ratio, choice.flops_redone * ratio
        return choice._replace(footprint=footprint, time=time, flops_redone=flops)


@dataclass(eq=False)
class Compile:
    """One compile of a graph. Dynamo guards on ``is_current``."""

    graph: StepGraph
    choice: Choice
    sizes: SizeValues
    # Whether it was made to a share of the limit. If not, it is lean.
    has_share: bool
    # The gradients among what is alive at its backward's peak.
    gradients_at_peak: int
    on_guard: Callable[[], None]
    is_stale: bool = False
    # The most that its forward and its backward were measured to take; 0 if they were
    # not.
    measured: list[int] = field(default_factory=lambda: [0, 0])

    def as_measured(self) -> Choice:
        """Its choice, less whatever an estimate has proved to overstate."""
        if self.choice.is_exact:
            return self.choice
        estimate, (forward, backward) = self.choice.footprint, self.measured
        footprint = estimate._replace(
            forward=min(forward or estimate.forward, estimate.forward),
            backward=min(backward or estimate.backward, estimate.backward),
        )
        return self.choice._replace(footprint=footprint)

    @property
    def is_current(self) -> bool:
        self.on_guard()
        if self.graph.shared_calls is not None and not self.is_stale:
            return self.has_share == self.graph.takes_share_now()
        return not self.is_stale
