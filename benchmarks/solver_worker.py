"""Time one solver in a child process, under caps on time and memory."""

import functools
import gc
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from .instances import from_integers, Instance, irreducible


# Solvers that are given sizes on the grid of 1/10,000 rather than in whole units.
ON_THE_GRID = ("ours", "ours, 2 threads", "dp", "stock hirschberg")
OR_TOOLS = {
    "or-tools b&b": "KNAPSACK_MULTIDIMENSION_BRANCH_AND_BOUND_SOLVER",
    "or-tools d&c": "KNAPSACK_DIVIDE_AND_CONQUER_SOLVER",
}
Solver = Callable[[Instance], list[int]]


def _or_tools(name: str) -> Solver:
    from ortools.algorithms.python import knapsack_solver

    def solve(instance: Instance) -> list[int]:
        kind = getattr(knapsack_solver.SolverType, OR_TOOLS[name])
        solver = knapsack_solver.KnapsackSolver(kind, name)
        values = instance.values
        if isinstance(values[0], float):  # it takes integers alone
            values = [round(value * 1e9) for value in values]
        solver.init(values, [instance.weights], [instance.capacity])
        solver.solve()
        return [i for i in range(len(values)) if solver.best_solution_contains(i)]

    return solve


def _load(name: str) -> Solver:
    if name in OR_TOOLS:
        return _or_tools(name)
    if is_ours := name.startswith("ours"):
        import torch_knapsack

        torch_knapsack.activate()
    import torch
    from torch._functorch._activation_checkpointing import knapsack

    torch.set_num_threads(2 if name == "ours, 2 threads" else 1)
    if name == "ours exact":
        return lambda i: knapsack.solve_knapsack(i.weights, i.values, i.capacity)
    if not is_ours and hasattr(knapsack, "solve_knapsack"):
        raise RuntimeError("the peers need an unpatched torch: torch-knapsack revert")
    hirschberg = is_ours or name == "stock hirschberg"
    solver = getattr(
        knapsack, "dp_knapsack_sliding_hirschberg" if hirschberg else f"{name}_knapsack"
    )
    return lambda i: solver(i.memory, i.values, i.max_memory)[1]


def _high_water_mark() -> int:
    """The peak resident size since the last call, where Linux keeps one; else 0."""
    try:
        status = Path("/proc/self/status").read_text()
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return 0
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def _measure(solve: Solver, instance: Instance, pipe: Connection) -> None:
    gc.collect()
    _high_water_mark()
    idle = psutil.Process().memory_info().rss
    pipe.send(idle)
    times: list[float] = []
    peak = 0
    while len(times) < 15 and sum(times) < 0.4:
        start = time.perf_counter()
        saved = solve(instance)
        times.append(time.perf_counter() - start)
        peak = peak or _high_water_mark()
    pipe.send({"seconds": min(times), "peak": peak, "saved": list(map(int, saved))})


def _serve(name: str, pipe: Connection) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # HiGHS prints
    try:
        solve = _load(name)
        # Lazy imports and first-use set-up belong to the idle process.
        small = next(irreducible(quick=True))
        weights = [weight // 300 * 3 + 3 for weight in small.weights[:16]]
        solve(from_integers("", "", weights, [w + w % 2 for w in weights], 5000))
        pipe.send(None)
        while True:
            _measure(solve, pipe.recv(), pipe)
    except EOFError:
        pass
    except Exception as error:
        out_of_memory = isinstance(error, MemoryError) or "allocate" in str(error)
        pipe.send({"failure": "memory" if out_of_memory else repr(error)})


class Worker:
    """A child that runs one solver. It is replaced whenever it fails or is killed."""

    def __init__(self, name: str, seconds: float, memory: int) -> None:
        self.name, self.seconds, self.memory = name, seconds, memory

    @functools.cached_property
    def _child(self) -> tuple[Any, Connection]:
        context = multiprocessing.get_context("spawn")
        pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(self.name, theirs), daemon=True)
        process.start()
        theirs.close()
        if (problem := pipe.recv()) is not None:
            raise SystemExit(f"cannot run {self.name}: {problem['failure']}")
        return process, pipe

    def stop(self) -> None:
        if child := self.__dict__.pop("_child", None):
            child[0].kill()
            child[0].join()

    def run(self, instance: Instance) -> dict[str, Any]:
        """``seconds``, ``extra_bytes`` and ``saved``, or else ``failure``."""
        process, pipe = self._child
        pipe.send(instance)
        idle = peak = pipe.recv()
        deadline, watched = time.monotonic() + self.seconds, psutil.Process(process.pid)
        while not pipe.poll(0.02):
            peak = max(peak, watched.memory_info().rss)
            if peak - idle > self.memory or time.monotonic() > deadline:
                self.stop()
                return {"failure": "memory" if peak - idle > self.memory else "time"}
        try:
            result = pipe.recv()
        except EOFError:
            result = {"failure": "crash"}
        if "failure" in result:
            self.stop()
        else:
            result["extra_bytes"] = max(result.pop("peak"), peak) - idle
        return result
