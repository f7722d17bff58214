"""Choose the saved values for the step's peak memory, rather than for their own size.

The knapsack solvers bound the bytes that are saved. At a low budget they drop the
residual stream, the first backward op rebuilds every layer, and the peak can end up
higher than with no budget at all. ``search`` scores plans by their peak instead.
"""

from __future__ import annotations

import functools
import itertools
import logging
from typing import TYPE_CHECKING

from torch._functorch import config

from .backends.from_fx import GraphModel
from .graphs.plan import Plan
from .peak_limit import PeakLimitError
from .search.frontier import PeakSearch


if TYPE_CHECKING:
    from .graphs.joint import JointGraph
    from .memory_model.graph import Buffers


log = logging.getLogger(__name__)
_graphs_limited = itertools.count(1)


class PeakPlanner:
    def __init__(self, joint: JointGraph) -> None:
        self.joint = joint

    @functools.cached_property
    def model(self) -> GraphModel:
        return GraphModel(self.joint)

    @functools.cached_property
    def search(self) -> PeakSearch:
        default = self.model.buffers(self.joint.default_plan())
        return PeakSearch(self.model.graph, default, self._leanest_min_cut)

    def _leanest_min_cut(self) -> Buffers:
        with config.patch(aggressive_recomputation=True):
            return self.model.buffers(self.joint.plan_at(1.0).saved)

    def choose(self) -> Plan:
        """The plan for the peak limit if one is set, else for a share of the peak."""
        settings = self.joint.settings
        limit = settings.peak_limit
        if limit is not None and next(_graphs_limited) == 2:
            log.warning(
                "activation_memory_peak_limit applies to each compiled graph on its "
                "own, and a second graph is being planned. If they belong to one step "
                "(graph breaks, nested regions, or blocks compiled one by one), the "
                "step's peak can pass the limit. torch.compile(fullgraph=True) points "
                "out graph breaks."
            )
        if settings.keeps_default_plan:
            return self.joint.plan_at(1.0)
        search = self.search
        if limit is None:
            lowest = search.frontier()[0].peak
            limit = lowest + int(settings.budget * (search.default.peak - lowest))
        best = search.best_under(limit)
        if best is None:
            best = search.frontier()[0]
            error = PeakLimitError(limit, best.peak)
            return Plan(self.model.saved_values(best.saved), "peak", error=error)
        log.info("Planned a peak of %d bytes for a limit of %d", best.peak, limit)
        if best is search.default:
            reason = "the default plan fits the limit"
            return Plan(self.joint.default_plan(), reason=reason)
        return Plan(self.model.saved_values(best.saved), "peak")
