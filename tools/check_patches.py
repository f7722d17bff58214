"""Each patch must import and pass its tests with only those that it needs.

The tests of a fix must also fail without it.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from make_patches import needs, read_sources
from torch_knapsack.install import patched_sources
from torch_knapsack.series import apply_edits, read_edits, series_for
from torch_knapsack.shadow import build_view
from torch_knapsack.target import find_target, Target


def stage(target: Target, name: str, view: Path, tests_only: bool = False) -> list[str]:
    """Build a view of torch with this patch on top. Returns the patch's files."""
    wanted, edits = needs(read_sources(), name), read_edits(series_for(target.version))
    by_patch = [(edit.patch[5:].removesuffix(".patch"), edit) for edit in edits]
    chosen = [
        edit
        for patch, edit in by_patch
        if patch in wanted
        if not (tests_only and patch == name and edit.path.startswith("torch/"))
    ]
    stock = patched_sources(target)[0]
    files = apply_edits(chosen, {edit.path: stock.get(edit.path) for edit in chosen})
    build_view(view, target, files)
    return list(dict.fromkeys(edit.path for patch, edit in by_patch if patch == name))


def _python(view: Path, *arguments: str) -> "subprocess.CompletedProcess[str]":
    env = {**os.environ, "PYTHONPATH": str(view)}
    # With this set, PyTorch's run_tests needs the packages of PyTorch's own CI.
    env.pop("CI", None)
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=view, env=env, capture_output=True, text=True)


def _tests_among(paths: list[str]) -> list[str]:
    return [path for path in paths if Path(path).name.startswith("test_")]


def passes(target: Target, name: str, run_tests: bool = True) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        view = Path(scratch, "view")
        paths = stage(target, name, view)
        modules = [
            path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            for path in paths
            if path.startswith("torch/")
        ]
        commands = [["-c", f"import {', '.join(['torch._dynamo', *modules])}"]]
        commands += [[path] for path in _tests_among(paths) if run_tests]
        for command in commands:
            if (result := _python(view, *command)).returncode:
                print(result.stderr, file=sys.stderr)
                return False
        return True


def fails_without(target: Target, name: str) -> bool:
    """Whether one of the patch's tests fails, and not for a missing module."""
    with tempfile.TemporaryDirectory() as scratch:
        view = Path(scratch, "view")
        for path in _tests_among(stage(target, name, view, tests_only=True)):
            output = _python(view, path, "--failfast").stderr
            if "FAILED (" in output and not re.search("Import|ModuleNotFound", output):
                return True
    print(f"no test of {name} fails without it", file=sys.stderr)
    return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="patches (default: all)")
    parser.add_argument("--imports-only", action="store_true")
    args = parser.parse_args()
    target = find_target()
    series = series_for(target.version).name
    sources = {s.name: s for s in read_sources() if s.belongs_to(series)}
    names = args.names or list(sources)

    def check(name: str) -> bool:
        if args.imports_only or not sources[name].is_fix:
            return passes(target, name, not args.imports_only)
        return passes(target, name) and fails_without(target, name)

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        failed = [name for name, ok in zip(names, threads.map(check, names)) if not ok]
    print(f"{len(names)} patches checked alone; failed: {', '.join(failed) or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
