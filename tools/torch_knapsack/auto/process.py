"""What the driver asks of the process, and what it tells the user."""

import contextlib
import functools
import itertools
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._functorch._activation_checkpointing.session import session
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


_numbers = itertools.count()


class _JitTrace(threading.local):
    # PyTorch's own tracing state is off inside each op that it records.
    is_running = False


jit_trace = _JitTrace()


@functools.cache
def say(text: str) -> None:
    """Print a line once, and from one rank."""
    if os.environ.get("RANK", "0") == "0":
        print(f"torch-knapsack: {text}", file=sys.stderr, flush=True)


def is_transformed() -> bool:
    """Whether a tracer or a transform is at work, which has to see the plain ops.

    A data loader's worker counts too: it does not train, and should not compile.
    """
    return (
        torch.compiler.is_compiling()
        or torch.utils.data.get_worker_info() is not None
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or jit_trace.is_running
        or (
            "torch.fx" in sys.modules
            and torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        )
        or is_in_torch_dispatch_mode()
    )


def pager_of(device: torch.device) -> Any:
    return (current := session.current()) and current.pagers.of(device)


def with_its_own_code(function: Callable[..., Any]) -> types.FunctionType:
    """A copy of ``function`` for which Dynamo keeps its own graphs and sizes."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_numbers)}")
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)


class Autocast(NamedTuple):
    """Autocast's setting for one kind of device. With no dtype, it is off."""

    device: str
    dtype: torch.dtype | None

    @staticmethod
    def current(device: str) -> "Autocast":
        is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(
            device
        )
        return Autocast(device, torch.get_autocast_dtype(device) if is_on else None)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        if self == Autocast.current(self.device):
            yield
            return
        with torch.autocast(self.device, self.dtype, self.dtype is not None):
            yield
