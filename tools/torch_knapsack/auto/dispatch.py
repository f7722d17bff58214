"""See each call of a module, and run it compiled, deferred or as it is."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn, Tensor
from torch._functorch._activation_checkpointing.memory.mode import (
    compiled_frames_callback,
    hidden_from_dynamo,
)
from torch._functorch._activation_checkpointing.session.session import listed
from torch._functorch._activation_checkpointing.session.unseen import wrapped

from .blocks import Blocks
from .logits import heads, running
from .logits.operands import lending_weights
from .logits.tensor import backward, with_values
from .process import is_transformed


class _Calls(threading.local):
    root: nn.Module | None = None


class Driver:
    def __init__(self, backend: str | None) -> None:
        self._calls, self._blocks = _Calls(), backend and Blocks(backend)
        running.backend = backend or "aot_eager"
        self._undo = undo = contextlib.ExitStack()
        undo.enter_context(listed(nn.modules.module._call_wrappers, self._call))  # type: ignore[attr-defined]
        # These take a tensor, but do not ask its class what to do with it.
        undo.enter_context(wrapped(torch.autograd, "backward", backward))
        for owner in (torch, torch.utils.dlpack):
            undo.enter_context(wrapped(owner, "to_dlpack", with_values))
        undo.enter_context(wrapped(torch, "compile", _compile))

    def close(self) -> None:
        self._undo.close()

    def _run(
        self, call: Callable[..., Any], module: Any, args: Any, kwargs: Any
    ) -> Any:
        root = self._calls.root
        is_plain_call = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        if is_plain_call and heads.is_a_head(module, root) and not is_transformed():
            return heads.linear(args[0], module.weight, module.bias)
        compiled = self._blocks and self._blocks.compiled(module, root)
        if compiled and not is_transformed():
            return compiled(module, args, kwargs)
        return call(module, args, kwargs)

    @functools.partial(hidden_from_dynamo, with_callees=False)
    def _call(
        self, call: Callable[..., Any], module: Any, args: Any, kwargs: Any
    ) -> Any:
        if compiled_frames_callback() is not None:
            # The script has compiled what is around it.
            return call(module, args, kwargs)
        if self._calls.root is not None:
            return self._run(call, module, args, kwargs)
        self._calls.root = module
        try:
            with lending_weights():
                return self._run(call, module, args, kwargs)
        finally:
            self._calls.root = None


def _compile(compile: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Importing Dynamo takes seconds, so it is adapted only once something compiles."""
    from .logits import graphs

    graphs.install()
    return compile(*args, **kwargs)
