"""Warn of what only a running step shows: that a graph's plan does not bound it."""

from __future__ import annotations

import functools
import logging
from typing import Any, TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from collections.abc import Callable


log = logging.getLogger(__name__)


@functools.cache
def warn_once(message: str) -> None:
    log.warning("%s", message)


def check_saved_tensor_hooks() -> None:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    # A checkpoint's hooks save nothing, and those of graph modules are compiled in.
    if not hooks or isinstance(hooks[0], torch.fx.GraphModule):
        return
    if getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        warn_once(
            "Saved-tensor hooks are active, and the memory plan does not count what "
            "they allocate. A compiled backward unpacks all of its saved tensors at "
            "once, so the limit can be passed. Remove the hooks, or leave room."
        )


def checking_calls(compiled: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compiled)
    def call(*args: Any) -> Any:
        check_saved_tensor_hooks()
        return compiled(*args)

    return call
