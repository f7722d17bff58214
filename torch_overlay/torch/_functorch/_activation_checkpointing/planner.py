"""The one door from ``partitioners.py``: choose a graph's plan, and finish it."""

from __future__ import annotations

from typing import Any, TYPE_CHECKING

from torch._functorch import config

from .constraints import CONSTRAINTS
from .constraints.base import SavedValues
from .graphs.joint import compiling_with_inductor, JointGraph
from .peak_planner import PeakPlanner
from .ranks import first_error_of_any_rank
from .report.graph_report import GraphReport
from .settings import Settings
from .settings_checks import check_settings
from .step_planner import StepPlanner


if TYPE_CHECKING:
    from collections.abc import Callable

    from torch.fx import GraphModule, Node

    from .graphs.partitioner import NodeInfo
    from .graphs.plan import Plan


def _sizing_opaque_objects() -> Any:
    """The min-cut saves an opaque object for free, but refuses to say its size."""
    name = "unsafe_treat_script_objects_as_zero_size"
    return config.patch({name: True} if hasattr(config, name) else {})


class Planner:
    """``choose`` and then ``finish``. Ranks may agree on one plan between the two."""

    def __init__(
        self,
        joint_module: GraphModule,
        node_info: NodeInfo,
        num_fwd_outputs: int,
        min_cut: Callable[..., list[Node]],
        memory_budget: float,
    ) -> None:
        self.settings = Settings.read(memory_budget)
        self.joint = JointGraph(
            joint_module,
            node_info,
            num_fwd_outputs,
            self.settings,
            compiling_with_inductor(),
            min_cut,
        )
        check_settings(self.joint)
        self._peak_planner = PeakPlanner(self.joint)
        self._step_planner = StepPlanner(self._peak_planner)
        self._report = GraphReport(self.settings)

    def _best_plan(self) -> Plan:
        for constraint in CONSTRAINTS:
            constraint.prepare(self.joint)
        if self.settings.has_step_limit:
            return self._step_planner.choose()
        if self.settings.plans_for_peak:
            return self._peak_planner.choose()
        return self.joint.plan_at(self.settings.budget)

    def choose(self) -> list[Node]:
        """The nodes to save."""
        with _sizing_opaque_objects():
            self.plan = self._best_plan()
            self._report.survey(lambda: self._peak_planner.space)
            self._step_planner.observe(self.plan)
        if self.settings.peak_limit is not None:
            self.plan.error = first_error_of_any_rank(self.joint, self.plan.error)
        if self.plan.error is not None:
            self._report.write(self.plan)
            raise self.plan.error
        if self.plan.joint is not None:
            self.joint.adopt(self.plan.joint)
        return list(self.plan.saved)

    def finish(self, tensors: list[Node], scalars: list[Node]) -> bool:
        """Repair the two lists in place. True if the backward replays a random op."""
        saved = SavedValues(tensors, scalars)
        self._peak_planner.check_agreed_plan(self.plan, tensors)
        with _sizing_opaque_objects():
            for constraint in CONSTRAINTS:
                constraint.repair(self.joint, saved)
        self.plan.saved, self.plan.repairs = saved.nodes(), saved.repairs
        self._report.write(self.plan)
        return saved.replays_random_ops


def choose_plan(
    joint_module: GraphModule,
    node_info: NodeInfo,
    num_fwd_outputs: int,
    min_cut: Callable[..., list[Node]],
    memory_budget: float,
) -> tuple[list[Node], Planner]:
    """The nodes to save, and the planner that has to ``finish`` them."""
    planner = Planner(joint_module, node_info, num_fwd_outputs, min_cut, memory_budget)
    return planner.choose(), planner
