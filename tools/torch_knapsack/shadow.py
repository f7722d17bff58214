"""A patched view of the installed torch, which leaves the install untouched.

The view is a cached folder that holds the patched files, and links to everything else.
An import hook would be smaller, but Inductor's cache key reads the source files and
would miss it, and child processes would not inherit it.
"""

import hashlib
import importlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

from .errors import KnapsackError
from .install import is_current, patched_sources
from .record import RECORD_PATH
from .target import find_target, Target


def cache_folder() -> Path:
    if chosen := os.environ.get("TORCH_KNAPSACK_CACHE"):
        return Path(chosen).expanduser().absolute()
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(base, "torch-knapsack").expanduser().absolute()


def _links(target: Target, patched: dict[str, bytes]) -> list[str]:
    """The entries of torch that lie beside a patched file, or beside its folders."""
    folders = {folder for path in patched for folder in Path(path).parents[:-1]}
    entries = (
        entry.relative_to(target.root)
        for folder in folders
        if folder.is_relative_to("torch")
        for entry in (target.root / folder).glob("*")
        if entry.name not in ("__pycache__", Path(RECORD_PATH).name)
    )
    return sorted({e.as_posix() for e in entries if e not in folders} - patched.keys())


def _bytecode(target: Target, links: list[str]) -> list[str]:
    """What pip compiled for the linked modules. It would take seconds to do again."""
    modules = (Path(path) for path in links if path.endswith(".py"))
    tag = sys.implementation.cache_tag
    files = (m.parent / "__pycache__" / f"{m.stem}.{tag}.pyc" for m in modules)
    return [file.as_posix() for file in files if (target.root / file).is_file()]


def publish(draft: Path, folder: Path) -> None:
    """Ranks that start together each build their own draft, and the first one wins."""
    try:
        draft.rename(folder)
    except OSError:
        if not folder.is_dir():
            raise


def add_to_import_path(folder: Path) -> None:
    """Put it first, here and in child processes."""
    sys.path.insert(0, str(folder))
    paths = [str(folder), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    importlib.invalidate_caches()


def build_view(view: Path, target: Target, patched: dict[str, bytes]) -> None:
    """Make ``view`` hold ``target``'s torch with the ``patched`` files."""
    view.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=view.parent, prefix="building-") as scratch:
        draft = Path(scratch, "view")
        for path, data in patched.items():
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).write_bytes(data)
        links = _links(target, patched)
        for path in [*links, *_bytecode(target, links)]:
            (draft / path).parent.mkdir(exist_ok=True)
            (draft / path).symlink_to(target.root / path, (target.root / path).is_dir())
        publish(draft, view)


def patched_view(target: Target) -> Path | None:
    """The folder to put first on the import path; None if torch is patched already."""
    patched = patched_sources(target)[1]
    if is_current(target, patched):
        return None
    patched = {p: data for p, data in patched.items() if p.startswith("torch/")}
    entries = [*patched, *_links(target, patched)]
    key = hashlib.sha256(repr((target.root, entries)).encode())
    for data in patched.values():
        key.update(data)
    view = cache_folder() / f"{target.version}-{key.hexdigest()[:16]}"
    if os.pathsep in str(view):
        raise KnapsackError(
            f"the cache {view.parent} has {os.pathsep!r} in its path, which PYTHONPATH "
            "cannot hold. Set TORCH_KNAPSACK_CACHE to a folder without one."
        )
    try:
        # A cleaner of old files may have emptied part of it.
        if view.is_dir() and not all(os.path.lexists(view / path) for path in entries):
            shutil.rmtree(view, ignore_errors=True)
        if not view.is_dir():
            build_view(view, target, patched)
    except OSError as error:
        raise KnapsackError(
            f"cannot build the patched view of torch in {view.parent}: {error}. Set "
            "TORCH_KNAPSACK_CACHE to a writable folder that allows symbolic links, or "
            "use `torch-knapsack apply`."
        ) from error
    return view


def activate() -> None:
    """Make ``import torch`` load the patched torch, here and in child processes.

    Call it before torch is imported. The installed files do not change.

    Raises:
        KnapsackError: An unpatched torch is already imported, or cannot be patched.
    """
    view = patched_view(find_target())
    if view is None:
        return
    if "torch" in sys.modules:
        raise KnapsackError(
            "torch is already imported: call torch_knapsack.activate() before any "
            "`import torch`, or start Python with `torch-knapsack run --`."
        )
    add_to_import_path(view)
