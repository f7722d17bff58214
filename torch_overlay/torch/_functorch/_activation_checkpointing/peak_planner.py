"""Choose the saved values for the step's peak memory, rather than for their own size.

The knapsack solvers bound the bytes that are saved. At a low budget they drop the
residual stream, the first backward op rebuilds every layer, and the peak can end up
higher than with no budget at all. ``peak_search`` scores plans by their peak instead.
"""

from __future__ import annotations

import itertools
import logging
from typing import TYPE_CHECKING

from torch._functorch import config, partitioners

from .peak_graph import build_peak_graph
from .peak_limit import format_peak_limit, parse_peak_limit
from .peak_search import PeakSearch
from .random_ops import force_save_random_ops


if TYPE_CHECKING:
    from torch.fx import Graph, Node


log = logging.getLogger(__name__)
_graphs_limited = itertools.count(1)


class PeakLimitError(RuntimeError):
    """No plan that was found fits ``activation_memory_peak_limit``."""

    def __init__(self, limit: int, lowest: int) -> None:
        super().__init__(
            f"activation_memory_peak_limit is {format_peak_limit(limit)} ({limit} "
            "bytes), but the lowest peak that the planner can reach for this graph is "
            f"{format_peak_limit(lowest)} ({lowest} bytes), gradients included. Set "
            f"the limit to '{format_peak_limit(lowest)}' or more, or shrink the batch."
        )


def start_search(
    joint_graph: Graph,
    node_info: partitioners.NodeInfo,
    num_fwd_outputs: int,
    default: list[Node],
) -> PeakSearch:
    force_save_random_ops(joint_graph, node_info)
    graph = build_peak_graph(joint_graph, node_info, num_fwd_outputs, default)

    def lean_plan() -> frozenset[int]:
        with config.patch(aggressive_recomputation=True):
            return graph.buffers(
                partitioners.choose_saved_values_set(joint_graph, node_info, 1)
            )

    return PeakSearch(graph, graph.buffers(default), lean_plan)


def choose_for_peak(
    joint_graph: Graph,
    node_info: partitioners.NodeInfo,
    num_fwd_outputs: int,
    memory_budget: float,
) -> list[Node]:
    """The plan for the peak limit if one is set, else for this share of the peak."""
    setting = config.activation_memory_peak_limit
    limit = None if setting is None else parse_peak_limit(setting)
    if limit is not None and next(_graphs_limited) == 2:
        log.warning(
            "activation_memory_peak_limit applies to each compiled graph on its own, "
            "and a second graph is being planned. If they belong to one step (graph "
            "breaks, nested regions, or blocks compiled one by one), the step's peak "
            "can pass the limit. torch.compile(fullgraph=True) points out graph breaks."
        )
    default = partitioners.choose_saved_values_set(joint_graph, node_info, 1)
    if limit is None and memory_budget == 1:
        return default

    search = start_search(joint_graph, node_info, num_fwd_outputs, default)
    if limit is None:
        lowest = search.frontier()[0].peak
        limit = lowest + int(float(memory_budget) * (search.default.peak - lowest))
    plan = search.best_under(limit)
    if plan is None:
        raise PeakLimitError(limit, search.frontier()[0].peak)
    log.info("Planned a peak of %d bytes for a limit of %d", plan.peak, limit)
    if plan is search.default:
        return default
    return search.graph.saved_values(node_info, plan.saved)
