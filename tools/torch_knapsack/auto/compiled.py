"""Compile a function as one graph, and give up quietly where that cannot be done."""

import dataclasses
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn import functional

from .process import in_backward, version_of


# A caller is given up if this many of its latest calls have compiled.
_MOST_COMPILES, _LATEST_CALLS = 8, 12
_numbers = itertools.count()
_DYNAMO_SETTINGS = {
    # DDP overlaps its all-reduces between regions, so none need be split.
    "optimize_ddp": False,
    # The copies of a block may each differ in some number.
    "recompile_limit": 256,
}
# Python code inside a checkpoint then runs once, and not again in the backward.
# Torch 2.9 has no such setting, and leaves a checkpoint with side effects uncompiled.
_RUN_ONCE = "skip_fwd_side_effects_in_bwd_under_checkpoint"
if hasattr(torch._dynamo.config, _RUN_ONCE):
    _DYNAMO_SETTINGS[_RUN_ONCE] = True


class Uncompilable(Exception):
    """The call has not run. The text says why."""


def _private_copy(function: Callable[..., Any]) -> types.FunctionType:
    """Dynamo keeps graphs by code object, and what it knows of their sizes by name."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_numbers)}")
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)


def _updates_its_inputs(module: Any) -> bool:
    values = (
        n.meta.get("example_value") for n in module.graph.find_nodes(op="placeholder")
    )
    return any(isinstance(v, Tensor) and version_of(v) for v in values) or any(
        node.target in (functional.batch_norm, functional.instance_norm)
        for node in module.graph.nodes
    )


@dataclasses.dataclass(frozen=True)
class _Checked:
    """A backend that turns down a graph whose results would not be eager mode's."""

    backend: str

    def __call__(self, module: GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
        checkpoint = torch.ops.higher_order.tag_activation_checkpoint
        for node in module.graph.find_nodes(op="call_function", target=checkpoint):
            # Eager mode updates running statistics twice there, and a graph only once.
            if _updates_its_inputs(module.get_submodule(node.args[0].target)):
                raise Uncompilable("it updates a buffer inside a checkpoint")
        return torch._dynamo.lookup_backend(self.backend)(module, inputs)


def _reason(error: BaseException) -> str:
    if isinstance(error, Uncompilable):
        return str(error)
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
        self._code = function.__code__
        self._compiled = torch.compile(function, backend=_Checked(backend))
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
