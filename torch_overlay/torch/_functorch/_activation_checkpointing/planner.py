"""The partitioner's entry point: choose what one graph saves, then repair that plan."""

from torch.fx import GraphModule, Node

from .constraints import prepare_graph, repair_plan, sizing_opaque_objects
from .graphs.partitioner import NodeInfo
from .graphs.planning_graph import PlanningGraph
from .inductor.order import mark_passes
from .peak.planner import PeakPlanner
from .report.graph_report import GraphReport
from .settings import Settings
from .units.compiled.graph_planner import planner_for_the_step


class Planner:
    """The partitioner calls ``choose``, ``finish`` and ``mark``, in that order."""

    def __init__(
        self,
        module: GraphModule,
        node_info: NodeInfo,
        num_fwd_outputs: int,
        budget: float,
    ) -> None:
        settings = Settings.read(budget)
        keeps_default = budget == 1 and settings.peak_limit is None
        self.joint = PlanningGraph(
            module, node_info, num_fwd_outputs, keeps_default, settings=settings
        )
        self._chooser = planner_for_the_step(self.joint) or PeakPlanner(self.joint)
        self._report = GraphReport()

    def choose(self) -> list[Node]:
        """The nodes to save. The joint module may get a rewritten graph."""
        with sizing_opaque_objects():
            self._chooser.prepare()
            prepare_graph(self.joint)
            decision = self.decision = self._chooser.choose()
            self._report.survey(self._chooser)
        if decision.error is not None:
            self._report.write(decision)
            raise decision.error
        if decision.joint is not self.joint:
            self.joint.adopt(decision.joint)
        return list(decision.saved)

    def finish(self, tensors: list[Node], scalars: list[Node]) -> bool:
        """Repair the two lists in place. True if the backward replays a random op."""
        self._chooser.check_agreed_plan(self.decision, tensors)
        saved = repair_plan(self.joint, tensors, scalars)
        self.decision.saved, self.decision.repairs = saved.nodes(), saved.repairs
        self._report.write(self.decision)
        return saved.replays_random_ops

    def mark(self, forward: GraphModule, backward: GraphModule) -> None:
        """Have Inductor keep the order of ops that the plan counts on."""
        if self._chooser.plans_for_peak or not self.joint.keeps_default_plan:
            mark_passes(forward, backward, self._chooser.plans_for_peak)


def choose_plan(
    module: GraphModule, node_info: NodeInfo, num_fwd_outputs: int, memory_budget: float
) -> tuple[list[Node], Planner]:
    planner = Planner(module, node_info, num_fwd_outputs, memory_budget)
    return planner.choose(), planner
