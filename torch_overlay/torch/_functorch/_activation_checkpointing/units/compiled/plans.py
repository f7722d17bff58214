"""Make the step's plan from its history, and hand the shares to the graphs."""

import itertools
import logging
import math
from collections.abc import Callable

from ...memory.clock import BYTES_PER_SECOND
from ...memory.limits import UNLIMITED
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

# A step is as planned if its demand passes the plan's by at most this much of the
# limit.
_TOLERANCE = 0.02
# If this share of the limit is freed for good, the step gets a new plan.
_WORTH_A_PLAN = 0.05
# The slowdown is judged after this many steps, even if no plan has held by then.
_MOST_EARLY_STEPS = 10


class Plans:
    def __init__(self, pager: Pager, on_confirmed: Callable[[], None]) -> None:
        """``on_confirmed`` is called after the first step that runs each new plan."""
        self.pager, self._on_confirmed = pager, on_confirmed
        # By a hash of what each graph computes.
        self.graphs: dict[str, StepGraph] = {}
        self.history, self.known = History(), KnownPlans()
        self.current: StepPlan | None = None
        # By graph, the most calls that the plan has waiting at once.
        self.live_calls: dict[str, int] = {}
        # The plan's time over that of the fastest plan, and the bytes that it saves.
        self.slowdown, self.spare = 1.0, 0
        # The first step that ran the plan, and the line that was logged then.
        self.confirmed_by: MeasuredStep | None = None
        self._line = ""

    def add_graph(self, identity: str, graph: StepGraph) -> None:
        # Under DDP, one compile makes several graphs, which all come with its name.
        taken = {other.name for other in self.graphs.values()}
        others = (f"{graph.name}#{number}" for number in itertools.count(1))
        names = itertools.chain([graph.name], others)
        graph.name = next(name for name in names if name not in taken)
        self.graphs[identity] = graph

    def evidence(self) -> Evidence:
        must_fit, graphs = not self.pager.policy.may_move, self.graphs.values()
        frontiers = {g.name: g.frontier(must_fit) for g in graphs if g.compiles}
        out_and_back = 2 / BYTES_PER_SECOND[self.pager.device.type == "cpu"]
        price = math.inf if must_fit else out_and_back
        return Evidence(self.history.measured, frontiers, self.history.resident, price)

    def awaits_compiles(self, step: MeasuredStep) -> bool:
        """Whether a graph that ``step`` has called is yet to compile its share."""
        graphs = list(self.graphs.values())
        return any(g.awaits_compile() for g in graphs if g.name in step.calls)

    def is_changing(self) -> bool:
        """Whether later steps are likely to be faster than those so far."""
        return self.confirmed_by is None and self.history.steps < _MOST_EARLY_STEPS

    def _is_as_planned(self, step: MeasuredStep) -> bool:
        if (plan := self.current) is None or step.has_outgrown:
            return False
        if not step.calls.keys() <= plan.shares.keys():
            return False
        most = max(plan.peak(), plan.target) + _TOLERANCE * self.pager.limit.size
        return step.peak <= most or self.pager.policy.limit in (None, "lowest")

    def add_step(self, step: MeasuredStep) -> None:
        history, is_planned = self.history, self._is_as_planned(step)
        history.add(step, is_planned)
        is_due = not is_planned and history.needs_a_plan(step, self.current is None)
        is_due |= history.has_freed(_WORTH_A_PLAN * self.pager.limit.size)
        if is_due:
            self._make()
        if (is_due or is_planned) and not self.awaits_compiles(step):
            self._confirm(step)

    def _make(self) -> None:
        evidence, limit = self.evidence(), self.pager.policy.limit
        target = 0 if limit == "lowest" else self.pager.target
        plan = (as_running if limit is None else plan_step)(evidence, target)
        fastest = plan_step(evidence, UNLIMITED)
        self.slowdown = max(plan.time() / (fastest.time() or 1), 1)
        self.spare = max(fastest.peak() - plan.peak(), 0)
        for graph in self.graphs.values():
            if graph.name in plan.shares:
                graph.take_share(plan.shares[graph.name])
            else:
                graph.give_up_share()
        self.history.note_plan()
        self.current, self.confirmed_by, sharing = plan, None, plan.sharing()
        self.live_calls = {name: sharing.other_calls(name) + 1 for name in plan.shares}

    def revise(self, graph: str, share: Share) -> None:
        """Replace a graph's estimated share by the one that its recompile has found."""
        if (plan := self.current) is not None:
            self.current = plan._replace(shares={**plan.shares, graph: share})

    def _confirm(self, step: MeasuredStep) -> None:
        """Log the plan, if ``step`` is the first that has run it."""
        if (plan := self.current) is None or self.confirmed_by is not None:
            return
        self.confirmed_by, said = step, self._line
        self._line = messages.describe_plan(self.evidence(), plan, self.pager)
        if self.pager.policy.limit is not None and self._line != said:
            log.warning("%s", self._line)
            if any(graph.has_checkpoint for graph in self.graphs.values()):
                messages.suggest_no_checkpoints(plan)
        self._on_confirmed()
