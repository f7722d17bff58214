"""The step's current plan: making it from the history, and handing it to the graphs."""

import logging
import math
from collections.abc import Callable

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
from .settings import LimitReader
from .sharing import Share


log = logging.getLogger(__name__)

# Moves that only save time may take this share of the host's free memory. The rest is
# for the other ranks on this host, and for the data loaders.
_HOST_SHARE = 0.1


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
        self.history = History()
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
        limit = self.limit = self._reader.read(observer.level, observer.meter.cached)
        evidence, plan = self._fastest()
        if last and plan.peak() > limit.size and len(history.measured) > 1:
            # Older steps may be of a kind that is over, as from before a layer thawed.
            history.measured = [last]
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
            log.warning("%s", line)
            if any(graph.has_checkpoint for graph in self.graphs.values()):
                messages.suggest_no_checkpoints(self.current)
