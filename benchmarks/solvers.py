"""Race the knapsack solvers, and check every answer: ``make bench``."""

import argparse
import importlib.util
import itertools
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_knapsack.target import find_target

from . import instances, solver_report
from .common import save_results, with_progress
from .instances import GRID, Instance
from .solver_worker import ON_THE_GRID, OR_TOOLS, Worker


SUITES = ("graphs", "noisy", "paper", "irreducible", "published")


@dataclass
class Job:
    instance: Instance
    solver: str

    def __str__(self) -> str:
        return f"{self.instance.suite}: {self.instance.name}: {self.solver}"


def judge(job: Job, saved: list[int]) -> dict[str, Any]:
    """The value of an answer, and whether it fits the problem that it was given."""
    instance = job.instance
    weights, capacity = instance.weights, instance.capacity
    if job.solver in ON_THE_GRID:
        weights = [round(size * GRID) for size in instance.memory]
        capacity = round(instance.max_memory * GRID)
    values = [instance.values[index] for index in saved]
    return {
        "value": math.fsum(values)
        if isinstance(instance.values[0], float)
        else sum(values),
        "fits": len(set(saved)) == len(saved)
        and sum(weights[i] for i in saved) <= capacity,
    }


def mark_optimal(results: list[dict[str, Any]], instance: Instance) -> None:
    """Compare with the published optimum, or else with the best answer that fits."""
    has_two_forms = instance.suite in ("graphs", "noisy")
    answers = [result for result in results if "value" in result]
    for result in answers:
        rivals = [
            other["value"]
            for other in answers
            if other["fits"]
            and not (
                has_two_forms
                and (other["solver"] in ON_THE_GRID)
                != (result["solver"] in ON_THE_GRID)
            )
        ]
        best = instance.optimum or max(rivals, default=0)
        slack = best * 1e-12 if isinstance(best, float) else 0
        result["optimal"] = result["fits"] and abs(result["value"] - best) <= slack


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer cases, 2 s each")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--solvers", nargs="+", metavar="NAME", help="default: all")
    parser.add_argument(
        "--graphs",
        type=Path,
        default=instances.GRAPHS,
        help="a captured graph or a memory report, or a folder of them",
    )
    parser.add_argument("--published", type=Path, help="a folder of solved instances")
    parser.add_argument("--seconds", type=float, help="the cap on time (default: 10)")
    parser.add_argument("--gib", type=float, default=4, help="the cap on memory")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> int:
    args = _arguments(argv)
    names = [
        "ours",
        "ours, 2 threads",
        "ours exact",
        "dp",
        "stock hirschberg",
        "greedy",
        "ilp",
    ]
    if find_target().version.startswith("2.9."):
        names.remove("stock hirschberg")
    if importlib.util.find_spec("ortools"):
        names += OR_TOOLS
    else:
        print('Without OR-Tools. To add it: pip install ".[ortools]"', file=sys.stderr)
    if unknown := set(args.solvers or ()) - set(names):
        raise SystemExit(f"unknown solver {unknown.pop()!r}; there are {names}")
    cases = itertools.chain(
        instances.real_graphs(args.graphs, args.quick),
        instances.paper_scale(args.quick),
        instances.irreducible(args.quick),
        instances.published(args.published) if args.published else (),
    )
    jobs = [
        Job(instance, name)
        for instance in cases
        for name in args.solvers or names
        # In whole units, the grid and the exact form are one problem.
        if instance.suite in args.suites
        and (name != "ours exact" or instance.suite in ("graphs", "noisy"))
        and (name != "ours, 2 threads" or instance.suite == "irreducible")
    ]
    seconds = args.seconds or (2 if args.quick else 10)
    workers = {name: Worker(name, seconds, int(args.gib * 2**30)) for name in names}
    results = []
    for instance, group in itertools.groupby(with_progress(jobs), lambda j: j.instance):
        batch = []
        for job in group:
            if instance.suite == "irreducible" or "uncorrelated" in instance.name:
                workers[job.solver].stop()  # a used heap would hide part of the peak
            result = workers[job.solver].run(instance)
            if "saved" in result:
                result.update(judge(job, result.pop("saved")))
            labels = {
                "suite": instance.suite,
                "case": instance.name,
                "solver": job.solver,
            }
            sizes = {"n": len(instance.weights), "capacity": instance.capacity}
            batch.append({**labels, **sizes, **result})
        mark_optimal(batch, instance)
        results += batch
        save_results(args.out, "solvers", results)
    for worker in workers.values():
        worker.stop()
    solver_report.write(results, args.out)
    wrong = [r for r in results if "ours" in r["solver"] and r.get("optimal") is False]
    for result in wrong:
        print(f"WRONG: {result}")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
