"""``explain`` and ``show``: run a training script, and present its reports."""

import importlib.util
import io
import signal
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from .errors import KnapsackError
from .launch import run_and_wait
from .report import load_report, printable, Report
from .report_text import render, render_step


def _present_one(file: Path, report: Report) -> None:
    try:
        text = render_step(report) if report["kind"] == "step" else render(report)
        print(f"\n{text}\n\nReport: {file}")
        if importlib.util.find_spec("matplotlib") is None:
            print("For pictures: `pip install matplotlib`, then `torch-knapsack show`.")
            return
        from .report_plots import save_plots

        names = [picture.name for picture in save_plots(report, file)]
        print(f"Pictures beside it: {', '.join(names)}")
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        raise KnapsackError(f"{file} is a damaged memory report: {error!r}") from error


def _worth_showing(reports: list[tuple[Path, Report]]) -> list[tuple[Path, Report]]:
    """The last report of each rank's step, and then the last of each graph."""
    steps = {
        report["rank"]: (f, report) for f, report in reports if report["kind"] == "step"
    }
    graphs = {
        (report["rank"], str(report.get("step_graph") or file)): (file, report)
        for file, report in reports
        if report["kind"] == "training"
    }
    return [*steps.values(), *graphs.values()]


def _present(files: Iterable[Path]) -> bool:
    """Print every report that can be read; False if there is none.

    Raises:
        KnapsackError: Naming those that could not be read, once the rest are shown.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    reports, failures = [], []
    for file in sorted(files):
        try:
            reports.append((file, load_report(file)))
        except (KnapsackError, OSError) as error:
            failures.append(str(error))
    reports.sort(key=lambda pair: (pair[1]["rank"], pair[1]["created"]))
    shown: list[Report] = []
    for file, report in _worth_showing(reports):
        twins = [
            other["rank"]
            for other in shown
            if other["rank"] != report["rank"]
            and all(
                other.get(k) == report.get(k) for k in ("graph", "tensors", "graphs")
            )
        ]
        if twins:
            name = (
                f"Graph {report['graph']}"
                if report["kind"] == "training"
                else "The step"
            )
            name = f"{printable(name)}, rank {report['rank']}"
            print(f"\n== {name}: the same plan as rank {twins[0]}. Report: {file}")
            continue
        shown.append(report)
        try:
            _present_one(file, report)
        except KnapsackError as error:
            failures.append(str(error))
    kinds = {report["kind"] for report in shown}
    if len({report["graph"] for report in shown}) > 1 and "step" not in kinds:
        print(
            "\nSeveral graphs were compiled, and those limits apply to each on its own."
            "\nIf they belong to one step, `torch-knapsack run --limit` covers it all."
        )
    if reports and not shown:
        print(
            f"torch-knapsack: {len(reports)} graph(s) compiled, but none has a "
            "backward pass, so nothing is saved. Run a step with gradients enabled."
        )
    if failures:
        raise KnapsackError("\n".join(failures))
    return bool(reports)


def show(paths: Sequence[Path]) -> int:
    files = [f for p in paths for f in (p.glob("graph*.json") if p.is_dir() else [p])]
    if not _present(files):
        raise KnapsackError(f"no reports in {', '.join(map(str, paths))}")
    return 0


def explain(command: Sequence[str], folder: Path, plan_only: bool) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    earlier = set(folder.glob("graph*.json"))
    status = run_and_wait(
        command,
        {
            "PARTITIONER_MEMORY_REPORT_STEP": str(int(not plan_only)),
            "PARTITIONER_MEMORY_REPORT_DIR": str(folder.resolve()),
            "PARTITIONER_MEMORY_EXIT_AFTER_REPORT": str(int(plan_only)),
        },
    )
    exit_status = status if status >= 0 else 128 - status
    try:
        compiled = _present(set(folder.glob("graph*.json")) - earlier)
    except (KnapsackError, OSError) as error:
        raise KnapsackError(str(error), exit_status or 1) from error
    if status != 0:
        how = f"exited with status {status}"
        if status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        when = (
            "; its reports so far are kept"
            if compiled
            else " before any graph was planned"
        )
        print(f"torch-knapsack: the command {how}{when}.")
    elif compiled and plan_only:
        print(
            "\nOnly the first graph is planned. If the step has graph breaks, later "
            "graphs\nadd to its peak; `explain --limit SIZE` measures the whole step."
            "\nA nested_compile_region is also a graph of its own, and comes first."
        )
    elif not compiled:
        print(
            "torch-knapsack: the command "
            + (
                "compiled nothing, and --plan-only plans a compiled graph. Pass "
                "--compile aot_eager, or wrap the model in torch.compile"
                if plan_only
                else "trained nothing, so there is nothing to report. Run a step"
            )
            + ". A script that sets activation_memory_report_dir itself keeps its "
            "reports there: see `torch-knapsack show`."
        )
    return exit_status
