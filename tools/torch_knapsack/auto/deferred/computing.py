"""The setting in which a recipe's own ops run."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch._functorch._activation_checkpointing.memory.pager import this_thread
from torch._functorch._activation_checkpointing.session import session
from torch._functorch._activation_checkpointing.units.tape.replay import batching_keys
from torch.utils._python_dispatch import _disable_current_modes


# Held while a recipe runs. A write to a leaf takes it too, since another thread may be
# reading that leaf.
one_at_a_time = threading.RLock()


class _Running(threading.local):
    is_on = False


running = _Running()


@contextlib.contextmanager
def computing() -> Iterator[None]:
    """Run a recipe's ops so that only the pager sees them, and no script's mode."""
    if running.is_on:
        yield
        return
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, this_thread, "tape", this_thread.tape)
        stack.callback(setattr, running, "is_on", False)
        this_thread.tape, running.is_on = None, True
        stack.enter_context(_disable_current_modes())
        if (current := session.current()) is not None:
            stack.enter_context(current.mode.again())
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(torch._C._DisableFuncTorch())
        stack.enter_context(torch._C._ExcludeDispatchKeyGuard(batching_keys()))
        yield
