"""Tables and plots of the solver benchmark's results."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .common import machine, markdown_table
from .solver_worker import ON_THE_GRID


Result = dict[str, Any]
# By solver, then by case.
Suite = dict[str, dict[str, Result]]


def _suite(results: list[Result], name: str) -> Suite:
    suite: Suite = {}
    for result in results:
        if result["suite"] == name:
            suite.setdefault(result["solver"], {})[result["case"]] = result
    return suite


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _summary(suite: Suite) -> str:
    rows = []
    for solver, cases in suite.items():
        done = {case: r for case, r in cases.items() if "seconds" in r}
        on_grid = solver in ON_THE_GRID or "ours exact" not in suite
        ours = suite.get("ours" if on_grid else "ours exact", {})
        ratios = [
            result["seconds"] / ours[case]["seconds"]
            for case, result in done.items()
            if "seconds" in ours.get(case, {})
        ]
        times = [result["seconds"] for result in done.values()]
        rows.append(
            [
                solver,
                f"{len(done)} of {len(cases)}",
                str(sum(result["optimal"] for result in done.values())),
                str(sum(not result["fits"] for result in done.values())),
                _duration(statistics.geometric_mean(times)) if times else "",
                f"{statistics.geometric_mean(ratios):.3g}" if ratios else "",
                f"{min(ratios):.3g}" if ratios else "",
            ]
        )
    header = [
        "Solver",
        "Finished",
        "Optimal",
        "Over budget",
        "Time",
        "× ours",
        "Least ×",
    ]
    return markdown_table(header, rows)


def _cell(result: Result) -> str:
    if "failure" in result:
        failure = result["failure"]
        return f"out of {failure}" if failure in ("time", "memory") else "error"
    note = "" if result["optimal"] else " (short)" if result["fits"] else " (over)"
    return (
        f"{_duration(result['seconds'])}, {result['extra_bytes'] / 2**20:.1f} MiB{note}"
    )


def _by_case(suite: Suite) -> str:
    cases = next(iter(suite.values()))
    rows = [[case, *(_cell(suite[solver][case]) for solver in suite)] for case in cases]
    return markdown_table(["Case", *suite], rows)


def _plot(suite: Suite, title: str, keep: Callable[[str], bool], file: Path) -> None:
    figure = Figure(figsize=(9, 4), dpi=110, layout="constrained")
    figure.suptitle(f"{title} (a line ends where its solver hit a cap)")
    time_axes, memory_axes = figure.subplots(1, 2)
    for solver, cases in suite.items():
        done = [r for case, r in cases.items() if keep(case) and "seconds" in r]
        if done and solver != "greedy":
            counts = [result["n"] for result in done]
            time_axes.loglog(counts, [r["seconds"] for r in done], "o-", label=solver)
            sizes = [max(result["extra_bytes"] / 2**20, 0.1) for result in done]
            memory_axes.loglog(counts, sizes, "o-")
    ticks = sorted({r["n"] for rs in suite.values() for c, r in rs.items() if keep(c)})
    for axes in (time_axes, memory_axes):
        axes.set_xticks(ticks, list(map(str, ticks)))
        axes.set_xticks([], minor=True)
    time_axes.set(xlabel="items (n)", ylabel="seconds")
    memory_axes.set(xlabel="items (n)", ylabel="MiB above the idle process")
    figure.legend(loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(file)


def write(results: list[Result], folder: Path) -> None:
    sections = [f"{machine()}, one thread.\n"]
    for name, title, table in (
        ("graphs", "Real graphs", _summary),
        ("noisy", "Real graphs with noisy runtimes", _summary),
        ("paper", "The paper's scale", _by_case),
        ("irreducible", "No reduction applies", _by_case),
        ("published", "Published instances", _summary),
    ):
        if suite := _suite(results, name):
            sections.append(f"## {title}\n\n{table(suite)}")
            if name == "paper":
                title += ", uncorrelated"
                _plot(suite, title, lambda c: "uncorrelated" in c, folder / "paper.png")
            elif name == "irreducible":
                _plot(
                    suite, title, lambda c: "noise 1," in c, folder / "irreducible.png"
                )
    text = "\n".join(sections)
    (folder / "solvers.md").write_text(text, encoding="utf-8")
    print(f"{text}\nTables, JSON and plots are in {folder}")
