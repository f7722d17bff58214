"""The step's current plan: making it from the history, and handing it to the graphs."""

import itertools
import logging
import math
from collections.abc import Callable
from copy import deepcopy
from typing import NamedTuple

import torch

from ..search.known import KnownPlans
from . import messages, refusal
from .allocator import free_host_memory
from .choosing import plan_step
from .forecast import Forecast
from .graphs import StepGraph
from .history import History
from .link import link_of
from .measured import MeasuredStep
from .observer import Observer
from .planning import as_running, EagerNeeds, Evidence, StepPlan
from .settings import Limit, LimitReader
from .sharing import Share


log = logging.getLogger(__name__)

# Moves that only save time may take this share of the host's free memory. The rest is
# for the other ranks on this host, and for the data loaders.
_HOST_SHARE = 0.1
# An earlier run's plan is used if the target is within these factors of what it was.
_LESS_ROOM, _MORE_ROOM = 0.99, 1.05


class SettledPlan(NamedTuple):
    """A plan that a step has confirmed, and what a later run needs to follow it."""

    device: torch.device
    plan: StepPlan
    limit: Limit
    # The target at the first compile. What is free shrinks as libraries start.
    first_target: int
    graphs: dict[str, StepGraph]
    measured: list[MeasuredStep]
    # The resident bytes as they were measured, and as the plan allows for.
    residents: tuple[int, int]
    state_allowance: float
    eager: EagerNeeds | None
    retains_graphs: bool
    line: str


def _is_alike(target: int, earlier: int) -> bool:
    return _LESS_ROOM * earlier <= target <= _MORE_ROOM * earlier


class Plans:
    def __init__(
        self,
        observer: Observer,
        reader: LimitReader,
        report: Callable[["Plans", StepPlan], None],
    ) -> None:
        """``report`` gets each plan that a step has confirmed, or that is refused."""
        self.observer, self._reader, self._report = observer, reader, report
        self.limit = reader.read(observer.level)
        # By a hash of what they compute.
        self.graphs: dict[str, StepGraph] = {}
        self.history, self.known = History(), KnownPlans()
        self.current: StepPlan | None = None
        self.forecast: Forecast | None = None
        self.eager: EagerNeeds | None = None
        # The resident bytes that the plan allows for.
        self.resident = 0
        # What the first steps and their evaluations take, so far as that is known.
        self.floor = 0
        # The step that confirmed the plan, and the line that was logged for it.
        self.confirmed_by: MeasuredStep | None = None
        self._line = ""
        self._first_target = 0
        # An earlier run's plan, until this run's first steps have checked it.
        self.inherited: SettledPlan | None = None
        # Its graphs that this run has not compiled yet.
        self._awaited: dict[str, StepGraph] = {}

    def settled(self, retains_graphs: bool) -> SettledPlan | None:
        """None if the current plan is not worth following again."""
        plan, observer = self.current, self.observer
        if not (plan and self.forecast and self.forecast.fits and self.limit.is_set):
            return None
        graphs = {}
        for identity, graph in self.graphs.items():
            if graph.name in plan.shares:
                graphs[identity] = copy = graph.detached()
                lean = graph.live_compiles(has_share=False)
                copy.planned_lean = lean[-1].detached() if lean else graph.planned_lean
        return SettledPlan(
            *(observer.device, plan, self.limit, self._first_target, graphs),
            self.history.measured,
            (self.history.planned_resident, self.resident),
            *(observer.store.allowance, self.eager, retains_graphs, self._line),
        )

    def inherit(self, earlier: SettledPlan) -> None:
        self.inherited, self.eager = earlier, earlier.eager
        self._awaited = deepcopy(earlier.graphs)
        self.history.inherit(earlier.measured, earlier.residents[0])
        self.resident = earlier.residents[1]
        self.observer.offloader.allowance = earlier.plan.allowance
        self.observer.store.allowance = earlier.state_allowance
        self._adopt(earlier.plan)

    def disinherit(self) -> None:
        """Go on as a run that has no plan yet, even in the middle of a step."""
        self.inherited = self.current = self.forecast = self.eager = None
        self.history, self.resident, self._awaited = History(), 0, {}
        self.confirmed_by, self._line = None, ""
        for graph in self.graphs.values():
            graph.give_up_share()
            graph.planned_lean = None
            graph.runs_share &= bool(graph.checkpointed)

    def has_the_same_room(self) -> bool:
        """As the inherited plan had when it was made. It reads the limit again."""
        self._read_limit()
        if self.inherited is None or self.current is None:
            return False
        self._adopt(self.current)
        return _is_alike(self.limit.target, self.inherited.limit.target)

    def _read_limit(self) -> Limit:
        self.limit = self._reader.read(self.observer.level, self.observer.meter.cached)
        return self.limit

    def add_graph(self, identity: str, new: StepGraph) -> StepGraph:
        """``new``, or the inherited plan's graph of that identity."""
        if not self.graphs:
            self._first_target = self._read_limit().target
        known = self._awaited.get(identity)
        is_known = known is not None and known.environment == new.environment
        if (earlier := self.inherited) is not None and not (
            is_known and _is_alike(self._first_target, earlier.first_target)
        ):
            self.disinherit()
        if is_known and self._awaited:
            new = self._awaited.pop(identity)
        else:  # under DDP, one compile makes several graphs
            taken = {g.name for g in (*self.graphs.values(), *self._awaited.values())}
            others = (f"{new.name}#{number}" for number in itertools.count(1))
            names = itertools.chain([new.name], others)
            new.name = next(name for name in names if name not in taken)
        self.graphs[identity] = new
        return new

    def evidence(self) -> Evidence:
        evidence = self.history.evidence(self.graphs, self.limit.target)
        link, free = link_of(self.observer.device), free_host_memory()
        room = math.inf if free is None else _HOST_SHARE * (free + link.held)
        state = sum(self.observer.store.count())
        return evidence._replace(state=state, link=link.rates._replace(room=room))

    def _fastest(self) -> tuple[Evidence, StepPlan]:
        evidence, limit = self.evidence(), self.limit
        if not limit.is_set:
            return evidence, as_running(evidence, limit.size)
        return evidence, plan_step(evidence, 0 if limit.wants_lowest else limit.target)

    def make(self, last: MeasuredStep | None) -> None:
        """``last`` is the step that calls for it. Only a first plan can be refused."""
        history, observer = self.history, self.observer
        limit = self._read_limit()
        for graph in self.graphs.values():
            graph.varying = history.varying(graph.name)
        evidence, plan = self._fastest()
        if last and plan.peak() > limit.size and history.has_more_than(last):
            # Older steps may be of a kind that is over, as from before a layer thawed.
            history.keep_only(last)
            evidence, plan = self._fastest()
        if self.current is None:
            self.floor = max(self.floor, refusal.first_steps_need(evidence, plan))
        if last and plan.peak() > limit.size:
            if last.peak <= limit.size:  # it works, whatever the estimates say
                allowance, parked = (
                    observer.offloader.allowance,
                    observer.store.parked(),
                )
                plan = as_running(evidence, plan.target, allowance, parked)
            elif self.current is None:
                self._report(self, plan)
                raise refusal.measured(evidence, plan, limit, self.floor, observer)
        growth = plan.room_to_grow(evidence.resident)
        for graph in self.graphs.values():
            if graph.name in plan.shares:
                sizes = history.largest_sizes(graph.name)
                graph.take_share(plan.shares[graph.name], sizes, growth)
            else:
                graph.give_up_share()
        observer.offloader.allowance, self.resident = plan.allowance, evidence.resident
        # State that is made later has no room in this plan.
        observer.store.allowance = (
            evidence.state - plan.parked if plan.parked else math.inf
        )
        self.confirmed_by, self.eager = None, plan.eager_needs(evidence)
        history.planned()
        self._awaited = {}
        self._adopt(plan)
        is_new = plan.moved() or any(g.awaits_compile() for g in self.graphs.values())
        if last and not is_new:
            self.confirm(last)

    def _adopt(self, plan: StepPlan) -> None:
        self.current = plan
        self.forecast = Forecast(plan, self.history.measured, self.limit.size)

    def revise(self, graph: str, share: Share) -> None:
        """A recompile has found the graph's real plan, which the next ones count on."""
        if (plan := self.current) is not None:
            self._adopt(plan._replace(shares={**plan.shares, graph: share}))

    def confirm_inherited(self, step: MeasuredStep) -> None:
        if self.inherited is not None and self.confirmed_by is None:
            self.confirmed_by, self._line = step, self.inherited.line
            self._say(self.inherited.plan, " The plan is that of the run before.")

    def _say(self, plan: StepPlan, more: str = "") -> None:
        log.warning("%s%s", self._line, more)
        if any(graph.has_checkpoint for graph in self.graphs.values()):
            messages.suggest_no_checkpoints(plan)

    def confirm(self, step: MeasuredStep) -> None:
        """``step`` ran what the plan says. The first that does gets the plan logged."""
        if self.current is None or self.confirmed_by is not None:
            return
        self.confirmed_by = step
        self._report(self, self.current)
        line = messages.describe_plan(
            self.evidence(), self.current, self.limit, self.floor
        )
        if self.limit.is_set and line != self._line:
            self._line = line
            self._say(self.current)
