import compileall
import os
import signal
import subprocess
import sys
from importlib.util import cache_from_source
from unittest import mock

from torch_knapsack import launch
from torch_knapsack.install import status


USES_THE_PATCHES = (
    "from torch._functorch._activation_checkpointing.knapsack import solve_knapsack;"
    "print(solve_knapsack([2, 3, 4], [3, 4, 5], 5))"
)


def test_children_get_the_patched_torch_and_the_install_is_untouched(tool, installed):
    before = status(installed)
    spawn = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {USES_THE_PATCHES!r}])"  # noqa: E501
    assert tool("run", "--", "python", "-c", spawn).stdout == "[0, 1]\n"
    assert status(installed) == before


def test_exit_status_and_signals_are_the_commands_own(tool):
    assert tool("run", "--", "sh", "-c", "exit 7").returncode == 7
    assert tool("run", "--", "sh", "-c", "kill -TERM $$").returncode == -signal.SIGTERM
    assert tool("run", "--", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


def test_arguments_reach_the_command_unchanged(tool):
    result = tool("run", "--", "printf", "%s|", "--help", "--", "a b")
    assert result.stdout == "--help|--|a b|"


def test_missing_commands(tool, tmp_path):
    result = tool("run", "--", "no-such-command")
    assert (result.returncode, "command not found" in result.stderr) == (127, True)
    assert "no command given" in tool("run").stderr
    (tmp_path / "train.py").touch()
    assert "-- python train.py" in tool("run", "--", "train.py", cwd=tmp_path).stderr


def test_ranks_that_start_together_share_one_view(plain_env, tmp_path):
    env = {**plain_env, "TORCH_KNAPSACK_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "torch_knapsack", "run", "--"]
    command += ["sh", "-c", 'grep -c exact "$PYTHONPATH/torch/_functorch/config.py"']
    ranks = [subprocess.Popen(command, env=env) for _ in range(8)]
    assert [rank.wait() for rank in ranks] == [0] * 8
    assert len(list(tmp_path.iterdir())) == 1


def test_activate(plain_env):
    def python(code):
        command = [sys.executable, "-c", code]
        return subprocess.run(command, env=plain_env, capture_output=True, text=True)

    activate = "import torch_knapsack; torch_knapsack.activate();"
    assert python(activate + USES_THE_PATCHES + ";" + activate).stdout == "[0, 1]\n"
    assert "already imported" in python("import torch;" + activate).stderr


def test_a_cache_that_pythonpath_cannot_hold_is_refused(tool, tmp_path):
    env = {"TORCH_KNAPSACK_CACHE": str(tmp_path / f"a{os.pathsep}b")}
    result = tool("run", "--", "true", env=env)
    assert result.returncode == 1 and "PYTHONPATH cannot hold" in result.stderr


def test_a_cache_under_a_tilde_and_one_that_lost_a_link(tool, tmp_path):
    env = {"TORCH_KNAPSACK_CACHE": "~/c", "HOME": str(tmp_path)}
    assert tool("run", "--", "true", env=env, cwd=tmp_path).returncode == 0
    (link,) = tmp_path.glob("c/*/torch/fx")
    link.unlink()
    assert tool("run", "--", "true", env=env, cwd=tmp_path).returncode == 0
    assert link.is_dir() and [path.name for path in tmp_path.iterdir()] == ["c"]


def test_ctrl_c_on_windows_is_left_to_the_console(monkeypatch):
    def wait():
        signal.getsignal(signal.SIGINT)(signal.SIGINT, None)
        return 3

    child = mock.Mock(wait=wait, **{"send_signal.side_effect": ValueError})
    monkeypatch.setattr(launch, "_prepare", list)
    monkeypatch.setattr(launch.subprocess, "Popen", lambda *a, **k: child)
    monkeypatch.setattr(launch.os, "isatty", lambda descriptor: False)
    monkeypatch.setattr(launch.sys, "platform", "win32")
    assert launch.run(["python"]) == 3


def test_a_limit_is_checked_before_the_command_starts(tool):
    for text, hint in (("24", "no unit"), ("24G", "24GB or 24GiB"), ("120%", "'90%'")):
        result = tool("run", "--limit", text, "--", "echo", "started")
        assert (result.returncode, result.stdout) == (2, "") and hint in result.stderr


def test_with_a_limit_too_it_becomes_the_command(tool, plain_env):
    script = "echo $$ $TORCH_STEP_MEMORY_LIMIT $TORCH_STEP_MEMORY_MAX_SLOWDOWN; exit 7"
    command = [sys.executable, "-m", "torch_knapsack", "run", "--limit", "90%"]
    command += ["--max-slowdown", "1.5x", "--", "sh", "-c", script]
    child = subprocess.Popen(command, env=plain_env, stdout=subprocess.PIPE, text=True)
    assert (child.communicate()[0], child.returncode) == (f"{child.pid} 90% 1.5x\n", 7)


def test_a_slowdown_is_checked_before_the_command_starts(tool):
    for options, hint in (
        (["--limit", "1GiB", "--max-slowdown", "50%"], "1.5 for 50% slower"),
        (["--max-slowdown", "2"], "without --limit"),
    ):
        result = tool("run", *options, "--", "echo", "started")
        assert (result.returncode, result.stdout) == (2, "") and hint in result.stderr


# The number of wrappers around a module's call, and of compiled graphs.
IS_DRIVEN = (
    "import sys, torch; from torch import nn;"
    "nn.Sequential(nn.Linear(2, 2), nn.Tanh())(torch.ones(2));"
    "dynamo = sys.modules.get('torch._dynamo.utils');"
    "graphs = dynamo.counters['stats']['unique_graphs'] if dynamo else 0;"
    "print(len(nn.modules.module._call_wrappers), graphs)"
)


def test_a_limit_compiles_nothing_unless_that_is_asked_for(tool):
    def is_driven(*options):
        return tool("run", *options, "--", "python", "-c", IS_DRIVEN).stdout

    assert is_driven() == "0 0\n"
    assert is_driven("--limit", "1GiB") == "3 0\n"
    assert is_driven("--limit", "1GiB", "--compile", "none") == "2 0\n"
    assert is_driven("--limit", "1GiB", "--compile", "eager") == "3 1\n"


def test_a_backend_is_checked_before_the_command_starts(tool):
    result = tool("run", "--limit", "1GiB", "--compile", "inducter", "--", "echo", "x")
    assert (result.returncode, result.stdout) == (2, "")
    assert "no backend 'inducter'" in result.stderr


def test_activate_with_a_limit(plain_env):
    code = f"import torch_knapsack; torch_knapsack.activate(limit='1GiB'); {IS_DRIVEN};"
    code += "from torch._functorch import config; print(config.step_memory_limit)"
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, env=plain_env, capture_output=True, text=True)
    assert result.stdout == "3 0\n1GiB\n"


def test_the_view_keeps_the_bytecode_that_pip_compiled(tool, installed, tmp_path):
    for name in "compile_utils", "partitioners":  # pip may have been told not to
        compileall.compile_file(installed.root / f"torch/_functorch/{name}.py", quiet=2)
    env = {"TORCH_KNAPSACK_CACHE": str(tmp_path)}
    assert tool("run", "--", "true", env=env).returncode == 0
    (view,) = tmp_path.iterdir()
    for name, is_kept in ("compile_utils", True), ("partitioners", False):  # patched
        source = f"torch/_functorch/{name}.py"
        assert os.path.exists(cache_from_source(installed.root / source))
        assert os.path.exists(cache_from_source(view / source)) == is_kept
