"""The ``torch-knapsack`` command line."""

import argparse
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from . import explain, install, launch
from .autostart import drive_scripts
from .errors import KnapsackError
from .series import patch_files, series_for
from .shadow import activate
from .target import find_target


def _export(folder: Path, version: str | None) -> int:
    files = patch_files(series_for(version or find_target().version))
    names = {file.name for file in files}
    if strays := sorted(f.name for f in folder.glob("*.patch") if f.name not in names):
        raise KnapsackError(
            f"{folder} already holds other patches ({strays[0]}), which `git am` would "
            "pick up too. Name an empty folder."
        )
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copyfile(file, folder / file.name)
    print(
        f"wrote {len(files)} patches. In a checkout: git am {folder.resolve()}/*.patch"
    )
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-knapsack",
        description="Exact solvers and a safe activation memory budget for "
        "torch.compile, as patches to PyTorch.",
    )
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return actions.add_parser(name, help=summary, description=summary)

    for name, summary in (
        ("apply", "patch a torch tree in place"),
        ("revert", "restore the files that apply changed"),
        ("status", "say whether a torch tree is patched"),
    ):
        add(name, summary).add_argument(
            "target",
            nargs="?",
            type=Path,
            metavar="TARGET",
            help="a PyTorch checkout, or a folder that holds torch/ "
            "(default: the installed torch)",
        )
    run = add("run", "run a command against a patched torch; the install is untouched")
    explaining = add("explain", "run a training script, and report on its memory")
    explaining.add_argument(
        "--out",
        type=Path,
        default=Path("knapsack-reports"),
        metavar="DIR",
        help="where the reports and pictures go (default: %(default)s)",
    )
    explaining.add_argument(
        "--plan-only",
        action="store_true",
        help="stop after the first graph is planned, before any code is generated",
    )
    for action in (run, explaining):
        action.add_argument(
            "--limit",
            metavar="SIZE",
            help="all that a process may hold in tensors on its device: auto, "
            "lowest, 24GiB or 90%%",
        )
        action.add_argument(
            "--compile",
            metavar="BACKEND",
            help="also compile the blocks of a model that the script does not, with "
            "this backend of torch.compile. With none, no tensor is deferred either",
        )
        action.add_argument(
            "--max-slowdown",
            metavar="X",
            help="refuse the first steps if the limit makes them over X times as slow",
        )
        action.add_argument(
            "command", nargs=argparse.REMAINDER, metavar="-- COMMAND..."
        )
    add("show", "present reports that were written earlier").add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="a report, or their folder"
    )
    export = add("export", "write the mail patches, for git am or patch -p1")
    export.add_argument("folder", type=Path, metavar="DIR")
    export.add_argument(
        "--torch", metavar="VERSION", help="the release (default: the installed one)"
    )
    add("demo", "train a small built-in transformer within a memory limit")
    return parser


def _dispatch(args: argparse.Namespace) -> int:
    if args.action == "export":
        return _export(args.folder, args.torch)
    if args.action == "demo":
        activate()
        from .demo import main as demo

        return demo()
    if args.action == "show":
        return explain.show(args.paths)
    if args.action in ("run", "explain"):
        command = args.command[1:] if args.command[:1] == ["--"] else args.command
        os.environ.update(launch.limit_variables(args.limit, args.max_slowdown))
        drive_scripts(args.compile or ("none" if args.limit is None else None))
        if args.action == "explain":
            return explain.explain(command, args.out, args.plan_only)
        return launch.run(command)
    print(getattr(install, args.action)(find_target(args.target)))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return _dispatch(args)
    except BrokenPipeError:  # as after `| head`
        return 1
    except (KnapsackError, OSError) as error:
        print(f"torch-knapsack: {error}", file=sys.stderr)
        return error.exit_status if isinstance(error, KnapsackError) else 1
