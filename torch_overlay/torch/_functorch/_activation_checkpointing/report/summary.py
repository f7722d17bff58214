"""Describe a plan, and the plans beside it, as plain data for a report."""

from __future__ import annotations

import ast
import re
from typing import Any, TYPE_CHECKING

from ..graphs.nodes import producer
from ..memory_model.graph import INPUT
from ..peak_limit import format_peak_limit, parse_peak_limit


if TYPE_CHECKING:
    from torch.fx import Node

    from ..backends.from_fx import GraphModel
    from ..memory_model.graph import BufferId, Buffers
    from ..memory_model.simulator import Estimate
    from ..search.frontier import PeakSearch


_LIMIT_ROWS = 5
_LARGEST_AT_PEAK = 20
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5}|[\\nrt'])")


def _path_parts(source: ast.expr) -> list[str]:
    if isinstance(source, ast.Attribute):
        return [*_path_parts(source.value), source.attr]
    if isinstance(source, ast.Subscript):
        return [*_path_parts(source.value), str(ast.literal_eval(source.slice))]
    if isinstance(source, ast.Call) and len(source.args) == 2:  # getattr
        return [*_path_parts(source.args[0]), str(ast.literal_eval(source.args[1]))]
    if isinstance(source, ast.Name):
        return [] if source.id in ("L", "G") else [source.id]
    raise ValueError(source)


def module_name(node: Node) -> str:
    """``layers.0.mlp``, from Dynamo's ``L['self']._modules['layers'][0].mlp``."""
    meta = producer(node).meta
    stack = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    source = str(next(reversed(stack.values()))[0])
    try:
        parts = _path_parts(ast.parse(source, mode="eval").body)
        source = ".".join(part for part in parts if part != "_modules")
    except (SyntaxError, ValueError):
        # Dynamo has joined the names with dots already, but left repr's escapes in.
        source = re.sub(r"^[LG]\['(\w+)'\]", r"\1", source)
        source = _ESCAPE.sub(lambda match: ast.literal_eval(f"'{match[0]}'"), source)
    # These stand for the compiled module itself.
    return re.sub(r"^(self|fn|args\[0\]|args\.0)(\.|$)", "", source)


def op_name(node: Node) -> str:
    op = producer(node)
    if op.op == "placeholder":
        return "tangent" if "tangents" in op.name else "input"
    target = getattr(op.target, "overloadpacket", op.target)
    return getattr(target, "__name__", str(target))


def _label(node: Node) -> dict[str, Any]:
    return {"name": node.name, "op": op_name(node), "module": module_name(node)}


class PlanSummary:
    def __init__(self, model: GraphModel, search: PeakSearch) -> None:
        self.model, self.search, self.graph = model, search, search.graph
        self.forward_flops = sum(op.flops for op in self.graph.ops)

    def totals(self, saved: Buffers) -> dict[str, Any]:
        estimate = self.search.estimate(saved)
        flops = sum(self.graph.ops[index].flops for index in estimate.redone)
        return {
            "saved_bytes": sum(self.graph.sizes[b] for b in estimate.saved),
            "peak_bytes": estimate.peak,
            "share_redone": flops / max(self.forward_flops, 1),
            "ops_redone": len(estimate.redone),
        }

    def timeline(self, saved: Buffers) -> dict[str, list[int]]:
        estimate = self.search.estimate(saved)
        return {
            "forward": estimate.forward.memory,
            "backward": estimate.backward.memory,
        }

    def tensors(self, saved: Buffers, repairs: dict[Node, str]) -> list[dict[str, Any]]:
        """A row for each saved tensor and each op that is redone."""
        graph, estimate = self.graph, self.search.estimate(saved)
        nodes, restrictions = self.model.buffer_nodes, self.model.restrictions
        reasons = {**repairs, **restrictions.pinned}

        def row(node: Node, fate: str, size: int, flops: int, why: str | None) -> dict:
            extra = {"fate": fate, "bytes": size, "flops": flops, "required": why}
            return {**_label(node), **extra}

        rows = []
        for buffer in sorted(estimate.saved):
            why = reasons.get(producer(nodes[buffer])) or reasons.get(nodes[buffer])
            rows.append(row(nodes[buffer], "saved", graph.sizes[buffer], 0, why))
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

    def _alive(
        self, estimate: Estimate, forward: bool, time: int
    ) -> dict[BufferId, str]:
        graph = self.graph
        run = estimate.forward if forward else estimate.backward
        made = [
            buffer
            for op in (graph.ops[index] for index in run.order[: time + 1])
            for buffer in op.outputs
            if not (
                op.fusion.inlined_in_forward
                if forward
                else op.fusion.inlined_in_backward
            )
            or buffer in (estimate.saved if forward else graph.gradients)
        ]
        roles = dict.fromkeys(made, "temporary")
        if forward:
            kept = estimate.saved | graph.results
            roles.update((b, "saved") for b in made if b in estimate.saved)
        else:
            kept = graph.gradients | graph.results | graph.tangents
            redone = (b for b in made if graph.makers[b] in estimate.redone)
            roles.update(dict.fromkeys(redone, "recomputed"))
            roles.update((b, "gradient") for b in made if b in graph.gradients)
            roles.update(dict.fromkeys(graph.tangents, "gradient"))
            roles.update(dict.fromkeys(graph.results, "output"))
            roles.update(dict.fromkeys(estimate.saved, "saved"))
        return {
            buffer: role
            for buffer, role in roles.items()
            if (buffer in kept or run.last_use.get(buffer, -1) >= time)
            and (graph.makers[buffer] != INPUT or buffer in graph.tangents)
        }

    def at_peak(self, saved: Buffers) -> dict[str, Any]:
        graph, estimate = self.graph, self.search.estimate(saved)
        forward = max(estimate.forward.memory, default=0) > max(
            estimate.backward.memory, default=0
        )
        run = estimate.forward if forward else estimate.backward
        summary: dict[str, Any] = {"pass": "forward" if forward else "backward"}
        if not run.order:
            return {**summary, "name": "", "op": "", "module": "", "tensors": []}
        time = run.memory.index(max(run.memory))
        alive = self._alive(estimate, forward, time)
        largest = sorted(alive, key=lambda b: (-graph.sizes[b], b))[:_LARGEST_AT_PEAK]
        tensors = [
            {
                **_label(self.model.buffer_nodes[b]),
                "bytes": graph.sizes[b],
                "role": alive[b],
            }
            for b in largest
        ]
        return {
            **summary,
            **_label(self.model.op_nodes[run.order[time]]),
            "tensors": tensors,
        }

    def frontier(self) -> list[dict[str, Any]]:
        return [self.totals(plan.saved) for plan in self.search.frontier()]

    def limits(self) -> list[dict[str, Any]]:
        """A few limits that span the frontier, and exactly what each would give."""
        frontier = self.frontier()
        low, default = frontier[0]["peak_bytes"], frontier[-1]
        # Beyond the first plan that redoes no more FLOPs, little is left to choose.
        enough = [p for p in frontier if p["share_redone"] <= default["share_redone"]]
        span = enough[0]["peak_bytes"] - low
        peaks = [low + span * i // (_LIMIT_ROWS - 1) for i in range(_LIMIT_ROWS)]
        texts = (format_peak_limit(max(p, 1)) for p in (*peaks, default["peak_bytes"]))
        rows = {}
        for text in dict.fromkeys(texts):
            limit = parse_peak_limit(text) or 0
            if (plan := self.search.best_under(limit)) and plan.saved not in rows:
                totals = self.totals(plan.saved)
                rows[plan.saved] = {"limit": text, "limit_bytes": limit, **totals}
        return list(rows.values())
