"""What the step knows of a graph, of each compile of it, and of each call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import sympy

from ..memory_model.plan import Footprint, Plan
from .planning import Frontier
from .sharing import Mix, Share


# A value for each of a graph's symbolic sizes.
SizeValues = dict[sympy.Symbol, int]
# Sizes that vary are planned for with this much to spare. More would leave a tenth of
# the limit unused.
_HEADROOM = 1.05


@dataclass(eq=False)
class StepGraph:
    """One graph. It keeps its identity when Dynamo compiles it again."""

    name: str
    input_shapes: str = ""
    # The bytes that it allocates, as a polynomial in its symbols; empty if static.
    growth: dict[sympy.Expr, float] = field(default_factory=dict)
    # Its frontier at ``sizes``, which are those of its first compile.
    sizes: SizeValues = field(default_factory=dict)
    plans: list[Plan] = field(default_factory=list)
    forward_flops: int = 0
    # The parameters' gradients, which no plan and no batch size changes.
    gradient_bytes: int = 0
    # The largest sizes that it was called with, and those to plan for, a little above.
    seen: SizeValues = field(default_factory=dict)
    largest: SizeValues = field(default_factory=dict)
    # The sizes that its share is for; None until it has one.
    shared_sizes: SizeValues | None = None
    compiles: list[Compile] = field(default_factory=list)
    # How many of its calls are waiting, and how many of those may run its share.
    waiting: int = 0
    shared_calls: int | None = None
    # False if a guard could not tell its calls apart: under a checkpoint, or under DDP.
    can_mix: bool = True
    _loads: dict[tuple[int, ...], float] = field(default_factory=dict)

    def takes_share_now(self) -> bool:
        return self.shared_calls is None or self.waiting < self.shared_calls

    def load(self, sizes: SizeValues) -> float:
        key = tuple((sizes := {**self.sizes, **sizes}).values())
        if key not in self._loads:
            terms = (size * float(e.xreplace(sizes)) for e, size in self.growth.items())
            self._loads[key] = sum(terms) or 1
        return self._loads[key]

    def is_outgrown_by(self, sizes: SizeValues) -> bool:
        if not sizes:
            return False
        return not self.largest or self.load(sizes) > self.load(self.largest)

    def has_outgrown_its_share(self) -> bool:
        """Whether larger calls were seen than its share is for. They run lean."""
        return self.shared_sizes not in (None, self.largest)

    def grow_to(self, sizes: SizeValues) -> None:
        """A size that varies will soon be a little larger still, so plan for that."""
        self.seen, self.largest = sizes, dict(sizes)
        for symbol, size in sizes.items():
            if size != self.sizes.get(symbol):
                power_of_two = 1 << (size - 1).bit_length()
                self.largest[symbol] = min(int(size * _HEADROOM), power_of_two)

    def compile_of_largest_calls(self) -> Compile:
        current = [c for c in self.compiles if not c.is_stale] or self.compiles
        wants_share = self.shared_sizes == self.largest
        return max(reversed(current), key=lambda c: c.has_share == wants_share)

    def take_share(self, share: Share) -> bool:
        """Make the compiles stale that do not run ``share``. True if there are any."""
        is_for_largest = self.shared_sizes == self.largest
        is_lean = not any(c.has_share and not c.is_stale for c in self.compiles)
        stays = share == self.frontier().running and (is_lean or is_for_largest)
        self.shared_sizes = self.largest
        if not stays:
            self.shared_calls = None if share.mix is None else share.mix.calls
            for compile in self.compiles:
                compile.is_stale = compile.has_share or share.mix is None
        return not stays

    def _at_largest(self, plan: Plan, sizes: SizeValues) -> Plan:
        """Scale a plan for ``sizes``. That is rough; a recompile finds the true one."""
        if (ratio := self.load(self.largest) / self.load(sizes)) == 1:
            return plan
        forward, held, backward = plan.footprint
        fixed = min(self.gradient_bytes, backward)
        backward = max(fixed + int((backward - fixed) * ratio), int(held * ratio))
        footprint = Footprint(int(forward * ratio), int(held * ratio), backward)
        time, flops = plan.time * ratio, plan.flops_redone * ratio
        return plan._replace(footprint=footprint, time=time, flops_redone=flops)

    def frontier(self) -> Frontier:
        now, load = self.compile_of_largest_calls(), self.load(self.largest)
        lean = [c.plan for c in self.compiles if not c.has_share]
        return Frontier(
            [self._at_largest(plan, self.sizes) for plan in self.plans],
            Share(self._at_largest(now.as_measured(), now.sizes), now.mix),
            lean[-1] if lean and self.can_mix and not self.growth else None,
            load,
            self.forward_flops * load / self.load(self.sizes),
            now.gradients_at_peak,
        )


@dataclass(eq=False)
class Compile:
    """One compile of a graph. Dynamo guards on ``is_current``."""

    graph: StepGraph
    plan: Plan
    sizes: SizeValues
    # Whether it was made for the graph's share. If not, it is lean.
    has_share: bool = False
    mix: Mix | None = None
    gradients_at_peak: int = 0
    is_stale: bool = False
    # The most that its forward and its backward were measured to take, or else 0.
    measured: list[int] = field(default_factory=lambda: [0, 0])

    def as_measured(self) -> Plan:
        """Its plan, with a forecast lowered to what the passes really took."""
        if self.plan.is_exact:
            return self.plan
        forecast, (forward, backward) = self.plan.footprint, self.measured
        footprint = forecast._replace(
            forward=min(forward or forecast.forward, forecast.forward),
            backward=min(backward or forecast.backward, forecast.backward),
        )
        return self.plan._replace(footprint=footprint)

    @property
    def is_current(self) -> bool:
        if self.graph.shared_calls is not None and not self.is_stale:
            return self.has_share == self.graph.takes_share_now()
        return not self.is_stale


@dataclass(eq=False)
class Call:
    compile: Compile
    sizes: SizeValues
    # Whether it holds its saved tensors. A checkpoint of the user's drops them.
    holds: bool = True
    has_backward: bool = True


def waiting_graphs(calls: Iterable[Call]) -> tuple[tuple[str, int], ...]:
    return tuple(Counter(call.compile.graph.name for call in calls).items())
