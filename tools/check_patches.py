"""Each patch must import and pass its tests with only those that it needs."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from make_patches import needs, read_sources
from torch_knapsack.install import patched_sources
from torch_knapsack.series import apply_edits, read_edits, series_for
from torch_knapsack.shadow import build_view
from torch_knapsack.target import find_target, Target


def stage(target: Target, name: str, view: Path) -> list[str]:
    """Build a view of torch with this patch on top. Returns the patch's files."""
    wanted, edits = needs(read_sources(), name), read_edits(series_for(target.version))
    by_patch = [(edit.patch[5:].removesuffix(".patch"), edit) for edit in edits]
    chosen = [edit for patch, edit in by_patch if patch in wanted]
    stock = patched_sources(target)[0]
    files = apply_edits(chosen, {edit.path: stock.get(edit.path) for edit in chosen})
    build_view(view, target, files)
    return list(dict.fromkeys(edit.path for patch, edit in by_patch if patch == name))


def check(target: Target, name: str, run_tests: bool) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        view = Path(scratch, "view")
        paths = stage(target, name, view)
        modules = [
            path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            for path in paths
            if path.startswith("torch/")
        ]
        commands = [["-c", f"import {', '.join(['torch._dynamo', *modules])}"]]
        if run_tests:
            commands += [
                [path] for path in paths if Path(path).name.startswith("test_")
            ]
        env = {**os.environ, "PYTHONPATH": str(view)}
        # With this set, PyTorch's run_tests needs the packages of PyTorch's own CI.
        env.pop("CI", None)
        return all(
            subprocess.run([sys.executable, *command], cwd=view, env=env).returncode
            == 0
            for command in commands
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="patches (default: all)")
    parser.add_argument("--imports-only", action="store_true")
    args = parser.parse_args()
    target = find_target()
    series = series_for(target.version).name
    names = args.names or [s.name for s in read_sources() if s.belongs_to(series)]
    failed = [name for name in names if not check(target, name, not args.imports_only)]
    print(f"{len(names)} patches checked alone; failed: {', '.join(failed) or 'none'}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
