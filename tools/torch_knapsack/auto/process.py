"""What the driver asks of the process, and what it tells the user."""

import contextlib
import functools
import itertools
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._functorch._activation_checkpointing.session import session
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


# Less than this share of the limit is paged at too little cost to be worth a compile.
_LARGE = 1 / 16
_numbers = itertools.count()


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
        or torch._C._get_tracing_state() is not None
        or (
            "torch.fx" in sys.modules
            and torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        )
        or is_in_torch_dispatch_mode()
    )


def has_saved_tensor_hooks() -> bool:
    """True inside a checkpoint, too."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each change in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def shares_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch._C._is_alias_of(one, other)  # type: ignore[attr-defined]


def _pager_of(device: torch.device) -> Any:
    return (current := session.current()) and current.pagers.of(device)


def watch_writes(tensor: torch.Tensor, method: Callable[[], None]) -> bool:
    """Have ``method`` called before the next write. False if one could go unseen."""
    pager = _pager_of(tensor.device)
    for page in pager.pages_of([tensor]) if pager else ():
        if page.was_resizable and not (page.is_fixed or page.pins):
            page.watch(weakref.WeakMethod(method))
            return True
    return False


def would_be_paged(nbytes: int, device: torch.device) -> bool:
    """Whether that many more bytes are too many for the room, and large beside it."""
    if (pager := _pager_of(device)) is None or pager.policy.limit is None:
        return False
    if pager.policy.limit == "lowest":
        return True
    room = pager.target - pager.demand + pager.droppable
    return nbytes > max(room, _LARGE * pager.target)


def with_its_own_code(function: Callable[..., Any]) -> types.FunctionType:
    """Dynamo keeps graphs by code object, and what it knows of their sizes by name."""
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
