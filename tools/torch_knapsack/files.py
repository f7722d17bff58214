"""Replace files in a torch tree so that a failure leaves none of them half-written."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from .errors import KnapsackError


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep out other writers, where the platform and the file system allow it."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _remove_if_empty(folder: Path) -> None:
    """Remove an empty folder, so that an added package goes with its last module."""
    for empty in (folder / "__pycache__", folder):
        with contextlib.suppress(OSError):
            empty.rmdir()


def _stage(file: Path, temporary: Path, data: bytes | None) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    # Root could write regardless, but a folder with no write bit is meant to be left.
    if not file.parent.stat().st_mode & 0o222:
        raise PermissionError(0, "it is read-only", str(file.parent))
    # A deletion is staged too, to learn now whether its folder can be written.
    with temporary.open("wb") as stream:
        stream.write(data or b"")
        stream.flush()
        os.fsync(stream.fileno())
    if file.exists():
        shutil.copymode(file, temporary)


def clear_leftovers(root: Path, paths: Iterable[str]) -> None:
    """Remove what was staged beside ``paths``, by this run or by a killed one."""
    # The deepest first, so that a package is empty once its subpackages are gone.
    for folder in sorted({(root / path).parent for path in paths}, reverse=True):
        for leftover in folder.glob("*.knapsack-tmp"):
            with contextlib.suppress(OSError):
                leftover.unlink()
        if folder.is_relative_to(root / "torch"):
            _remove_if_empty(folder)


def write_all(root: Path, steps: Sequence[tuple[str, bytes | None]]) -> None:
    """Write each path in order, or delete it for None, once all have been staged.

    Files are renamed into place, never written in place: uv hard-links one copy of
    torch into many environments.
    """
    staged = [
        (root / path, root / f"{path}.{number}.knapsack-tmp", data)
        for number, (path, data) in enumerate(steps)
    ]
    try:
        try:
            for file, temporary, data in staged:
                _stage(file, temporary, data)
        except OSError as error:
            raise KnapsackError(
                f"cannot write to {file.parent}: {error.strerror}. Nothing was "
                "changed. If this torch is read-only, use `torch-knapsack run -- "
                "COMMAND`, which leaves it untouched."
            ) from error
        for file, temporary, data in staged:
            # Bytecode is matched by size and mtime, so a stale copy could be reused.
            for bytecode in file.parent.glob(f"__pycache__/{file.stem}.*.pyc"):
                bytecode.unlink()
            if data is None:
                file.unlink(missing_ok=True)
            else:
                os.replace(temporary, file)
    finally:
        clear_leftovers(root, [path for path, _ in steps])
