"""A simulated device: count a process's CPU tensors from outside, and cap them."""

import ctypes
import subprocess
from pathlib import Path


def metered(folder: Path, cap: int | None = None) -> dict[str, str]:
    """The environment variables that put a process on the device. Linux only."""
    library = folder.resolve() / "meter.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        source = Path(__file__).with_suffix(".c")
        command = ["cc", "-O2", "-shared", "-fPIC", str(source), "-o", str(library)]
        subprocess.run([*command, "-ldl", "-lpthread"], check=True)
    return {"LD_PRELOAD": str(library), "METER_CAP": str(cap or 0)}


def take_peak() -> int:
    """Inside such a process: the most bytes that it held since the last call."""
    function = ctypes.CDLL(None).meter_take_peak
    function.restype = ctypes.c_size_t
    return function()
