"""Join the driver to PyTorch: to the calls of modules, to ops, and to ``compile``."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._functorch._activation_checkpointing.memory.mode import (
    compiled_frames_callback,
    deferrers,
    hidden_from_dynamo,
)
from torch._functorch._activation_checkpointing.session.wrapping import listed, wrapped

from .blocks import Blocks
from .deferred import handing_out
from .deferred.origins import Origins
from .process import is_transformed


class _Calls(threading.local):
    root: nn.Module | None = None


def _compile(compile: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps ``torch.compile``. Dynamo is slow to import, so it is adapted only now."""
    from .deferred import graphs

    graphs.install()
    return compile(*args, **kwargs)


class Driver:
    def __init__(self, backend: str | None) -> None:
        self._calls, self._blocks = _Calls(), backend and Blocks(backend)
        self._origins, self._undo = Origins(), contextlib.ExitStack()
        handing_out.install(self._undo)
        for change in (
            listed(nn.modules.module._call_wrappers, self._call),  # type: ignore[attr-defined]
            listed(deferrers, self._origins),
            wrapped(torch.autograd, "_engine_run_backward", self._run_backward),
            wrapped(torch, "compile", _compile),
        ):
            self._undo.enter_context(change)

    def close(self) -> None:
        self._undo.close()

    def _run_backward(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._origins.before_backward()
        return handing_out.with_values(run(*args, **kwargs))

    def _run(
        self, call: Callable[..., Any], module: Any, args: Any, kwargs: Any
    ) -> Any:
        compiled = self._blocks and self._blocks.compiled(module, self._calls.root)
        if compiled and not is_transformed():
            return compiled(module, args, kwargs)
        return call(module, args, kwargs)

    @functools.partial(hidden_from_dynamo, with_callees=False)
    def _call(
        self, call: Callable[..., Any], module: Any, args: Any, kwargs: Any
    ) -> Any:
        if torch._C._current_graph_task_id() == -1:
            self._origins.awaits_backward = True
        # The script may have compiled what is around it.
        if not self._blocks or compiled_frames_callback() is not None:
            return call(module, args, kwargs)
        if self._calls.root is not None:
            return self._run(call, module, args, kwargs)
        self._calls.root = module
        try:
            return self._run(call, module, args, kwargs)
        finally:
            self._calls.root = None
