"""Tell the pager what Inductor's generated code does, which no dispatch mode sees."""

import contextlib
import copy
from functools import partial
from typing import Any

import torch

from ..memory.mode import Pagers
from ..warn import warn_once
from .wrapping import listed, wrapped


def _empty(kind: str, _: object, size: Any, stride: Any, dtype: torch.dtype) -> Any:
    return torch.empty_strided(size, stride, dtype=dtype, device=kind)


def _before_writes(pagers: Pagers, tensors: list[Any]) -> None:
    """A CPU's kernel takes its addresses in C, so its writes are announced here."""
    for pager in pagers:
        for page in pager.pages_of(tensors):
            page.before_write()


def _compile(
    pagers: Pagers, original: Any, backend: Any, *args: Any, **kwargs: Any
) -> Any:
    """Turn off CUDA graphs, which take addresses unseen."""
    from torch._inductor import config

    if pagers.policy.limit is None:
        return original(backend, *args, **kwargs)
    if backend.config.get("triton.cudagraphs", config.triton.cudagraphs):
        warn_once(
            "step_memory_limit turned Inductor's CUDA graphs off, since they keep "
            "tensors in a pool of their own, where nothing can move."
        )
    backend = copy.copy(backend)
    backend.config = {**backend.config, "triton.cudagraphs": False}
    return original(backend, *args, **kwargs)


def watch_inductor(pagers: Pagers, undo: contextlib.ExitStack) -> None:
    backend, guards = torch._TorchCompileInductorWrapper, torch._C._dynamo.guards
    undo.enter_context(wrapped(backend, "__call__", partial(_compile, pagers)))
    hooks = torch._inductor_write_hooks  # type: ignore[attr-defined]
    undo.enter_context(listed(hooks, partial(_before_writes, pagers)))
    # The generated code allocates with these functions.
    for kind in ("cpu", "cuda", "xpu"):
        if hasattr(guards, name := f"_empty_strided_{kind}"):
            undo.enter_context(wrapped(guards, name, partial(_empty, kind)))
