"""Let the AOTAutograd cache hold graphs of the ``aot_eager`` backend.

An entry of that cache names its two passes by their keys in Inductor's cache. Here the
pickled nodes of a pass take the place of its key. Their fake values are left out, which
``GraphPickler`` would take as long to rebuild as tracing does.
"""

import io
import logging
import operator
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._inductor.output_code import OutputCode
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes

from ..units.compiled.request import current_request


log = logging.getLogger(__name__)


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> tuple[bool, str] | None:
        """True and the name for a node; False and the path for an op."""
        if isinstance(value, Node):
            return True, value.name
        if isinstance(value, OpOverload):
            return False, str(value)
        if isinstance(value, HigherOrderOperator):
            if "rng_state" not in value.name():  # the others refer to tables or graphs
                raise pickle.PicklingError(f"{value.name()} is not self-contained")
            return False, f"higher_order.{value.name()}"
        return None


class EagerCode(NamedTuple):
    data: bytes

    @staticmethod
    def of(module: GraphModule) -> "EagerCode":
        nodes = module.graph.nodes
        names = (node.target for node in nodes if node.op == "get_attr")
        constants = {name: getattr(module, name) for name in names}
        if any(type(value) is not torch.Tensor for value in constants.values()):
            raise pickle.PicklingError("it has attributes other than tensors")
        pickler = _Pickler(file := io.BytesIO())
        with _disable_current_modes():
            pickler.dump((constants, len(nodes)))
        for node in nodes:
            pickler.dump((node.op, node.target, node.args, node.kwargs, node.name))
        return EagerCode(file.getvalue())

    def module(self) -> GraphModule:
        graph = Graph()
        nodes: dict[str, Node] = {}

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: tuple[bool, str]) -> object:
                is_node, name = key
                return nodes[name] if is_node else operator.attrgetter(name)(torch.ops)

        unpickler = Unpickler(io.BytesIO(self.data))
        with _disable_current_modes():
            constants, count = unpickler.load()
        for _ in range(count):
            *_, name = fields = unpickler.load()
            nodes[name] = graph.create_node(*fields)
        return torch.fx._lazy_graph_module._LazyGraphModule(constants, graph)


def _nop() -> Callable[..., Any]:
    from torch._dynamo.backends.debugging import boxed_nop

    return boxed_nop


class _LoadedPass:
    """Stands in for a pass of a cache entry that would be loaded from Inductor's."""

    def __init__(self, stored: Any) -> None:
        vars(self).update(vars(stored))
        self._code: EagerCode = stored.fx_graph_cache_info[0]

    def load(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        module = self._code.module()
        module.real_recompile()  # type: ignore[operator]
        return _nop()(module, inputs)

    def post_compile(self, run: Callable[..., Any], _: object) -> Callable[..., Any]:
        return torch._dynamo.disable(run)


def make_loadable(entry: Any) -> None:
    if isinstance(entry.compiled_fw.fx_graph_cache_info[0], EagerCode):
        entry.compiled_fw = _LoadedPass(entry.compiled_fw)
        entry.compiled_bw = _LoadedPass(entry.compiled_bw)


class EagerCompiler(SerializableAOTDispatchCompiler):  # type: ignore[type-arg]
    """A compiler of the one class for which AOTAutograd uses its cache."""


def cacheable_compilers() -> tuple[Any, Any]:
    """Two compilers like ``boxed_nop``, for one graph's forward and backward."""
    records = []

    def compile(module: GraphModule, inputs: Sequence[Any]) -> Any:
        if (request := current_request.get()) is not None:  # not in a lazy backward
            records.append(request.record)
        run = _nop()(module, inputs)
        if records and records[-1] is not None and records[-1].compile is not None:
            try:
                run._fx_graph_cache_key = EagerCode.of(module)
            except Exception:
                log.debug("A graph cannot be cached", exc_info=True)
        return run

    return EagerCompiler(OutputCode, compile), EagerCompiler(OutputCode, compile)
