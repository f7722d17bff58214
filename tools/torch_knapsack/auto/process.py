"""What the driver asks of the process, and what it tells the user."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


@functools.cache
def say(text: str) -> None:
    """Print a line once, and from one rank."""
    if os.environ.get("RANK", "0") == "0":
        print(f"torch-knapsack: {text}", file=sys.stderr, flush=True)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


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
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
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


def limit_and_room(device: torch.device) -> tuple[float, float]:
    """The bytes that plans may fill on ``device``, and how many of them are free."""
    from torch._functorch._activation_checkpointing.hooks import step

    return step.limit_and_room(device)


def spare_room(device: torch.device) -> tuple[object, float | None]:
    """What stands for the plan, and how many times over an eager call would fit now.

    The latter is None unless the last steps went as planned.
    """
    from torch._functorch._activation_checkpointing.hooks import step

    return step.spare_room(device)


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
