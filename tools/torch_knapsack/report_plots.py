"""Two pictures for each report. Importing this module needs matplotlib."""

import warnings
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .report import printable, Report, size_text, unit_for


OURS, STOCK, CURRENT = "#0072B2", "#D55E00", "#222222"


def _figure(title: str, x_label: str, y_label: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(8, 4.6), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure, axes


def frontier_figure(report: Report) -> Figure:
    unit, scale = unit_for(report["default_plan"]["peak_bytes"])
    figure, axes = _figure(
        f"Graph {report['graph']}: what each limit costs",
        f"estimated peak ({unit})",
        "forward FLOPs redone (%)",
    )

    def points(plans: list[dict[str, Any]]) -> tuple[list[float], list[float]]:
        return (
            [plan["peak_bytes"] / scale for plan in plans],
            [plan["share_redone"] * 100 for plan in plans],
        )

    ours = sorted(report["frontier"] + report["limits"], key=lambda p: p["peak_bytes"])
    axes.plot(*points(ours), ".-", color=OURS, label="peak planner")
    axes.plot(*points(report["stock"]), "s", color=STOCK, label="stock dp, by budget")
    budgets: dict[tuple[float, float], list[str]] = {}
    for plan, *place in zip(report["stock"], *points(report["stock"])):
        budgets.setdefault((place[0], place[1]), []).append(f"{plan['budget']:g}")
    for spot, names in budgets.items():
        axes.annotate(
            ", ".join(names), spot, (7, 5), textcoords="offset points", color=STOCK
        )
    ring = {"markersize": 14, "fillstyle": "none", "color": CURRENT}
    axes.plot(*points([report["plan"]]), "o", label="this run", **ring)
    axes.margins(0.08)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def timeline_figure(report: Report) -> Figure:
    unit, scale = unit_for(report["default_plan"]["peak_bytes"])
    figure, axes = _figure(
        f"Graph {report['graph']}: memory over one step",
        "",
        f"estimated memory ({unit})",
    )

    def curve(timeline: dict[str, list[int]]) -> tuple[list[float], list[float]]:
        # Plans run different numbers of ops, so each pass is drawn to a fixed width.
        passes = ((0, 1, timeline["forward"]), (1, 2, timeline["backward"]))
        times = [a + b * i / len(ops) for a, b, ops in passes for i in range(len(ops))]
        return times, [size / scale for _, _, ops in passes for size in ops]

    if report["default_timeline"] != report["timeline"]:
        default = curve(report["default_timeline"])
        axes.plot(*default, color="#999999", linewidth=1, label="default plan")
    times, memory = curve(report["timeline"])
    axes.fill_between(times, memory, color=OURS, alpha=0.15, linewidth=0)
    axes.plot(times, memory, color=OURS, linewidth=1, label="this plan")
    if memory:
        peak, top = report["at_peak"], memory.index(max(memory))
        where = printable(" in ".join(filter(None, (peak["op"], peak["module"]))))
        label = f"peak {size_text(report['plan']['peak_bytes'])}: {where[-70:]}"
        axes.plot(times[top], memory[top], "v", color=STOCK, markersize=9, label=label)
    axes.axvline(1, color=CURRENT, linewidth=0.6)
    axes.set_xticks([0.5, 2], ["forward", "backward"])
    axes.tick_params(axis="x", length=0)
    axes.grid(False, axis="x")
    axes.set(xlim=(0, 3), ylim=(0, None))
    for text in figure.legend(loc="outside lower center", frameon=False).get_texts():
        text.set_parse_math(False)  # a module's name may hold dollar signs
    return figure


def step_sizes_figure(report: Report) -> Figure:
    unit, scale = unit_for(max(row["limit_bytes"] for row in report["sizes"]))
    figure, axes = _figure(
        "The step: what each device size costs", f"limit ({unit})", "%"
    )
    limits = [row["limit_bytes"] / scale for row in report["sizes"]]
    for field, color, label in (
        ("share_redone", OURS, "forward FLOPs redone"),
        ("slowdown", STOCK, "estimated slowdown"),
    ):
        shares = [100 * row[field] for row in report["sizes"]]
        axes.plot(limits, shares, "o-", color=color, label=label)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def step_memory_figure(report: Report) -> Figure:
    unit, scale = unit_for(report["measured_peak_bytes"])
    figure, axes = _figure(
        "Memory over one step", "", f"measured peak of each part ({unit})"
    )
    # Each stretch is named for the event that ended it.
    parts = {"returned": "compiled forward", "done": "compiled backward"}
    parts["retained"] = parts["done"]
    colors = {parts["returned"]: OURS, parts["done"]: STOCK, "eager code": "#999999"}
    stretches = [(size, parts.get(e, "eager code")) for size, e in report["timeline"]]
    for label, color in colors.items():
        heights = [size / scale * (part == label) for size, part in stretches]
        axes.stairs(heights, fill=True, color=color, label=label)
    kept = (report["breakdown"][name] for name in ("parameters", "optimizer_state"))
    line = {"color": CURRENT, "linewidth": 1}
    axes.axhline(sum(kept) / scale, linestyle=":", label="parameters and state", **line)
    if report["limit_bytes"] is not None:
        axes.axhline(report["limit_bytes"] / scale, label="limit", **line)
    axes.set(xticks=[], xlim=(0, max(len(stretches), 1)), ylim=(0, None))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


_KINDS = {
    "parameters": ("parameters", "#0072B2"),
    "optimizer_state": ("optimizer state", "#56B4E9"),
    "other": ("other tensors", "#999999"),
    "backward": ("gradients", "#E69F00"),
    "activations": ("activations", "#009E73"),
}
_LANES = {"to_host": "to the host", "to_device": "to the device", "compute": "compute"}


def step_time_figure(report: Report) -> Figure:
    trace, (unit, scale) = report["time_axis"], unit_for(report["measured_peak_bytes"])
    figure = Figure(figsize=(8, 5.4), dpi=110, layout="constrained")
    memory, lanes = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    times, *columns = zip(*trace["memory"])
    sizes = dict(zip(trace["kinds"], columns))
    labels, colors = zip(*_KINDS.values())
    layers = ([size / scale for size in sizes[kind]] for kind in _KINDS)
    memory.stackplot(times, *layers, labels=labels, colors=colors, step="post")
    if report["limit_bytes"] is not None:
        memory.axhline(report["limit_bytes"] / scale, color=CURRENT, label="limit")
    memory.set(title="One step", ylabel=f"on the device ({unit})")
    for row, lane in enumerate(_LANES):
        spans = [(start, end - start) for start, end in trace[lane]]
        color = CURRENT if lane == "compute" else STOCK
        lanes.broken_barh(spans, (row - 0.35, 0.7), color=color, linewidth=0)
    lanes.set_yticks(range(len(_LANES)), _LANES.values())
    lanes.set(xlabel="seconds, reckoned from the measured rates", xlim=(0, None))
    for axes in (memory, lanes):
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=6, frameon=False, fontsize="small")
    return figure


def save_plots(report: Report, report_file: Path) -> list[Path]:
    files = []
    figures = frontier_figure, timeline_figure
    if report["kind"] == "step":
        has_times = report.get("time_axis")
        figures = (
            step_sizes_figure,
            step_time_figure if has_times else step_memory_figure,
        )
    for name, draw in zip(("frontier", "memory"), figures):
        files.append(report_file.with_name(f"{report_file.stem}-{name}.png"))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            draw(report).savefig(files[-1])
    return files
