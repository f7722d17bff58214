"""Tell the pager what Inductor's generated code does, which no dispatch mode sees."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from ..memory.mode import Pagers
from ..warn import warn_once
from .wrapping import wrapped


def _empty(kind: str, _: object, size: Any, stride: Any, dtype: torch.dtype) -> Any:
    return torch.empty_strided(size, stride, dtype=dtype, device=kind)


class InductorWatch:
    def __init__(self, pagers: Pagers, undo: contextlib.ExitStack) -> None:
        self._pagers, self._undo, self._watches_calls = pagers, undo, False
        backend, guards = torch._TorchCompileInductorWrapper, torch._C._dynamo.guards
        undo.enter_context(wrapped(backend, "__call__", self._compile))
        # The generated code allocates with these functions.
        for kind in ("cpu", "cuda", "xpu"):
            if hasattr(guards, name := f"_empty_strided_{kind}"):
                undo.enter_context(
                    wrapped(guards, name, functools.partial(_empty, kind))
                )
        if "torch._inductor.output_code" in sys.modules:  # importing it takes seconds
            self._watch_calls()

    def _watch_calls(self) -> None:
        from torch._inductor.output_code import CompiledFxGraph

        if not self._watches_calls:
            self._watches_calls = True
            self._undo.enter_context(wrapped(CompiledFxGraph, "__call__", self._call))

    def _call(self, original: Callable[..., Any], graph: Any, inputs: Any) -> Any:
        """A CPU's kernel takes its addresses in C, so its writes are announced here."""
        for pager in self._pagers if graph.mutated_input_idxs else ():
            for page in pager.pages_of(inputs[i] for i in graph.mutated_input_idxs):
                page.before_write()
        return original(graph, inputs)

    def _compile(
        self, original: Callable[..., Any], backend: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Turn off CUDA graphs and the fast launcher, which take addresses unseen."""
        from torch._inductor import config

        self._watch_calls()
        if self._pagers.policy.limit is None:
            return original(backend, *args, **kwargs)
        if backend.config.get("triton.cudagraphs", config.triton.cudagraphs):
            warn_once(
                "step_memory_limit turned Inductor's CUDA graphs off, since they keep "
                "tensors in a pool of their own, where nothing can move."
            )
        # This setting is read at a kernel's first launch, so it has to stay off.
        if hasattr(config, "use_fast_triton_launcher"):
            config.use_fast_triton_launcher = False
        backend = copy.copy(backend)
        backend.config = {**backend.config, "triton.cudagraphs": False}
        return original(backend, *args, **kwargs)
