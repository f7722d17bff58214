import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from torch_knapsack.install import patched_sources
from torch_knapsack.target import find_target


@pytest.fixture(scope="session")
def plain_env(tmp_path_factory):
    """An environment without the patched view that these tests run under."""
    env = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    return {**env, "TORCH_KNAPSACK_CACHE": str(tmp_path_factory.mktemp("views"))}


@pytest.fixture(scope="session")
def installed(plain_env):
    code = "import importlib.util as u; print(u.find_spec('torch').origin)"
    origin = subprocess.check_output([sys.executable, "-c", code], env=plain_env)
    return find_target(Path(origin.decode().strip()).parent)


@pytest.fixture
def tree(tmp_path, installed):
    """A folder that holds the stock copies of the files that the series edits."""
    root = tmp_path / "site packages"
    for path, data in patched_sources(installed)[0].items():
        if data is not None:
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(data)
    shutil.copy(installed.root / "torch/version.py", root / "torch")
    return root


@pytest.fixture
def tool(plain_env):
    def run(*args, env=None, **kwargs):
        return subprocess.run(
            [sys.executable, "-m", "torch_knapsack", *map(str, args)],
            env={**plain_env, **(env or {})},
            capture_output=True,
            text=True,
            timeout=600,
            **kwargs,
        )

    return run
