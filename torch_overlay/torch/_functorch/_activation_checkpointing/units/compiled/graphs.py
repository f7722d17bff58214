"""What the step knows of a graph, of each compile of it, and of each call."""

from __future__ import annotations

import dataclasses
import math
import operator
from dataclasses import dataclass, field
from typing import NamedTuple

import sympy

from ...memory_model.plan import Footprint, Plan
from ...plan.planning import Frontier
from ...plan.sharing import Mix, Share


# A value for each of a graph's symbolic sizes.
SizeValues = dict[sympy.Symbol, int]

# Sizes that vary are planned for with this much to spare. More would leave a tenth of
# the limit unused.
_HEADROOM = 1.05
# A restart expects the largest call of the run before, unless that is more than this
# many times as large as its own. The user has then probably lowered the batch size.
_SAME_BATCHES = 1.5


class Job(NamedTuple):
    """What a run has in common with its restarts, at its first compile."""

    target: int
    parameter_bytes: int


@dataclass(eq=False)
class StepGraph:
    """One graph. It keeps its identity when Dynamo compiles it again."""

    name: str
    job: Job
    input_shapes: str = ""
    # The bytes that it allocates, as a polynomial in its symbols; empty if static.
    growth: dict[sympy.Expr, float] = field(default_factory=dict)
    # Its frontier at ``sizes``, which are those of its first compile.
    sizes: SizeValues = field(default_factory=dict)
    plans: list[Plan] = field(default_factory=list)
    # The sizes of its largest call, and the symbols that have had several values.
    largest: SizeValues = field(default_factory=dict)
    varying: set[sympy.Symbol] = field(default_factory=set)
    # The sizes of the largest call of the run whose share it has resumed.
    largest_before: SizeValues | None = None
    forward_flops: int = 0
    default_time: float = 1
    # The parameters' gradients, which no plan and no batch size changes.
    gradient_bytes: int = 0
    # The sizes that its share is planned for. None while it runs its first compile.
    shared_sizes: SizeValues | None = None
    # How many of the calls that wait at once may run its share.
    shared_calls: float = math.inf
    # False if a guard could not tell its calls apart, as under DDP.
    can_mix: bool = True
    # Whether the user has a checkpoint inside it, or a reentrant one around it.
    has_checkpoint: bool = False
    # Whether a backward has had retain_graph=True, and so has freed no saved tensor.
    is_retained: bool = False
    # The fields from here on belong to this process, and ``detached`` leaves them out.
    compiles: list[Compile] = field(default_factory=list)
    # Whether its next call runs its share. The controller sets this; guards read it.
    runs_share: bool = False
    _loads: dict[tuple[int, ...], float] = field(default_factory=dict)

    def detached(self) -> StepGraph:
        """A copy for the compile cache."""
        return dataclasses.replace(self, compiles=[], runs_share=False, _loads={})

    def reaches(self, variant: int) -> bool:
        """Whether its frontier has plans of that variant, or of a more sliced one."""
        return any(variant <= plan.variant for plan in self.plans)

    def learn_from(self, other: StepGraph) -> None:
        """Take the frontier of a copy of this graph, if that has lower plans."""
        if not all(self.reaches(plan.variant) for plan in other.plans):
            self.growth, self.sizes, self.plans = other.growth, other.sizes, other.plans
            self.forward_flops, self._loads = other.forward_flops, {}
            self.gradient_bytes = other.gradient_bytes
            self.default_time = other.default_time
            self.input_shapes = other.input_shapes

    def load(self, sizes: SizeValues) -> float:
        key = tuple((sizes := {**self.sizes, **sizes}).values())
        if key not in self._loads:
            terms = (size * float(e.xreplace(sizes)) for e, size in self.growth.items())
            self._loads[key] = sum(terms) or 1
        return self._loads[key]

    def note_call(self, sizes: SizeValues) -> None:
        changed = {s for s, size in sizes.items() if size != self.sizes.get(s)}
        self.varying = self.varying | changed
        if not self.largest or self.load(sizes) > self.load(self.largest):
            self.largest = sizes

    def largest_expected(self) -> SizeValues:
        own, before = self.largest, self.largest_before or self.largest
        is_likely = 1 < self.load(before) / self.load(own) <= _SAME_BATCHES
        return before if is_likely else own

    def sizes_to_plan_for(self) -> SizeValues:
        """Those of the largest call, with headroom for each size that varies."""
        return {
            symbol: min(int(size * _HEADROOM), 1 << (size - 1).bit_length())
            if symbol in self.varying
            else size
            for symbol, size in self.largest_expected().items()
        }

    def outgrows_share(self, sizes: SizeValues) -> bool:
        planned = self.shared_sizes
        return planned is not None and self.load(sizes) > self.load(planned)

    def charged(self, footprint: Footprint) -> Footprint:
        """What a call takes from the step, given its plan's footprint."""
        forward, held, backward = footprint
        extra = held * self.is_retained
        return Footprint(forward + extra, held, backward + extra)

    def live_compiles(self, has_share: bool) -> list[Compile]:
        return [c for c in self.compiles if c.has_share == has_share and not c.is_stale]

    def scaled(self, plan: Plan, ratio: float) -> Plan:
        """An estimate of ``plan`` at ``ratio`` times the load."""
        forward, held, backward = plan.footprint
        fixed = min(self.gradient_bytes, backward)
        backward = max(fixed + int((backward - fixed) * ratio), int(held * ratio))
        footprint = self.charged(
            Footprint(int(forward * ratio), int(held * ratio), backward)
        )
        time, flops = plan.time * ratio, plan.flops_redone * ratio
        return plan._replace(footprint=footprint, time=time, flops_redone=flops)

    def frontier(self, must_fit: bool = False) -> Frontier:
        """Its plans at the sizes to plan for.

        If every call ``must_fit`` with no paging, a graph with dynamic sizes is offered
        no plans. It keeps its low first compile, since any later batch may be larger.
        """
        load = self.load(self.sizes_to_plan_for())

        def plan_of(compile: Compile) -> Plan:
            return self.scaled(compile.as_measured(), load / self.load(compile.sizes))

        first = self.live_compiles(False)
        now = (self.live_compiles(True) or first or self.compiles)[-1]
        plans = [] if must_fit and self.growth else self.plans
        ratio, running = load / self.load(self.sizes), plan_of(now)

        def offered(plan: Plan) -> Plan:
            # A share was searched for at its own sizes. A plan that takes no more
            # memory can look faster only because its time is a rough estimate.
            is_within = all(map(operator.le, plan.footprint, running.footprint))
            least = running.time if now.has_share and is_within else 0
            return plan._replace(time=max(plan.time, least))

        return Frontier(
            [offered(self.scaled(plan, ratio)) for plan in plans],
            Share(running, now.mix),
            plan_of(first[-1]) if first and self.can_mix and not self.growth else None,
            self.forward_flops * ratio,
        )

    def take_share(self, share: Share) -> None:
        """Have its next calls run ``share``, with a recompile if that takes one."""
        if is_new := share != self.frontier().running:
            self.give_up_share()
            self.shared_calls = math.inf if share.mix is None else share.mix.calls
        has_share = is_new or self.live_compiles(True)
        self.shared_sizes = self.sizes_to_plan_for() if has_share else None

    def give_up_share(self) -> None:
        self.shared_sizes = None
        for compile in self.compiles:
            compile.is_stale |= compile.has_share

    def awaits_compile(self) -> bool:
        return self.shared_sizes is not None and not self.live_compiles(True)


@dataclass(eq=False)
class Compile:
    """One compile of a graph. Dynamo guards on ``is_current``."""

    graph: StepGraph
    plan: Plan
    sizes: SizeValues
    # Whether it was made for the graph's share. If not, it is a first compile.
    has_share: bool = False
    mix: Mix | None = None
    # Of a first compile: the room that it was made for, and the least room in which the
    # default plan would have been taken.
    room: float = 0
    ample_room: float = math.inf
    is_stale: bool = False
    # The most that its calls were measured to take and to hold; 0 until then.
    measured: Footprint = Footprint(0, 0, 0)

    def as_measured(self) -> Plan:
        """Its plan, with measurements in place of a forecast of Inductor's peaks."""
        (forward, held, backward), seen = self.plan.footprint, self.measured
        if not self.plan.is_exact:
            forward, backward = seen.forward or forward, seen.backward or backward
        footprint = Footprint(forward, max(held, seen.held), backward)
        return self.plan._replace(footprint=footprint)

    @property
    def is_current(self) -> bool:
        return not self.is_stale and self.has_share == self.graph.runs_share


@dataclass(eq=False)
class Call:
    compile: Compile
    sizes: SizeValues
    # Whether it has returned with an autograd node.
    has_backward: bool = False

    @property
    def footprint(self) -> Footprint:
        """An estimate, if the call's sizes are not those of its compile."""
        graph, compile = self.compile.graph, self.compile
        ratio = graph.load(self.sizes) / graph.load(compile.sizes)
        return graph.scaled(compile.plan, ratio).footprint
