"""Run mypy on the source, with the overlay in its place inside a patched torch.

The overlay imports its neighbours in PyTorch, so it cannot be checked where it lies.
Errors in PyTorch's own files are not reported.
"""

import os
import subprocess
import sys
from pathlib import Path

from torch_knapsack.shadow import patched_view
from torch_knapsack.target import find_target


ROOT = Path(__file__).resolve().parents[1]


def main() -> int:
    target = find_target()
    view = patched_view(target) or target.root
    overlay = ROOT / "torch_overlay"
    files = [view / file.relative_to(overlay) for file in sorted(overlay.rglob("*.py"))]
    files += [*sorted(ROOT.glob("tools/*.py")), ROOT / "tools/torch_knapsack"]
    command = [sys.executable, "-m", "mypy", "benchmarks"]
    return subprocess.run(
        [*command, *map(str, files)],
        cwd=ROOT,
        env={**os.environ, "MYPYPATH": str(view)},
    ).returncode


if __name__ == "__main__":
    sys.exit(main())
