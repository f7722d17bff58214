"""``explain`` and ``show``: run a training script, and present its reports."""

import importlib.util
import io
import signal
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from .errors import KnapsackError
from .launch import run_and_wait
from .report import load_report, Report
from .report_text import render


def _present_one(file: Path, report: Report) -> None:
    try:
        print(f"\n{render(report)}\n\nReport: {file}")
        if importlib.util.find_spec("matplotlib") is None:
            print("For pictures: `pip install matplotlib`, then `torch-knapsack show`.")
            return
        from .report_plots import save_plots

        names = [picture.name for picture in save_plots(report, file)]
        print(f"Pictures beside it: {', '.join(names)}")
    except (LookupError, TypeError, ValueError) as error:
        raise KnapsackError(f"{file} is a damaged memory report: {error!r}") from error


def _present(files: Iterable[Path]) -> bool:
    """Print every training report; False if there is none."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    reports = [(file, load_report(file)) for file in files]
    reports.sort(key=lambda pair: (pair[1]["rank"], pair[1]["created"]))
    training = [pair for pair in reports if pair[1]["kind"] == "training"]
    shown: list[Report] = []
    for file, report in training:
        twins = [
            other["rank"]
            for other in shown
            if other["rank"] != report["rank"]
            and all(other.get(key) == report.get(key) for key in ("graph", "tensors"))
        ]
        if twins:
            name = f"Graph {report['graph']}, rank {report['rank']}"
            print(f"\n== {name}: the same plan as rank {twins[0]}. Report: {file}")
        else:
            shown.append(report)
            _present_one(file, report)
    if len({report["graph"] for report in shown}) > 1:
        print(
            "\nSeveral graphs were compiled, and a limit applies to each on its own."
            "\nIf they belong to one step, fullgraph=True points out the graph breaks."
        )
    if reports and not training:
        print(
            f"torch-knapsack: {len(reports)} graph(s) compiled, but none has a "
            "backward pass, so nothing is saved. Run a step with gradients enabled."
        )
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
            "graphs\nadd to its peak; torch.compile(fullgraph=True) points them out."
            "\nA nested_compile_region is also a graph of its own, and comes first."
        )
    elif not compiled:
        print(
            "torch-knapsack: the command compiled nothing, so there is nothing to "
            "report. Wrap the model in torch.compile (with any backend but 'eager') "
            "and run a step. A script that sets activation_memory_report_dir itself "
            "keeps its reports there: see `torch-knapsack show`."
        )
    return exit_status
