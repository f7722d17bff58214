"""Have a process start the driver in ``auto`` as it imports torch.

``import torch`` ends by calling each entry point of the group ``torch.backends``. So a
folder on the import path declares one, and no script or start-up file has to change.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .errors import KnapsackError
from .shadow import add_to_import_path, cache_folder, publish


COMPILE_VARIABLE = "TORCH_KNAPSACK_COMPILE"
_FILES = {
    "METADATA": "Metadata-Version: 2.1\nName: torch-knapsack-start\nVersion: 1\n",
    "entry_points.txt": "[torch.backends]\nknapsack = torch_knapsack.auto:install\n",
}


def _build(folder: Path, package: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix="building-") as scratch:
        draft = Path(scratch, "start")
        (info := draft / "torch_knapsack_start-1.dist-info").mkdir(parents=True)
        for name, text in _FILES.items():
            (info / name).write_text(text, encoding="utf-8")
        # The command may change its folder, and so lose a relative PYTHONPATH.
        (draft / package.name).symlink_to(package, target_is_directory=True)
        publish(draft, folder)


def _check(backend: str | None) -> None:
    """Refuse an unknown backend. The usual names are trusted, since torch is slow."""
    if backend not in (None, "aot_eager", "inductor", "none"):
        code = "import sys, torch._dynamo; torch._dynamo.lookup_backend(sys.argv[1])"
        command = [sys.executable, "-c", code, backend]
        if subprocess.run(command, capture_output=True).returncode:
            raise KnapsackError(
                f"torch.compile has no backend {backend!r}; try aot_eager, inductor or "
                "none",
                2,
            )


def drive_scripts(backend: str | None) -> None:
    """From now on, an ``import torch`` here or in a child starts the driver."""
    _check(backend)
    os.environ[COMPILE_VARIABLE] = backend or ""
    if backend == "none":
        return
    package = Path(__file__).resolve().parent
    key = hashlib.sha256(repr((package, _FILES)).encode()).hexdigest()[:16]
    folder = cache_folder() / f"start-{key}"
    try:
        if len(list(folder.glob("*.dist-info/*"))) != len(_FILES):
            shutil.rmtree(folder, ignore_errors=True)
            _build(folder, package)
    except OSError as error:
        raise KnapsackError(
            f"cannot write to {folder.parent}: {error}. Set TORCH_KNAPSACK_CACHE to a "
            "writable folder that allows symbolic links, or pass --compile none."
        ) from error
    add_to_import_path(folder)
