"""What was written against a released version, or stored by one, keeps working."""

import importlib
import inspect
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
import textwrap
from pathlib import Path

import pytest
from torch._functorch import config

import torch_knapsack
from torch_knapsack import cli


ROOT = Path(__file__).parents[2]
RELEASES = ["151827a", "8f3c226", "46adebd"]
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


def test_where_the_limits_names_are_imported_from():
    def name(module, attribute):
        return getattr(importlib.import_module(f"{PACKAGE}.{module}"), attribute)

    error = name("peak_limit", "PeakLimitError")
    assert name("peak_planner", "PeakLimitError") is error
    refusal = name("step_limit", "StepLimitError")(2048, 4096)
    assert isinstance(refusal, error) and (refusal.limit, refusal.lowest) == (
        2048,
        4096,
    )
    assert name("step_limit", "end_step")() is None
    with pytest.raises(name("knapsack_internals.limits", "WorkLimitError")):
        weights = [3**n % 1009 * 2 + 2**20 for n in range(300)]
        values = [weight + 999 for weight in weights]
        name("knapsack", "solve_knapsack")(
            weights, values, 99 * 2**20 + 1, work_limit=1
        )


def test_flags():
    defaults = {
        "activation_memory_budget_solver": "dp",
        "activation_memory_peak_limit": None,
        "activation_memory_report_dir": None,
        "activation_memory_exit_after_report": False,
        "activation_memory_report_step": False,
        "activation_memory_slicing": True,
        "step_memory_limit": None,
        "step_memory_max_slowdown": None,
        "step_memory_offload": True,
        "step_memory_reserve": None,
    }
    assert {name: getattr(config, name) for name in defaults} == defaults
    solvers = importlib.import_module(f"{PACKAGE}.settings").SOLVERS
    assert {"dp_knapsack_sliding_hirschberg", "exact", "peak"} <= set(solvers)


@pytest.mark.parametrize(
    "line",
    [
        *("apply x", "revert x", "status", "demo", "show a b", "run -- python x"),
        *("export x --torch 2.9", "explain --out x --plan-only -- python x"),
        *("run --limit 1GiB -- python x", "explain --limit 90% -- python x"),
    ],
)
def test_commands(line):
    assert cli._parser().parse_args(line.split()).action == line.split()[0]


def test_folders_of_mail_patches():
    for name in ("torch-2.9", "torch-2.10-2.16"):
        assert list((ROOT / "patches" / name).glob("*-hirschberg-solver.patch"))


@pytest.mark.parametrize(
    "file, line",
    [
        ("report_v1.json", "Default plan"),
        ("step_report_v1.json", "Measured peak"),
        ("step_report_46adebd.json", "parking optimizer state"),
    ],
)
def test_a_report_that_a_release_wrote(tmp_path, capsys, file, line):
    copy = shutil.copy(Path(__file__).with_name(file), tmp_path)
    assert cli.main(["show", copy]) == 0
    assert line in capsys.readouterr().out


# What the docs of 46adebd show, in one program.
PROGRAM = """
import torch_knapsack
torch_knapsack.activate(limit="auto", compile="aot_eager")
import torch
from torch._functorch import config
from torch._functorch._activation_checkpointing.step_limit import (
    end_step, StepLimitError
)

def train(model, optimizer, steps=3):
    for _ in range(steps):
        model(torch.ones(2048, 64)).square().mean().backward()
        optimizer.step() if optimizer else end_step()
    return "trained"

blocks = (torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()) for _ in "abc")
model = torch.nn.Sequential(*blocks)
print(train(model, None))
config.step_memory_limit, config.step_memory_reserve = "0.5MiB", 0.1
config.step_memory_offload = False
try:
    train(model, torch.optim.AdamW(model.parameters()))
except StepLimitError as error:
    is_oom = isinstance(error, torch.OutOfMemoryError)
    print(error.limit, error.lowest > error.limit, is_oom)
    config.step_memory_limit = error.lowest
model.zero_grad()
print(train(model, torch.optim.AdamW(model.parameters())))
"""


def test_a_program_that_follows_the_released_docs(plain_env):
    command = [sys.executable, "-c", PROGRAM]
    result = subprocess.run(command, env=plain_env, capture_output=True, text=True)
    assert result.stdout == "trained\n524288 True True\ntrained\n", result.stderr
    assert "planned a peak" in result.stderr


def examples_of(release):
    """The Python in its docs, but for the one that builds a model of 8B parameters."""
    command = ["git", "archive", release, "README.md", "docs"]
    if (archive := subprocess.run(command, cwd=ROOT, capture_output=True)).returncode:
        pytest.skip("needs the git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        pages = [files.extractfile(f).read() for f in files if f.name.endswith(".md")]
    blocks = re.findall(r"```python\n(.*?) *```", b"".join(pages).decode(), re.S)
    return [textwrap.dedent(block) for block in blocks if "LlamaConfig" not in block]


RUNNER = """
import json, sys
examples = json.load(sys.stdin)
exec(next(code for code in examples if "activate()" in code))
import torch
from torch._functorch import config

def gradient(run):
    run(x := torch.arange(64.0).view(8, 8).div(64).requires_grad_()).backward()
    return x.grad

def loss(x):
    return (x @ x).sin().matmul(x).cos().sum()

names = [name for name in dir(config) if "memory" in name]
for code in examples:
    with config.patch({name: getattr(config, name) for name in names}):
        exec(code, {"torch": torch})
        torch._dynamo.reset()
        got = gradient(torch.compile(loss, backend="aot_eager"))
    torch.testing.assert_close(got, gradient(loss))
    print("ok")
"""


def test_the_examples_in_each_releases_docs_run_and_then_train(plain_env):
    examples = list(dict.fromkeys(e for name in RELEASES for e in examples_of(name)))
    result = subprocess.run(
        [sys.executable, "-c", RUNNER],
        input=json.dumps(examples),
        env=plain_env,
        capture_output=True,
        text=True,
    )
    assert len(examples) > 6 and result.stdout == "ok\n" * len(examples), result.stderr


def everything_in(tree):
    return {p: p.is_file() and p.read_bytes() for p in tree.rglob("*")}


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("then", ["revert", "apply"])
def test_a_tree_that_a_release_patched(
    tree, installed, tmp_path, plain_env, release, then
):
    command = ["git", "archive", release, "tools", "patches"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path / release, filter="data")
    # 46adebd edits these files, and today's patches do not.
    (tree / "torch/autograd").mkdir(exist_ok=True)
    for path in "autograd/profiler.py", "autograd/graph.py", "_dynamo/pgo.py":
        shutil.copy(installed.root / "torch" / path, tree / "torch" / path)
    wanted = {"revert": everything_in(tree)}
    assert cli.main(["apply", str(tree)]) == 0
    wanted["apply"] = everything_in(tree)
    assert cli.main(["revert", str(tree)]) == 0

    command = [sys.executable, "-m", "torch_knapsack", "apply", tree]
    subprocess.run(command, cwd=tmp_path / release / "tools", env=plain_env, check=True)
    assert everything_in(tree) not in wanted.values()
    assert cli.main([then, str(tree)]) == 0
    assert everything_in(tree) == wanted[then]
