"""The table and the plot of the step-time benchmark."""

import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .common import machine, markdown_table, ratio_text
from .peak_report import STYLES


# One model's results, by policy.
Run = dict[str, dict[str, Any]]
RIVALS = {
    "checkpoint": "every block checkpointed",
    "selective": "selective: matmuls saved",
    "stock": "stock's lowest budget",
}


def _row(run: Run) -> list[str]:
    columns = [run.get(f"at {rival}") for rival in RIVALS]
    ours = list(filter(None, columns))
    slowdowns = (
        f"{r['estimated_slowdown']:.0%} / "
        + " / ".join(
            f"{r[key][0] - 1:.0%}" for key in r if key.endswith("over_default")
        )
        for r in ours
    )
    return [
        run["default"]["model"],
        *(ratio_text(result["over_rival"]) if result else "" for result in columns),
        ", ".join(slowdowns),
        f"{max(r['peak'] / r['activation_memory_peak_limit'] for r in ours):.3f}",
    ]


def _draw(axes: Any, run: Run) -> None:
    def plot(policies: list[str], **style: Any) -> None:
        points = sorted(
            (run[p]["peak"] / 2**20, *run[p]["over_default"]) for p in policies
        )
        peaks, medians, lows, highs = zip(*points)
        axes.plot(peaks, medians, **style)
        axes.vlines(peaks, lows, highs, color=style["color"], alpha=0.4)

    rivals = {rival: label for rival, label in RIVALS.items() if rival in run}
    plot(["default", *(f"at {rival}" for rival in rivals)], **STYLES["peak"])
    for rival, label in rivals.items():
        plot([rival], **{**STYLES[rival], "label": label, "linestyle": ""})
    axes.set(title=run["default"]["model"], xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def write(folder: Path, backend: str) -> None:
    runs = [
        {
            result["policy"]: result
            for result in json.loads(file.read_bytes())["results"]
        }
        for file in sorted(folder.glob(f"time-{backend}-*.json"))
    ]
    ratios = (
        [run[f"at {rival}"]["over_rival"][0] for run in runs if rival in run]
        for rival in RIVALS
    )
    means = [
        f"{statistics.geometric_mean(column):.2f}" if column else ""
        for column in ratios
    ]
    header = ["Model", *(f"× {rival}" for rival in RIVALS)]
    header += [
        "Slowdowns, estimated / measured / with freed memory kept",
        "Peak / limit",
    ]
    table = markdown_table(
        header, [*map(_row, runs), ["Geometric mean", *means, "", ""]]
    )
    rows, columns = -(-len(runs) // 3), min(len(runs), 3)
    figure = Figure(figsize=(10, 0.8 + 2.6 * rows), dpi=100, layout="constrained")
    for number, run in enumerate(runs, 1):
        _draw(figure.add_subplot(rows, columns, number), run)
    handles = max((axes.get_lines() for axes in figure.axes), key=len)
    figure.legend(handles=handles, loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel(f"measured peak of one step under {backend} (MiB)")
    figure.supylabel("step time / the default plan's")
    figure.savefig(folder / f"time-{backend}.png")
    print(f"{machine()}, one thread.\n\n{table}\nThe JSON and the plot are in {folder}")
