"""Compile a function as one graph, and give up quietly where that cannot be done."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch._activation_checkpointing.graphs.autograd_nodes import in_backward
from torch._functorch._activation_checkpointing.session.unseen import wrapped

from ..process import with_its_own_code


# A caller is given up if this many of its latest calls have compiled.
_MOST_COMPILES, _LATEST_CALLS = 8, 12
_DYNAMO_SETTINGS = {"optimize_ddp": False, "recompile_limit": 256}


class Uncompilable(Exception):
    """The call has not run. The text says why."""


@contextlib.contextmanager
def _leaving_generators_alone() -> Iterator[None]:
    """A compile ends by setting each generator back, though it has drawn nothing.

    That would make a data loader's thread repeat what it has drawn meanwhile.
    """
    thread = threading.get_ident()

    def in_other_threads(setter: Callable[..., None], *args: Any) -> None:
        if threading.get_ident() != thread:
            setter(*args)

    with contextlib.ExitStack() as undo:
        undo.enter_context(wrapped(random, "setstate", in_other_threads))
        for owner in (torch.random, torch.cuda):
            undo.enter_context(wrapped(owner, "set_rng_state", in_other_threads))
        yield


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
        function = with_its_own_code(function)
        self._code = function.__code__
        self._compiled = torch.compile(function, backend=backend)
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
                _leaving_generators_alone(),
                torch._dynamo.error_on_graph_break(True),
                torch._dynamo.config.patch(_DYNAMO_SETTINGS),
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
            cause = getattr(error, "inner_exception", error)
            if isinstance(cause, MemoryError | torch.OutOfMemoryError):
                raise cause from None
            self._failure = _reason(cause)
            # They form a cycle with this frame, which holds every caller's tensors.
            error.__traceback__ = cause.__traceback__ = None
        finally:
            rate.note(self._graphs() > before)
        raise Uncompilable(self._failure)
