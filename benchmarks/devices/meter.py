"""Count a process's CPU tensors from outside PyTorch, and cap them."""

import ctypes
from pathlib import Path

from .building import built


def environment(cap: int | None = None) -> dict[str, str]:
    """The variables that put a new process under the meter."""
    library = built(
        Path(__file__).with_suffix(".c"), "cc", ["-O2", "-ldl", "-lpthread"]
    )
    return {"LD_PRELOAD": str(library), "METER_CAP": str(cap or 0)}


def take_peak() -> int:
    """Inside such a process: the most bytes that it held since the last call."""
    function = ctypes.CDLL(None).meter_take_peak
    function.restype = ctypes.c_size_t
    return function()


def resize(cap: int | None) -> None:
    """From now on an allocation past ``cap`` bytes fails, as on a full device."""
    ctypes.CDLL(None).meter_resize(ctypes.c_size_t(cap or 0))
