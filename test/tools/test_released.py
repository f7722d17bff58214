"""What was written against a released version, or stored by one, keeps working."""

import importlib
import inspect
import io
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from torch._functorch import config

import torch_knapsack
from torch_knapsack import cli


ROOT = Path(__file__).parents[2]
RELEASES = ["151827a"]
PACKAGE = "torch._functorch._activation_checkpointing"


def test_functions_and_classes():
    knapsack = importlib.import_module(f"{PACKAGE}.knapsack")
    for function, names in (
        (knapsack.solve_knapsack, "weights values capacity memory_limit"),
        (
            knapsack.dp_knapsack_sliding_hirschberg,
            "memory runtime max_memory memory_limit",
        ),
    ):
        assert list(inspect.signature(function).parameters)[:4] == names.split()
    assert knapsack.solve_knapsack([2, 3, 4], [3, 4, 5], 5) == [0, 1]
    error = importlib.import_module(f"{PACKAGE}.peak_planner").PeakLimitError(
        2048, 4096
    )
    assert isinstance(error, RuntimeError) and "(4096 bytes), gradients" in str(error)
    assert issubclass(torch_knapsack.KnapsackError, RuntimeError)
    assert callable(torch_knapsack.activate)


def test_flags():
    defaults = {
        "activation_memory_budget_solver": "dp",
        "activation_memory_peak_limit": None,
        "activation_memory_report_dir": None,
        "activation_memory_exit_after_report": False,
    }
    assert {name: getattr(config, name) for name in defaults} == defaults
    solvers = importlib.import_module(f"{PACKAGE}.settings").SOLVERS
    assert {"dp_knapsack_sliding_hirschberg", "exact", "peak"} <= set(solvers)


@pytest.mark.parametrize(
    "line",
    [
        *("apply x", "revert x", "status", "demo", "show a b", "run -- python x"),
        *("export x --torch 2.9", "explain --out x --plan-only -- python x"),
    ],
)
def test_commands(line):
    assert cli._parser().parse_args(line.split()).action == line.split()[0]


def test_folders_of_mail_patches():
    for name in ("torch-2.9", "torch-2.10-2.16"):
        assert list((ROOT / "patches" / name).glob("*-hirschberg-solver.patch"))


def everything_in(tree):
    return {p: p.is_file() and p.read_bytes() for p in tree.rglob("*")}


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("then", ["revert", "apply"])
def test_a_tree_that_a_release_patched(tree, tmp_path, plain_env, release, then):
    command = ["git", "archive", release, "tools", "patches"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / release, filter="data")
    wanted = {"revert": everything_in(tree)}
    assert cli.main(["apply", str(tree)]) == 0
    wanted["apply"] = everything_in(tree)
    assert cli.main(["revert", str(tree)]) == 0

    command = [sys.executable, "-m", "torch_knapsack", "apply", tree]
    subprocess.run(command, cwd=tmp_path / release / "tools", env=plain_env, check=True)
    assert everything_in(tree) not in wanted.values()
    assert cli.main([then, str(tree)]) == 0
    assert everything_in(tree) == wanted[then]
