"""Compile a function as one graph, and give up quietly where that cannot be done."""

import itertools
import types
from collections.abc import Callable
from typing import Any

import torch

from .process import in_backward


# A caller is given up if this many of its latest calls have compiled.
_MOST_COMPILES, _LATEST_CALLS = 8, 12
_numbers = itertools.count()


class Uncompilable(Exception):
    """The call has not run. The text says why."""


def _private_copy(function: Callable[..., Any]) -> types.FunctionType:
    """Dynamo keeps graphs by code object, and what it knows of their sizes by name."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_numbers)}")
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)


def _reason(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    stack = getattr(error, "real_stack", None)
    place = f", at {stack[-1].filename}:{stack[-1].lineno}" if stack else ""
    return f"Dynamo cannot compile it{place}: {lines[0].rstrip('.')}"


class CompileRate:
    """How often the latest calls of one caller have compiled."""

    def __init__(self) -> None:
        self._bits = 0

    def note(self, has_compiled: bool) -> None:
        self._bits = (self._bits << 1 | has_compiled) % (1 << _LATEST_CALLS)

    def is_endless(self) -> bool:
        return self._bits.bit_count() >= _MOST_COMPILES


class OneGraph:
    """A graph break is a failure, so a call that fails to compile has had no effect."""

    def __init__(self, function: Callable[..., Any], backend: str) -> None:
        function = _private_copy(function)
        self._code, self._compiled = (
            function.__code__,
            torch.compile(function, backend=backend),
        )
        self._failure: str | None = None

    def _graphs(self) -> int:
        return len(torch._dynamo.eval_frame._debug_get_cache_entry_list(self._code))

    def __call__(self, rate: CompileRate, *args: Any) -> Any:
        """Raises ``Uncompilable`` if the caller has to run the function itself."""
        # A checkpoint's second run must do what its first did.
        if not in_backward():
            if rate.is_endless():
                self._failure = "it would be compiled again at almost every call"
            if self._failure is not None:
                raise Uncompilable(self._failure)
        before = self._graphs()
        try:
            with (
                torch._dynamo.error_on_graph_break(True),
                # DDP overlaps its all-reduces between regions, so none need be split.
                # And copies of a block may each differ in some number.
                torch._dynamo.config.patch(optimize_ddp=False, recompile_limit=256),
                # Eager code may retain its graph in any backward, not only the first,
                # and runs its backward outside of autocast.
                torch._functorch.config.patch(
                    donated_buffer=False, backward_pass_autocast="off"
                ),
            ):
                return self._compiled(*args)
        except (
            torch._dynamo.exc.TorchDynamoException,
            torch._dynamo.exc.FailOnRecompileLimitHit,
        ) as error:
            if isinstance(
                cause := getattr(error, "inner_exception", None),
                MemoryError | torch.OutOfMemoryError,
            ):
                raise cause from None
            self._failure = _reason(error)
        finally:
            rate.note(self._graphs() > before)
        raise Uncompilable(self._failure)
