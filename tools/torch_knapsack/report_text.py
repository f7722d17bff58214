"""One screen of text for one report."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .report import printable, Report, size_text


_ROWS = 5
_NAME_WIDTH = 44


def _table(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = (
        "  ".join(f"{cell:{a}{width}}" for cell, a, width in zip(row, align, widths))
        for row in rows
    )
    return ["", *(line.rstrip() for line in lines)]


def _short(name: str) -> str:
    name = printable(name) or "(top level)"
    return name if len(name) <= _NAME_WIDTH else "..." + name[3 - _NAME_WIDTH :]


def _folded(module: str) -> str:
    """Repeated layers share a row: ``layers.3.mlp`` becomes ``layers.*.mlp``."""
    parts = module.split(".")
    numbers = [place for place, part in enumerate(parts) if part.isdecimal()]
    # Inside a repeated layer, a last number names a part of it, as in a Sequential.
    if len(numbers) > 1 and numbers[-1] == len(parts) - 1:
        numbers.pop()
    return ".".join("*" if i in numbers else part for i, part in enumerate(parts))


@dataclass
class _Group:
    saved: int = 0
    recomputed: int = 0
    flops: int = 0
    members: set[str] = field(default_factory=set)


def _breakdown(report: Report, column: str, fold: Callable[[str], str]) -> list[str]:
    total = max(report["forward_flops"], 1)

    def grouped(name_of: Callable[[str], str]) -> dict[str, _Group]:
        groups: dict[str, _Group] = defaultdict(_Group)
        for tensor in report["tensors"]:
            group = groups[name_of(tensor[column])]
            group.members.add(tensor[column])
            group.flops += tensor["flops"]
            if tensor["fate"] == "saved":
                group.saved += tensor["bytes"]
            else:
                group.recomputed += tensor["bytes"]
        return groups

    groups = grouped(fold)
    all_saved = max(report["plan"]["saved_bytes"], 1)
    ranked = sorted(
        groups,
        key=lambda name: (
            -groups[name].saved / all_saved - groups[name].flops / total,
            -groups[name].recomputed,
        ),
    )
    shown = ranked[:_ROWS]
    rows = [(f"By {column}", "saved", "recomputed", "FLOPs redone")]

    def add(name: str, group: _Group) -> None:
        sizes = size_text(group.saved), size_text(group.recomputed)
        rows.append((f"  {name}", *sizes, f"{group.flops / total:.1%}"))

    for name in shown:
        copies = len(groups[name].members)
        add(_short(name) + (f" (x{copies})" if copies > 1 else ""), groups[name])
    if len(ranked) > _ROWS:
        rest = grouped(lambda name: "shown" if fold(name) in shown else "rest")["rest"]
        add(f"{len(ranked) - _ROWS} more", rest)
    return _table(rows, "<>>>")


def _required(report: Report) -> str:
    sizes: Counter[str] = Counter()
    for tensor in report["tensors"]:
        if tensor["required"]:
            sizes[tensor["required"]] += tensor["bytes"]
    parts = [f"{size_text(size)} ({why})" for why, size in sizes.most_common()]
    return ", ".join(parts) or "nothing"


def _at_peak(report: Report) -> list[str]:
    peak = report["at_peak"]
    alike = Counter(
        (t["bytes"], t["role"], t["op"], _folded(t["module"])) for t in peak["tensors"]
    )
    rows = [
        (f"  {count} x", size_text(size), role, _short(op), _short(module))
        for (size, role, op, module), count in list(alike.items())[:4]
    ]
    where = f"{_short(peak['op'])} in {_short(peak['module'])}"
    heading = f"Largest at the peak ({peak['pass']}, {where})"
    return ["", heading, *_table(rows, ">><<<")[1:]]


def _moved(plan: dict[str, Any]) -> str:
    if not (size := plan.get("moved_bytes", 0) + plan.get("parked_bytes", 0)):
        return ""
    costs = [w["slowdown"] for w in plan.get("ways", ()) if w["way"] != "recomputing"]
    cost = f" {sum(costs):.0%} for" if costs else ""
    return f", plus{cost} moving {size_text(size)} off the device"


def _slowdown(plan: dict[str, Any]) -> str:
    """Reports of the first release have none."""
    return f"{max(plan['slowdown'], 0):.0%}" if "slowdown" in plan else "-"


def _sliced(report: Report) -> list[tuple[str, str]]:
    alike = Counter(
        (s["op"], _folded(s["module"]), s["bytes"], s["slices"])
        for s in report.get("sliced", ())
    )
    return [
        (
            "Sliced",
            f"{count} x {size_text(size)} around {_short(op)} in {_short(module)}, "
            f"into {slices} pieces",
        )
        for (op, module, size, slices), count in alike.items()
    ]


def _best_stock(report: Report, limit: int) -> str:
    fitting = [plan for plan in report["stock"] if plan["peak_bytes"] <= limit]
    if not fitting:
        return "none fits"
    # The planner chooses by time. Reports of the first release have only FLOPs.
    is_timed = all("slowdown" in plan for plan in fitting)
    cost, word = ("slowdown", "slower") if is_timed else ("share_redone", "redone")
    best = min(fitting, key=lambda plan: (plan[cost], -plan["budget"]))
    return f"{max(best[cost], 0):.0%} {word} at budget {best['budget']:g}"


def _limits(report: Report) -> list[str]:
    rows = [
        (
            "Limit",
            "redone",
            "slower",
            "stock dp within it",
            "paste, after `import torch._functorch.config`",
        )
    ]
    for row in report["limits"]:
        stock = _best_stock(report, row["limit_bytes"])
        line = (
            f'torch._functorch.config.activation_memory_peak_limit = "{row["limit"]}"'
        )
        costs = f"{row['share_redone']:.0%}", _slowdown(row)
        rows.append((f"  {row['limit']}", *costs, stock, line))
    return _table(rows, "<>><<")


def _totals(plan: dict[str, Any]) -> str:
    return (
        f"saves {size_text(plan['saved_bytes'])}, estimated peak "
        f"{size_text(plan['peak_bytes'])}, redoes {plan['share_redone']:.0%} of the "
        "forward FLOPs"
    ) + (
        f", about {_slowdown(plan)} slower" if plan.get("slowdown", 0) >= 0.005 else ""
    )


def render(report: Report) -> str:
    solver = report["solver"]
    settings = ", ".join(
        f"{re.sub('^activation_memory_(budget_)?', '', name)}={value}"
        for name, value in report["settings"].items()
    )
    backend = "Inductor" if report["inductor"] else "ATen ops"
    facts = [
        ("Settings", printable(settings)),
        ("Solver", printable(solver["ran"] or f"none ran: {solver['reason']}")),
        ("Lowest plan" if report["error"] else "This plan", _totals(report["plan"])),
        ("Default plan", _totals(report["default_plan"])),
        ("Had to save", _required(report)),
        *_sliced(report),
    ]
    if report["error"]:
        facts.insert(2, ("Failed", "no plan fits the limit; pick one from the table"))
    lines = [
        f"== Graph {report['graph']}, rank {report['rank']} "
        f"({backend}, torch {report['torch']})",
        *_table(facts, "<<")[1:],
        *_breakdown(report, "module", _folded),
        *_breakdown(report, "op", str),
        *_at_peak(report),
        *([] if report.get("step_graph") else _limits(report)),
        *(["", *textwrap.wrap(report["note"], 100)] if report.get("note") else []),
    ]
    return "\n".join(map(printable, lines))


def render_step(report: Report) -> str:
    limit, plan = report["limit_bytes"], report["plan"]
    facts = [
        ("Limit", "none" if limit is None else size_text(limit)),
        ("Measured peak", size_text(report["measured_peak_bytes"])),
        (
            "Redone",
            f"{plan['share_redone']:.0%} of the forward FLOPs, "
            f"about {_slowdown(plan)} slower{_moved(plan)}",
        ),
    ]
    parts = [("At the peak", "")] + [
        (f"  {name.replace('_', ' ')}", size_text(size))
        for name, size in report["breakdown"].items()
    ]
    ways = [("Way", "frees", "slower")] + [
        (
            f"  {way['way'].replace('_', ' ')}",
            size_text(way["freed_bytes"]),
            _slowdown(way),
        )
        for way in plan.get("ways", ())
    ]
    graphs = [("Graph", "calls", "holds", "peaks at", "input shapes")] + [
        (
            f"  {graph['graph']}",
            str(graph["calls"]),
            size_text(graph["held_bytes"]),
            size_text(graph["peak_bytes"]),
            graph["input_shapes"],
        )
        for graph in report["graphs"]
    ]
    sizes = [("Device size", "redone", "slower", "")] + [
        (
            f"  {row['limit']}",
            f"{row['share_redone']:.0%}",
            _slowdown(row) + _moved(row),
            f"torch-knapsack run --limit {row['limit']} -- ...",
        )
        for row in report["sizes"]
    ]
    lines = [
        f"== The step, rank {report['rank']} "
        f"({report['device']}, torch {report['torch']})",
        *_table(facts, "<<")[1:],
        *_table(parts, "<>"),
        *(_table(ways, "<>>") if len(ways) > 1 else []),
        *(_table(graphs, "<>>><") if report["graphs"] else []),
        *_table(sizes, "<>><"),
    ]
    if report["steps"] < 2:
        lines += ["", "Fewer than two steps ended, so optimizer state may be missing."]
    return "\n".join(map(printable, lines))
