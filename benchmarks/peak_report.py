"""Tables and plots of the peak benchmark's results."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .common import machine, markdown_table


Result = dict[str, Any]
# Recomputing in fused kernels changes float32 rounding; a wrong mask gives about 0.5.
GRADIENT_TOLERANCE = 1e-2
STYLES: dict[str, dict[str, Any]] = {
    "peak": {"label": "peak planner", "color": "#0072B2", "marker": "o", "ms": 4},
    "stock": {"label": "stock dp, over budgets", "color": "#D55E00", "marker": "s"},
    "checkpoint": {
        "label": "every block checkpointed",
        "color": "#222222",
        "marker": "^",
    },
    "selective": {
        "label": "selective: matmuls saved",
        "color": "#009E73",
        "marker": "D",
    },
}


def _of(results: list[Result], *policies: str) -> list[Result]:
    return [result for result in results if result["policy"] in policies]


def _row(results: list[Result]) -> list[str]:
    default, (eager,) = results[0], _of(results, "eager checkpoint")
    planned = _of(results, "peak", "limit")
    lowest = min(planned, key=lambda result: result["limit"])
    # Each step down in the limit, against the lowest peak at any higher limit.
    rise = max(
        low["peak"] / high["peak"]
        for low in planned
        for high in (*planned, default)
        if low["limit"] <= high.get("limit", 0)
        or (high is default and low["limit"] < default["peak"])
    )
    stock = {result["budget"]: result for result in _of(results, "stock")}
    pairs = [(stock[r["budget"]], r) for r in _of(results, "limit")]
    more = [f"{s['budget']:g}" for s, r in pairs if r["redone"] > s["redone"]]
    low = [
        r["redone"] / s["redone"]
        for s, r in pairs
        if 0.05 <= s["budget"] <= 0.3 and s["redone"]
    ]
    accuracy = [result["peak"] / result["estimate"] for result in planned]
    return [
        default["model"],
        f"{default['peak'] / 2**20:.0f}",
        f"{min(result['peak'] for result in stock.values()) / 2**20:.0f}",
        f"{lowest['peak'] / 2**20:.1f}",
        f"{lowest['peak'] / eager['peak']:.2f}",
        f"{lowest['seconds'] / default['seconds']:.2f}",
        f"{max(result['peak'] / result['limit'] for result in planned):.3f}",
        f"{min(accuracy):.2f} to {max(accuracy):.2f}",
        f"{rise - 1:.1%}",
        ", ".join(more) or "none",
        f"{max(low):.2f}" if low else "",
        f"{max(result['gradient_error'] for result in planned):.0e}",
    ]


HEADER = [
    *("Model", "Default MiB", "Stock's lowest", "Our lowest", "× eager checkpointing"),
    *("× default step time", "Peak / limit", "Peak / estimate", "Worst rise"),
    *("Redoes more at", "Redone / stock's", "Gradient error"),
]


def _draw(axes: Any, results: list[Result]) -> None:
    for policy, style in STYLES.items():
        ours = policy == "peak"
        points = (
            _of(results, "peak", "limit") + results[:1]
            if ours
            else _of(results, policy)
        )
        points.sort(key=lambda result: result["peak"])
        peaks = [result["peak"] / 2**20 for result in points]
        shares = [result["redone"] * 100 for result in points]
        axes.plot(peaks, shares, linestyle="-" if ours else "", **style)
    axes.set(title=results[0]["model"], xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _plot(runs: list[list[Result]], backend: str, file: Path) -> None:
    figure = Figure(
        figsize=(10, 0.8 + 2.6 * -(-len(runs) // 3)), dpi=100, layout="constrained"
    )
    columns = min(len(runs), 3)
    for number, results in enumerate(runs, 1):
        _draw(figure.add_subplot(-(-len(runs) // columns), columns, number), results)
    handles = figure.axes[0].get_lines()
    figure.legend(handles=handles, loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel(f"measured peak of one step under {backend} (MiB)")
    figure.supylabel("forward FLOPs redone (%)")
    figure.savefig(file)


def write(folder: Path) -> int:
    """Report on every run in ``folder``; 1 if any policy had wrong gradients."""
    sections, wrong = [f"{machine()}, one thread.\n"], []
    for backend in ("aot_eager", "inductor"):
        files = sorted(folder.glob(f"peak-{backend}-*.json"))
        runs = [json.loads(file.read_bytes())["results"] for file in files]
        if runs := [results for results in runs if _of(results, "peak")]:
            table = markdown_table(HEADER, list(map(_row, runs)))
            sections.append(f"## {backend}\n\n{table}")
            _plot(runs, backend, folder / f"peak-{backend}.png")
        wrong += [
            result
            for results in runs
            for result in _of(results, "stock", "peak", "limit")
            if not result["gradient_error"] <= GRADIENT_TOLERANCE
        ]
    text = "\n".join([*sections, *(f"WRONG GRADIENTS: {result}" for result in wrong)])
    (folder / "peak.md").write_text(text, encoding="utf-8")
    print(f"{text}\nTables, JSON and plots are in {folder}")
    return int(bool(wrong))
