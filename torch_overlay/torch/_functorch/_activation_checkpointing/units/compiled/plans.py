"""The step's current plan: making it from the history, and handing it to the graphs."""

import itertools
import logging
import math
from collections.abc import Callable
from copy import deepcopy
from typing import NamedTuple

import torch

from ...memory.clock import BYTES_PER_SECOND
from ...memory.pager import Pager
from ...plan.choosing import plan_step
from ...plan.measured import MeasuredStep
from ...plan.planning import as_running, Evidence, StepPlan
from ...plan.sharing import Share
from ...search.known import KnownPlans
from . import messages
from .graphs import StepGraph
from .history import History


log = logging.getLogger(__name__)

# An earlier run's plan is used if the target is within these factors of what it was.
_LESS_ROOM, _MORE_ROOM = 0.97, 1.05
# A step is as planned if its demand is within this share of the limit of the plan's.
_TOLERANCE = 0.02
# If this share of the limit is freed for good, the step gets a new plan.
_WORTH_A_PLAN = 0.05
# The cost of a step is judged after this many, even if no plan has held by then.
_MOST_EARLY_STEPS = 10


class SettledPlan(NamedTuple):
    """A plan that a step has confirmed, and what a later run needs to follow it."""

    device: torch.device
    plan: StepPlan
    # The target at the first compile. What is free shrinks as libraries start.
    first_target: int
    graphs: dict[str, StepGraph]
    measured: list[MeasuredStep]
    resident: int
    slowdown: float
    line: str


class Plans:
    def __init__(self, pager: Pager) -> None:
        self.pager = pager
        # By a hash of what they compute.
        self.graphs: dict[str, StepGraph] = {}
        self.history, self.known = History(), KnownPlans()
        self.current: StepPlan | None = None
        # By graph, how many of its calls the plan has waiting at once.
        self.live_calls: dict[str, int] = {}
        # How many times slower the plan is than the fastest, and how much lower.
        self.slowdown, self.spare = 1.0, 0
        # The step that confirmed the plan, and the line that was logged for it.
        self.confirmed_by: MeasuredStep | None = None
        self._line = ""
        # Each is called once a step has confirmed a plan.
        self.listeners: list[Callable[[], None]] = []
        self._first_target = 0
        # An earlier run's plan, until a step of this run has confirmed it.
        self._inherited: SettledPlan | None = None
        # Its graphs that this run has not compiled yet.
        self._awaited: dict[str, StepGraph] = {}

    def settled(self) -> SettledPlan | None:
        if (plan := self.current) is None:
            return None
        rows = self.graphs.items()
        graphs = {key: g.detached() for key, g in rows if g.name in plan.shares}
        return SettledPlan(
            *(self.pager.device, plan, self._first_target, graphs),
            *(self.history.measured, self.history.planned_resident),
            *(self.slowdown, self._line),
        )

    def inherit(self, earlier: SettledPlan) -> None:
        self._inherited, self._awaited = earlier, deepcopy(earlier.graphs)
        self.history.inherit(earlier.measured, earlier.resident)
        self.slowdown = earlier.slowdown
        self._adopt(earlier.plan)

    def _disinherit(self) -> None:
        """Go on as a run with no plan yet. What is compiled runs until there is one."""
        self._inherited = self.current = None
        self.history, self._awaited = History(), {}

    def add_graph(self, identity: str, new: StepGraph) -> StepGraph:
        """``new``, or the inherited plan's graph of that identity."""
        if not self.graphs:
            self._first_target = self.pager.limit.target
        known = self._awaited.get(identity)
        if (earlier := self._inherited) is not None:
            room = self._first_target / earlier.first_target
            is_known = known is not None and known.environment == new.environment
            if not (is_known and _LESS_ROOM <= room <= _MORE_ROOM):
                self._disinherit()
        if identity in self._awaited:
            new = self._awaited.pop(identity)
        else:  # under DDP, one compile makes several graphs
            taken = {g.name for g in (*self.graphs.values(), *self._awaited.values())}
            others = (f"{new.name}#{number}" for number in itertools.count(1))
            names = itertools.chain([new.name], others)
            new.name = next(name for name in names if name not in taken)
        self.graphs[identity] = new
        return new

    def evidence(self) -> Evidence:
        pager, must_fit = self.pager, not self.pager.policy.may_move
        evidence = self.history.evidence(self.graphs, pager.target, must_fit)
        price = 2 / BYTES_PER_SECOND[pager.device.type == "cpu"]
        return evidence._replace(seconds_per_byte=math.inf if must_fit else price)

    def awaits_compiles(self) -> bool:
        return any(graph.awaits_compile() for graph in self.graphs.values())

    def forget(self) -> None:
        """A graph has changed in a way that outdates every step so far."""
        self._disinherit()
        self.confirmed_by = None

    def is_changing(self) -> bool:
        """Whether the steps so far say little of what later ones will cost."""
        return self.confirmed_by is None and self.history.steps < _MOST_EARLY_STEPS

    def _is_as_planned(self, step: MeasuredStep) -> bool:
        if (plan := self.current) is None or step.has_outgrown:
            return False
        if not step.calls.keys() <= plan.shares.keys():
            return False
        most = max(plan.peak(), plan.target) + _TOLERANCE * self.pager.limit.size
        return step.peak <= most or self.pager.policy.limit in (None, "lowest")

    def add_step(self, step: MeasuredStep) -> None:
        is_planned = self._is_as_planned(step)
        if self._inherited is not None and not is_planned:
            self._disinherit()
        history = self.history
        history.add(step, is_planned)
        if is_planned:
            self._confirm(step)
        is_due = not is_planned and history.needs_a_plan(step, self.current is None)
        if is_due or history.has_freed(_WORTH_A_PLAN * self.pager.limit.size):
            self._make()
            if not self.awaits_compiles():
                self._confirm(step)

    def _make(self) -> None:
        history, limit = self.history, self.pager.policy.limit
        for graph in self.graphs.values():
            graph.varying = history.varying(graph.name)
        evidence, target = (
            self.evidence(),
            0 if limit == "lowest" else self.pager.target,
        )
        plan = (as_running if limit is None else plan_step)(evidence, target)
        fastest = plan_step(evidence, 2**62)
        self.slowdown = max(plan.time() / (fastest.time() or 1), 1)
        self.spare = max(fastest.peak() - plan.peak(), 0)
        for graph in self.graphs.values():
            if graph.name in plan.shares:
                graph.take_share(
                    plan.shares[graph.name], history.largest_sizes(graph.name)
                )
            else:
                graph.give_up_share()
        history.planned()
        self.confirmed_by, self._awaited, self._inherited = None, {}, None
        self._adopt(plan)

    def _adopt(self, plan: StepPlan) -> None:
        self.current, sharing = plan, plan.sharing()
        self.live_calls = {name: sharing.other_calls(name) + 1 for name in plan.shares}

    def revise(self, graph: str, share: Share) -> None:
        """A recompile has found the graph's real plan, which the next ones count on."""
        if (plan := self.current) is not None:
            self._adopt(plan._replace(shares={**plan.shares, graph: share}))

    def _confirm(self, step: MeasuredStep) -> None:
        """``step`` ran what the plan says. The first that does gets the plan logged."""
        if (plan := self.current) is None or self.confirmed_by is not None:
            return
        self.confirmed_by, earlier, said = step, self._inherited, self._line
        if earlier is None:
            self._line = messages.describe_plan(self.evidence(), plan, self.pager)
        else:
            self._line = earlier.line
        if self.pager.policy.limit is not None and self._line != said:
            more = " The plan is that of the run before." * (earlier is not None)
            log.warning("%s%s", self._line, more)
            if any(graph.has_checkpoint for graph in self.graphs.values()):
                messages.suggest_no_checkpoints(plan)
        for listener in self.listeners:
            listener()
