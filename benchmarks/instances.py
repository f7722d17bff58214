"""The inputs of the solver benchmark. docs/benchmarks.md says how each is drawn."""

import itertools
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


GRAPHS = Path(__file__).with_name("graphs")
BUDGETS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5)
GRID = 10_000


@dataclass(frozen=True)
class Instance:
    """One problem: as the partitioner poses it, and in whole units."""

    suite: str
    name: str
    memory: list[float]
    max_memory: float
    weights: list[int]
    capacity: int
    values: list[Any]
    optimum: int | None = None


def from_integers(
    suite: str,
    name: str,
    weights: list[int],
    values: list[int],
    capacity: int,
    optimum: int | None = None,
) -> Instance:
    """One unit is one cell of the dp solvers' grid, so all solve the same problem."""
    memory = [weight / GRID for weight in weights]
    return Instance(
        suite, name, memory, capacity / GRID, weights, capacity, values, optimum
    )


def _read(file: Path, keys: set[str]) -> dict[str, Any]:
    try:
        data = json.loads(file.read_bytes())
        data = data.get("knapsack") or data  # a memory report holds an instance
        missing = keys - data.keys()
    except (OSError, ValueError, AttributeError) as error:
        raise SystemExit(f"cannot read {file}: {error}") from error
    if missing:
        raise SystemExit(f"{file} is not an instance: no {', '.join(sorted(missing))}")
    return data


def _files(path: Path) -> list[Path]:
    files = sorted(path.glob("*.json")) if path.is_dir() else [path]
    if not files:
        raise SystemExit(f"{path} holds no .json files")
    return files


def _as_if_profiled(graph: dict[str, Any], spread: float) -> list[float]:
    """Milliseconds: 100 TFLOP/s, 1 TB/s and a 5 us launch, with log-normal noise."""
    rng = random.Random(len(graph["runtime"]))
    return [
        (flops / 1e11 + size / 1e9 + 0.005) * rng.lognormvariate(0, spread)
        for flops, size in zip(graph["runtime"], graph["bytes"])
    ]


def real_graphs(path: Path, quick: bool) -> Iterator[Instance]:
    for file in _files(path):
        graph = _read(file, {"memory", "runtime", "bytes"})
        whole = round(max(graph["bytes"]) / max(graph["memory"]))
        budgets = list(BUDGETS[1::3] if quick else BUDGETS)
        if graph.get("max_memory") is not None:
            budgets = [graph["max_memory"]]
        for suite, values in (
            ("graphs", graph["runtime"]),
            ("noisy", _as_if_profiled(graph, 0.1)),
        ):
            for budget in budgets:
                yield Instance(
                    suite,
                    f"{file.stem} at {budget:g}",
                    graph["memory"],
                    budget,
                    graph["bytes"],
                    int(budget * whole),
                    values,
                )


_VALUES: dict[str, Callable[[random.Random, int, int], int]] = {
    "uncorrelated": lambda rng, weight, top: rng.randint(1, top),
    "weakly correlated": lambda rng, weight, top: max(
        weight + rng.randint(-top // 10, top // 10), 1
    ),
    "strongly correlated": lambda rng, weight, top: weight + top // 10,
    "inversely correlated": lambda rng, weight, top: max(weight - top // 10, 1),
    "subset sum": lambda rng, weight, top: weight,
}
_PAPER_SIZES = {10: 1.4e8, 50: 2.0e8, 100: 3.8e8, 500: 3.8e8, 2000: 3.8e8, 20000: 3.8e8}


def paper_scale(quick: bool) -> Iterator[Instance]:
    for kind, value_of in list(_VALUES.items())[: 1 if quick else None]:
        for count in (100, 2000) if quick else _PAPER_SIZES:
            rng, capacity = random.Random(count), int(_PAPER_SIZES[count])
            top = 4 * capacity // count  # so that about half of the weight fits
            weights = [rng.randint(1, top) for _ in range(count)]
            values = [value_of(rng, weight, top) for weight in weights]
            yield from_integers(
                "paper", f"{kind}, n={count}", weights, values, capacity
            )


def irreducible(quick: bool) -> Iterator[Instance]:
    """Inputs that cannot fill the capacity, so no bound prunes or fixes.

    The weights are distinct, and multiples of 3 but for one, which is 1 more. The
    capacity is 2 more than a multiple of 3. The values are almost, but not quite, in
    proportion to the weights: a true subset sum would take the faster row of bits.
    With more noise in them, they need wider cells.
    """
    capacity = 2_000_000
    counts = (50, 200) if quick else (50, 100, 200, 400, 800)
    for noise, count in itertools.product((1,) if quick else (1, 1000), counts):
        rng = random.Random(count)
        thirds = rng.sample(range(1, 4 * capacity // 3 // count), count)
        weights = [3 * third + (index == 0) for index, third in enumerate(thirds)]
        values = [4096 * weight + rng.randint(0, noise) for weight in weights]
        name = f"noise {noise}, n={count}"
        yield from_integers("irreducible", name, weights, values, capacity)


def published(path: Path) -> Iterator[Instance]:
    for file in _files(path):
        keys = ("weights", "values", "capacity", "optimum")
        data = _read(file, set(keys))
        yield from_integers("published", file.stem, *(data[key] for key in keys))
