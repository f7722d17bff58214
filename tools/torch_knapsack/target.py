"""Find a torch tree and its version, without importing it."""

import importlib.util
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from .errors import KnapsackError
from .series import Edit, read_edits, series_for


@dataclass(frozen=True)
class Target:
    """A folder that holds ``torch/``: site-packages, or a PyTorch checkout."""

    root: Path
    version: str

    def __str__(self) -> str:
        return f"torch {self.version} in {self.root}"

    def read(self, path: str) -> bytes | None:
        file = self.root / path
        return file.read_bytes() if file.exists() else None

    def edits(self) -> list[Edit]:
        """The series for this tree. Only a checkout gets the tests."""
        checkout = (self.root / "test" / "functorch").is_dir()
        edits = read_edits(series_for(self.version))
        return [edit for edit in edits if checkout or edit.path.startswith("torch/")]


def _version(root: Path) -> str:
    # version.txt first: a checkout's version.py is as old as its last build.
    for name, pattern in (
        ("version.txt", r"^\s*(\d+\.\d+\S*)"),
        ("torch/version.py", r"^__version__\b.*?['\"](.+?)['\"]"),
    ):
        if (root / name).is_file():
            text = (root / name).read_text(encoding="utf-8-sig", errors="replace")
            if match := re.search(pattern, text, flags=re.M):
                return match[1]
    raise KnapsackError(
        f"cannot tell which torch is in {root}: neither version.txt nor "
        "torch/version.py gives a version. Restore one of them."
    )


def find_target(folder: Path | None = None) -> Target:
    """The tree at ``folder``, or the torch that this interpreter would import."""
    if folder is None:
        spec = importlib.util.find_spec("torch")
        if spec is None or spec.origin is None:
            raise KnapsackError(
                f"torch is not installed for {sys.executable}. Install it there, or "
                "name a folder that holds torch/."
            )
        folder = Path(spec.origin).parents[1]
    root = folder.expanduser().resolve()
    if root.name == "torch" and (root / "_functorch").is_dir():
        root = root.parent
    if not (root / "torch" / "_functorch").is_dir():
        raise KnapsackError(
            f"{folder} does not hold torch/_functorch. Name a PyTorch checkout or a "
            "site-packages folder, or leave it out for the installed torch."
        )
    return Target(root, _version(root))
