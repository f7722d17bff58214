"""What the step knows of a graph, of each compile of it, and of each call."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy

from ..memory_model.plan import Footprint, Plan
from .planning import Frontier
from .sharing import Mix, Moves, Share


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
    # Its frontier at ``sizes``, which are those of a lean compile.
    sizes: SizeValues = field(default_factory=dict)
    plans: list[Plan] = field(default_factory=list)
    # The symbols that had taken several values when the step's plan was made.
    varying: set[sympy.Symbol] = field(default_factory=set)
    forward_flops: int = 0
    # The parameters' gradients, which no plan and no batch size changes.
    gradient_bytes: int = 0
    compiles: list[Compile] = field(default_factory=list)
    # Dynamo's ids of the frames that it is part of.
    frames: set[int | None] = field(default_factory=set)
    # The largest sizes that its share is for. None while all of its calls run lean.
    shared_sizes: SizeValues | None = None
    # How many of the calls that wait at once may run its share.
    shared_calls: float = math.inf
    # False if a guard could not tell its calls apart: under a checkpoint, or under DDP.
    can_mix: bool = True
    # The bytes that handing its gradients over would free, and whether that is done.
    early_gradient_bytes: int = 0
    hands_over: bool = False
    has_changed: bool = False  # since the step's plan was made
    # Which of its calls have what they hold moved off the device.
    moves: Moves | None = None
    # False if offloading is off, or has failed to move what one of its calls held.
    can_move: bool = False
    # Whether the user has a checkpoint around it, or inside it.
    has_checkpoint: bool = False
    # Whether its saved tensors exist twice, or outlive their use: under saved-tensor
    # hooks, or retain_graph=True.
    holds_twice: bool = False
    _held_twice_when_planned: bool = False
    # Whether its next call runs its share. The controller sets this; guards read it.
    runs_share: bool = False
    # Its calls under a checkpoint that await their backward. The checkpoint will run
    # them again, and must then get the same compile, so ``runs_share`` may not change.
    checkpointed: set[Call] = field(default_factory=set)
    # The process's settings that its frontier was found under.
    environment: object = None
    # The lean compile that an earlier run's plan counts on, until it is made again.
    planned_lean: Compile | None = None
    _loads: dict[tuple[int, ...], float] = field(default_factory=dict)

    def detached(self) -> StepGraph:
        """A copy without what belongs to this process, which can be pickled."""
        return dataclasses.replace(
            self,
            compiles=[],
            frames=set(),
            checkpointed=set(),
            runs_share=False,
            planned_lean=None,
            _loads={},
        )

    def reaches(self, variant: int) -> bool:
        """Whether its frontier goes as far down as that variant."""
        return any(variant <= plan.variant for plan in self.plans)

    def learn_from(self, other: StepGraph) -> None:
        """Take the frontier of a copy of this graph, if that goes further down."""
        if not all(self.reaches(plan.variant) for plan in other.plans):
            self.growth, self.sizes, self.plans = other.growth, other.sizes, other.plans
            self.forward_flops, self._loads = other.forward_flops, {}
            self.gradient_bytes = other.gradient_bytes
            self.input_shapes = other.input_shapes

    def load(self, sizes: SizeValues) -> float:
        key = tuple((sizes := {**self.sizes, **sizes}).values())
        if key not in self._loads:
            terms = (size * float(e.xreplace(sizes)) for e, size in self.growth.items())
            self._loads[key] = sum(terms) or 1
        return self._loads[key]

    def with_headroom(self, sizes: SizeValues) -> SizeValues:
        """A size that varies will soon be a little larger still, so plan for that."""
        return {
            symbol: min(int(size * _HEADROOM), 1 << (size - 1).bit_length())
            if symbol in self.varying or size != self.sizes.get(symbol)
            else size
            for symbol, size in sizes.items()
        }

    def charged(self, footprint: Footprint) -> Footprint:
        """What a call takes from the step, given its plan's footprint."""
        forward, held, backward = footprint
        extra = held * self.holds_twice
        return Footprint(forward + extra, held, backward + extra)

    def is_as_planned(self, is_hooked: bool = False) -> bool:
        fits = self._held_twice_when_planned or not (self.holds_twice or is_hooked)
        return fits and not self.has_changed

    def live_compiles(self, has_share: bool) -> list[Compile]:
        return [c for c in self.compiles if c.has_share == has_share and not c.is_stale]

    def scaled(self, plan: Plan, ratio: float) -> Plan:
        """For ``ratio`` times the load. Only a recompile makes it exact."""
        forward, held, backward = plan.footprint
        fixed = min(self.gradient_bytes, backward)
        backward = max(fixed + int((backward - fixed) * ratio), int(held * ratio))
        footprint = self.charged(
            Footprint(int(forward * ratio), int(held * ratio), backward)
        )
        time, flops = plan.time * ratio, plan.flops_redone * ratio
        return plan._replace(footprint=footprint, time=time, flops_redone=flops)

    def frontier(self, sizes: SizeValues) -> Frontier:
        """Its plans for calls of up to ``sizes``."""
        load = self.load(self.with_headroom(sizes))

        def plan_of(compile: Compile) -> Plan:
            return self.scaled(compile.as_measured(), load / self.load(compile.sizes))

        lean = self.live_compiles(False)
        now = (self._serving(sizes) or lean or self.compiles)[-1]
        ratio = load / self.load(self.sizes)
        return Frontier(
            [self.scaled(plan, ratio) for plan in self.plans],
            Share(plan_of(now), now.mix),
            plan_of(lean[-1]) if lean and self.can_mix and not self.growth else None,
            load,
            self.forward_flops * ratio,
            now.gradients_at_peak,
            self.can_move and not self.holds_twice,
        )

    def _serving(self, sizes: SizeValues) -> list[Compile]:
        """The compiles with a share that admit ``sizes``."""
        shared, load = self.live_compiles(True), self.load(sizes)
        return [c for c in shared if load <= self.load(c.sizes) * c.growth]

    def take_share(self, share: Share, sizes: SizeValues, growth: float) -> None:
        """Make the compiles stale that do not run ``share``.

        The step has room for calls that are ``growth`` times as large as ``sizes``.
        """
        serving, most = (
            self._serving(sizes),
            growth * self.load(self.with_headroom(sizes)),
        )
        self._held_twice_when_planned, self.has_changed = self.holds_twice, False
        stays = share._replace(moves=None) == self.frontier(sizes).running
        is_within = all(self.load(c.sizes) * c.growth <= most for c in serving)
        if not (stays and serving and is_within):
            self.give_up_share()
            if serving or not stays:  # otherwise its lean plan is its share
                self.shared_sizes = sizes
                self.shared_calls = math.inf if share.mix is None else share.mix.calls
        self.moves = share.moves

    def give_up_share(self) -> None:
        self.shared_sizes = self.moves = None
        for compile in self.compiles:
            compile.is_stale |= compile.has_share or compile.is_for_larger_calls

    def start_handing_over(self) -> None:
        """That changes the memory of every plan, so it starts afresh."""
        self.give_up_share()
        self.hands_over, self.plans, self.has_changed = True, [], True
        self.planned_lean = None
        for compile in self.compiles:
            compile.is_stale = True

    def stay_lean(self) -> None:
        self.give_up_share()
        self.plans = []
        self.runs_share &= bool(self.checkpointed)
        for compile in self.compiles:
            compile.is_lowest = True

    def share_needs_no_compile(self) -> bool:
        return not self.growth and bool(self.live_compiles(True))

    def awaits_compile(self) -> bool:
        return self.shared_sizes is not None and not self.live_compiles(True)


class LeanRoom(NamedTuple):
    # The peak that a lean plan should stay within.
    peak: float = 0
    # What one call can take at most, beside its gradients. 0 if that is not known.
    most: int = 0

    def is_short_for(self, plan: Plan, gradient_bytes: int) -> bool:
        return plan.peak - gradient_bytes > self.most > 0


@dataclass(eq=False)
class Compile:
    """One compile of a graph. Dynamo guards on ``takes_calls``."""

    graph: StepGraph
    plan: Plan
    sizes: SizeValues
    # Whether it was made for the graph's share. If not, it is lean.
    has_share: bool = False
    # A lean compile that takes the calls which are too large for the share.
    is_for_larger_calls: bool = False
    # Its guards admit calls that are this many times as large as ``sizes``.
    growth: float = 1
    # Whether there is no lower plan that a lean compile could have had.
    is_lowest: bool = True
    # The room that a lean compile had, and whether it holds more, for a lower peak.
    room: LeanRoom = LeanRoom()
    is_squeezed: bool = False
    # What sets its peak, in words, if the limit may have to be refused for it.
    peak_details: str = ""
    mix: Mix | None = None
    gradients_at_peak: int = 0
    hands_over: bool = False
    is_stale: bool = False
    # The most that its calls were measured to take and to hold, or else 0.
    measured: Footprint = Footprint(0, 0, 0)
    # Whether a lean compile has kept what it takes to make its graph's share, and the
    # compile that was made from that. It runs behind the lean one's guards.
    has_trace: bool = False
    guest: Compile | None = None

    def detached(self) -> Compile:
        graph = self.graph.detached()
        return dataclasses.replace(self, graph=graph, has_trace=False, guest=None)

    def as_measured(self) -> Plan:
        """Its plan, corrected by what its calls really took."""
        (forward, held, backward), seen = self.plan.footprint, self.measured
        if not self.plan.is_exact:  # an overrun is counted apart, as the model's error
            forward = min(seen.forward or forward, forward)
            backward = min(seen.backward or backward, backward)
        footprint = Footprint(forward, max(held, seen.held), backward)
        return self.plan._replace(footprint=footprint)

    @property
    def admits_all(self) -> bool:
        return self.growth == math.inf

    @property
    def is_current(self) -> bool:
        if any(call.compile is self for call in list(self.graph.checkpointed)):
            return True
        # It serves the rest of the step that it surprises, too. Not so under a
        # checkpoint, whose second run could then choose between two compiles.
        if self.is_for_larger_calls and self.graph.can_mix:
            return not self.is_stale
        is_for_share = self.has_share or self.is_for_larger_calls
        return not self.is_stale and is_for_share == self.graph.runs_share

    @property
    def awaits_guest(self) -> bool:
        return self.has_trace and self.graph.runs_share and not self.is_stale

    @property
    def takes_calls(self) -> bool:
        """A call that is too large for its guest runs this compile itself."""
        if self.is_current or self.awaits_guest:
            return True
        is_fit = not (self.is_stale and self.graph.growth)
        return is_fit and self.guest is not None and self.guest.is_current


@dataclass(eq=False)
class InferenceCompile:
    """One compile of a graph with no backward. Dynamo guards on ``takes_calls``."""

    peak: int
    name: str  # a hash of what it computes
    takes_calls: bool = True


@dataclass(eq=False)
class Call:
    compile: Compile
    sizes: SizeValues
    # Whether a checkpoint of the user's takes its saved tensors.
    is_checkpointed: bool = False
    # Whether it is that checkpoint's second run of a call, during the backward.
    is_recompute: bool = False
    # Whether saved-tensor hooks of the user's pack them.
    is_hooked: bool = False
    # Whether its backward runs with retain_graph=True.
    is_retained: bool = False
    # The bytes of the gradients that its backward handed over, and that stayed.
    kept_gradients: int = 0
    # A weak reference to its autograd node, once it has returned with one.
    node: Callable[[], Any] | None = None

    @property
    def footprint(self) -> Footprint:
        """Roughly, if its sizes are not those of its compile."""
        graph, compile = self.compile.graph, self.compile
        ratio = graph.load(self.sizes) / graph.load(compile.sizes)
        return graph.scaled(compile.plan, ratio).footprint
