"""Keep a first compile's joint graph, to cut it again for its share with no tracing.

The second compile is a *guest* of the first: it runs behind the same Dynamo guards, and
checks its own limits on the sizes at each call. This is done for ``aot_eager``, where
tracing is most of a compile. Other backends set up state of their own around
AOTAutograd, so Dynamo compiles their graphs again.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.callback import CallbackTrigger
from torch._dynamo.utils import counters, get_metrics_context, preserve_rng_state
from torch._functorch import config
from torch._functorch._aot_autograd.graph_compile import aot_stage2_compile
from torch._guards import compile_context, CompileContext, tracing, TracingContext
from torch.fx._lazy_graph_module import _LazyGraphModule, _use_lazy_graph_module
from torch.utils._python_dispatch import _disable_current_modes

from .calls import BoxedFunction


def _copy_of(module: torch.fx.GraphModule) -> torch.fx.GraphModule:
    graph = torch.fx.Graph()
    graph.set_codegen(module.graph._codegen)
    copies: dict[torch.fx.Node, torch.fx.Node] = {}
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    result = _LazyGraphModule(module, graph)
    result.meta = dict(module.meta)
    return result


class Trace:
    """AOTAutograd's state after its first stage. It serves one more compile."""

    def __init__(self, state: Any, capture: Any, compilers: Sequence[Any]) -> None:
        """The second stage edits what it is given, so this takes copies."""
        self.metadata = copy.copy(state.fw_metadata)
        for name, value in vars(state.fw_metadata).items():
            if isinstance(value, (dict, list, set)):
                setattr(self.metadata, name, copy.copy(value))
        self._state = dataclasses.replace(state, fw_metadata=self.metadata)
        self._capture = dataclasses.replace(
            capture,
            graph_module=_copy_of(capture.graph_module),
            updated_flat_args=tuple(map(list, capture.updated_flat_args)),
        )
        self._compilers, self._config = compilers, config.get_config_copy()
        self._tracing, self._compile = TracingContext.get(), CompileContext.get()

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """As things stand when Dynamo calls its backend."""
        callbacks = torch._dynamo.callback_handler.install_callbacks
        with (
            torch._dynamo.convert_frame.compile_lock,
            _disable_current_modes(),
            torch._C.DisableTorchFunction(),
            tracing(self._tracing),
            compile_context(self._compile),
            get_metrics_context(),
            callbacks(CallbackTrigger.DYNAMO, str(self._compile.compile_id)),
        ):
            yield

    def compile(
        self, fake_args: Sequence[object]
    ) -> tuple[BoxedFunction, Callable[[Sequence[Any]], bool]]:
        """The function, and its guards as a test of a call's arguments."""
        if config.get_config_copy() != self._config:
            raise RuntimeError("the config has changed since the graph was traced")
        mode: Any = self._tracing.fake_mode
        env, places = mode.shape_env, _places_of_sizes(fake_args)
        env.frozen, known = False, len(env.guards)
        with (
            torch.autograd.set_multithreading_enabled(False),
            torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing(),
            _use_lazy_graph_module(True),
            preserve_rng_state(),
            mode,
            enable_python_dispatcher(),
        ):
            function, _ = aot_stage2_compile(
                self._state, self._capture, *self._compilers
            )
        counters["aot_autograd"]["cut_again"] += 1
        sizes = [fake_args[place] for place in places]
        guards = env.get_pruned_guards(sizes)
        if any(guard not in guards for guard in env.guards[known:]):
            raise RuntimeError("a guard is on a size that the graph is not given")
        text = env.produce_guards_expression(sizes, guards=guards) if sizes else None
        code = compile(text or "True", "<guards>", "eval")

        def admits(args: Sequence[Any]) -> bool:
            return env.evaluate_guards_expression(code, [args[i] for i in places])

        return function, admits


def _places_of_sizes(args: Sequence[object]) -> list[int]:
    sizes = ((i, arg) for i, arg in enumerate(args) if isinstance(arg, torch.SymInt))
    return [place for place, size in sizes if size.node.hint is not None]
