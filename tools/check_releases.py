"""Check that the series applies to every supported release, by every route.

Only a release's Python sources are needed, so this fetches its smallest wheel.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from torch_knapsack import install
from torch_knapsack.series import patch_files, read_edits, series_for
from torch_knapsack.target import find_target


GIT = ["git", "-c", "user.name=check", "-c", "user.email=check@example.invalid"]


def edited_files(version: str) -> list[str]:
    return [edit.path for edit in read_edits(series_for(version))]


def fetch_sources(version: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps"]
        command += ["--only-binary=:all:", "--python-version=3.12", "-d", scratch]
        command += ["--platform=macosx_11_0_arm64", "--platform=macosx_14_0_arm64"]
        subprocess.run([*command, f"torch=={version}"], check=True)
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            names = [name for name in wheel.namelist() if name.endswith(".py")]
            wheel.extractall(Path(scratch, "sources"), names)
        folder.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(Path(scratch, "sources"), folder)


def python_files(root: Path) -> dict[Path, bytes]:
    return {file.relative_to(root): file.read_bytes() for file in root.rglob("*.py")}


def check(version: str, release: Path, scratch: Path) -> None:
    patches = [str(file) for file in patch_files(series_for(version))]
    routes = {
        "git am": [
            [*GIT, "init", "-q"],
            [*GIT, "add", "."],
            [*GIT, "commit", "-qm", "stock"],
            [*GIT, "am", "-q", *patches],
        ],
        "patch": [["patch", "-p1", "-sF0", "-i", patch] for patch in patches],
    }
    stock = scratch / "stock"
    for path in {*edited_files(version), "torch/version.py"}:
        if (release / path).exists():
            (stock / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(release / path, stock / path)
    tree = shutil.copytree(stock, scratch / "apply")
    (tree / "test" / "functorch").mkdir(parents=True)
    install.apply(find_target(tree))
    patched = python_files(tree)
    for file, data in patched.items():
        compile(data, file, "exec")
    install.revert(find_target(tree))
    if python_files(tree) != python_files(stock):
        sys.exit(f"torch {version}: revert does not restore the sources")
    for name, commands in routes.items():
        tree = shutil.copytree(stock, scratch / name)
        for command in commands:
            subprocess.run(command, cwd=tree, check=True)
        if python_files(tree) != patched:
            sys.exit(f"torch {version}: {name} and apply give different files")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="+")
    parser.add_argument("--cache", type=Path, default=Path("build/sources"))
    args = parser.parse_args()
    for version in args.versions:
        if not (args.cache / version).is_dir():
            fetch_sources(version, args.cache / version)
        with tempfile.TemporaryDirectory() as scratch:
            check(version, args.cache / version, Path(scratch))
        print(f"torch {version}: apply, git am and patch -p1 agree; revert restores")


if __name__ == "__main__":
    main()
