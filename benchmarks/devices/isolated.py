"""Run a function in a process of its own, with a device that starts empty.

Each process is forked from one that has imported torch, so it starts at once.
"""

import faulthandler
import functools
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any, TypeVar
from unittest import mock

import torch
from torch._functorch import config

from . import meter, sim


T = TypeVar("T")
_CONTEXT = multiprocessing.get_context("forkserver")


class Device:
    """The "cpu" under the meter, "sim", or a real "cuda"."""

    def __init__(self, name: str) -> None:
        self.name = name

    def open(self) -> None:
        if self.name == "sim":
            sim.load(fragment=1024)

    def take_peak(self) -> int:
        """The most bytes of tensors that were held since the last call."""
        if self.name in ("cpu", "sim"):
            return (meter if self.name == "cpu" else sim).take_peak()
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak

    def resize(self, size: int | None) -> None:
        """From now on an allocation past ``size`` bytes fails."""
        if self.name in ("cpu", "sim"):
            (meter if self.name == "cpu" else sim).resize(size)
            return
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min((size or total) / total, 1.0))


@functools.cache
def why_unavailable(device: str) -> str | None:
    try:
        meter.environment()
        if device == "sim":
            sim.build()
    except subprocess.CalledProcessError as error:
        line = next((s for s in error.stderr.splitlines() if "error" in s), "")
        return f"{device} does not build with torch {torch.__version__}: {line}"
    except OSError as error:
        return f"{device} cannot be built: {error}"
    return None


def _child(pipe: Connection, function: Callable[..., Any], device: Device) -> None:
    os.environ.pop("LD_PRELOAD", None)  # compilers need no meter
    faulthandler.enable()
    torch.set_num_threads(1)
    config.enable_autograd_cache = False  # each run makes its own plans
    gc.set_threshold(20_000)  # a compile otherwise spends much of its time collecting
    try:
        device.open()
        result = function(device)
        if device.name == "sim":
            sim.check_for_races()
        pipe.send((result, None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


def run_isolated(
    function: Callable[[Device], T],
    device: str,
    preload: Sequence[str] = (),
    timeout: float | None = None,
) -> T:
    """``function`` must be picklable. If it raises, this raises with its traceback.

    The first call can name more modules to ``preload``.
    """
    _CONTEXT.set_forkserver_preload([*preload, f"{__package__}.preload"])
    # The server does not get this process's import path before it preloads.
    path = os.pathsep.join(sys.path)
    # A card counts its own memory, and its machine may have no C compiler.
    variables = {} if device == "cuda" else meter.environment()
    with mock.patch.dict(os.environ, variables, PYTHONPATH=path):
        multiprocessing.forkserver.ensure_running()
    ours, theirs = _CONTEXT.Pipe()
    child = _CONTEXT.Process(target=_child, args=(theirs, function, Device(device)))
    child.start()
    theirs.close()
    try:
        if not ours.poll(timeout):
            raise RuntimeError(f"it had not ended after {timeout:.0f} seconds")
        result, failure = ours.recv()
    except EOFError:
        child.join()
        raise RuntimeError(f"the process died, with status {child.exitcode}") from None
    finally:
        child.kill()
        child.join()
    if failure is not None:
        raise RuntimeError(failure)
    return result
