"""Describe a plan, and the alternatives to it, as plain data for a report."""

from typing import Any

from torch.fx import Node

from ..graphs.names import module_name, op_name
from ..graphs.nodes import producer
from ..memory_model.at_peak import at_peak
from ..memory_model.plan import Plan
from ..peak.space import PlanSpace
from ..peak_limit import format_peak_limit, parse_peak_limit


_LIMIT_ROWS = 5
_LARGEST_AT_PEAK = 20


def _label(node: Node) -> dict[str, Any]:
    return {"name": node.name, "op": op_name(node), "module": module_name(node)}


class PlanSummary:
    """One plan of ``space``."""

    def __init__(self, space: PlanSpace, plan: Plan) -> None:
        self.space, self.plan = space, plan
        self.model = space.models[plan.variant]
        self.graph, self.estimate = self.model.graph, space.estimate(plan)

    def totals(self) -> dict[str, Any]:
        space, estimate = self.space, self.estimate
        return {
            "saved_bytes": self.graph.bytes_of(estimate.saved),
            "peak_bytes": estimate.peak,
            "share_redone": self.plan.flops_redone / max(space.forward_flops, 1),
            "ops_redone": len(estimate.redone),
            "slowdown": self.plan.time / (space.default.time or 1) - 1,
        }

    def timeline(self) -> dict[str, list[int]]:
        return {
            "forward": self.estimate.forward.memory,
            "backward": self.estimate.backward.memory,
        }

    def tensors(self, repairs: dict[Node, str]) -> list[dict[str, Any]]:
        """A row for each saved tensor and each op that is redone."""
        graph, estimate = self.graph, self.estimate
        nodes, restrictions = self.model.buffer_nodes, self.model.restrictions
        reasons = {n.name: why for n, why in (repairs | restrictions.pinned).items()}

        def row(node: Node, fate: str, size: int, flops: int, why: str | None) -> dict:
            extra = {"fate": fate, "bytes": size, "flops": flops, "required": why}
            return {**_label(node), **extra}

        rows = []
        for buffer in sorted(estimate.saved):
            node = nodes[buffer]
            why = reasons.get(producer(node).name) or reasons.get(node.name)
            rows.append(row(node, "saved", graph.sizes[buffer], 0, why))
        for buffer, size in graph.copied_if_read.items():
            if buffer in estimate.backward.last_use:
                why = restrictions.copied_if_read[nodes[buffer]]
                rows.append(row(nodes[buffer], "saved", size, 0, why))
        for index in estimate.redone:
            op, node = graph.ops[index], self.model.op_nodes[index]
            size = graph.bytes_of(op.outputs)
            rows.append(row(node, "recomputed", size, op.flops, None))
            if op.replay_bytes:
                rows.append(row(node, "saved", op.replay_bytes, 0, "generator state"))
        return rows

    def at_peak(self) -> dict[str, Any]:
        peak = at_peak(self.graph, self.estimate)
        summary = {"pass": "forward" if peak.in_forward else "backward"}
        if peak.op is None:
            return {**summary, "name": "", "op": "", "module": "", "tensors": []}
        nodes, sizes = self.model.buffer_nodes, self.graph.sizes
        tensors = [
            {**_label(nodes[buffer]), "bytes": sizes[buffer], "role": role}
            for buffer, role in list(peak.roles.items())[:_LARGEST_AT_PEAK]
        ]
        return {**summary, **_label(self.model.op_nodes[peak.op]), "tensors": tensors}


def limit_rows(space: PlanSpace) -> list[dict[str, Any]]:
    """A few limits that span the frontier, and what each would give."""
    frontier, lowest = space.frontier(), space.lowest()
    low, high = (space.measure(o).peak for o in (lowest, space.default))
    # Space the limits up to the first plan that redoes no more FLOPs than the default.
    least = space.default.flops_redone
    enough = next(o for o in frontier if o.flops_redone <= least)
    span = max(min(enough.peak, high) - low, 0)
    peaks = [low + span * i // (_LIMIT_ROWS - 1) for i in range(_LIMIT_ROWS)]
    rows = {}
    for text in dict.fromkeys(format_peak_limit(max(p, 1)) for p in (*peaks, high)):
        limit = parse_peak_limit(text) or 0
        plan = space.default if limit >= high else space.best_under(limit) or lowest
        if plan not in rows:
            totals = PlanSummary(space, plan).totals()
            rows[plan] = {"limit": text, "limit_bytes": limit, **totals}
    return list(rows.values())
