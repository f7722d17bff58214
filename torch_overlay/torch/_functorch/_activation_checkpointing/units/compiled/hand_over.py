"""Give each parameter its gradient as soon as a compiled backward has computed it.

A compiled backward returns all of its gradients at once. Under accumulation they then
exist twice, and a hook that steps the optimizer and drops each one runs too late to
save anything. So an op after each gradient *hands it over* to the parameter's own
``AccumulateGrad`` node, and the backward returns a placeholder, which a hook removes.

That is done only where eager mode would do the same at that point: the call is the
parameter's only user in this backward, and nothing waits to see or change the gradient.
Otherwise the op keeps the gradient, and the hook returns it to autograd as usual.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ...graphs.nodes import is_tensor
from ...graphs.partitioner import is_primal
from ...graphs.planning_graph import HandOver, PlanningGraph


# By ``_place``. A parameter's hook may run a backward inside another.
_deliveries: weakref.WeakValueDictionary[tuple[int, int], "Delivery"]
_deliveries = weakref.WeakValueDictionary()
# The hooks that have run early, and must not run again when autograd gets to them. By
# the id of their dict: that dict, its contents, and the handle of the hook that
# restores them.
_silenced: dict[int, tuple[dict[int, Any], dict[int, Any], Any]] = {}


def _place() -> tuple[int, int]:
    return threading.get_ident(), torch._C._current_graph_task_id()


@torch.library.custom_op("step_memory::hand_over", mutates_args=())
def _hand_over(gradient: Tensor, edge: int, edges: int, is_in_order: bool) -> Tensor:
    if (delivery := _deliveries.get(_place())) is None:
        raise RuntimeError(
            "step_memory_limit compiled this backward to accumulate its gradients in "
            "place, which only autograd's own engine can run. Turn compiled autograd "
            "on before the first step, or not at all."
        )
    return delivery.take(gradient, edge, edges, is_in_order)


@_hand_over.register_fake
def _placeholder(gradient: Tensor, *_: object) -> Tensor:
    return gradient.new_empty_strided(gradient.shape, [0] * gradient.dim())


def _storage(node: Node) -> int | None:
    value = node.meta.get("val")
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return value.untyped_storage()._cdata if is_dense else None  # type: ignore[union-attr]


def parameter_gradients(joint: PlanningGraph) -> dict[int, Node]:
    """The parameters whose gradients can be handed over, by their index as inputs."""
    primals = list(filter(is_primal, joint.node_info.inputs))
    # Tensor subclasses and effects change which input of autograd's node a primal is.
    kinds = {type(primal.meta.get("desc")).__name__ for primal in primals}
    if kinds != {"PlainAOTInput"} or len(primals) != len(joint.gradients()):
        return {}
    static = joint.node_info.static_lifetime_input_nodes
    return {
        place: primal
        for place, (primal, gradient) in enumerate(zip(primals, joint.gradients()))
        if gradient is not None and primal in static
        if _storage(primal) is not None and _storage(gradient) is not None
        if primal.meta["val"].numel()
    }


def handing_over(joint: PlanningGraph) -> HandOver:
    primals = list(filter(is_primal, joint.node_info.inputs))
    edges = [place for place, primal in enumerate(primals) if is_tensor(primal)]
    storages = {i: _storage(node) for i, node in parameter_gradients(joint).items()}
    # Inductor may read a parameter later than the graph does.
    is_in_order = not joint.inductor

    def edit(backward: GraphModule) -> None:
        graph, output = backward.graph, backward.graph.output_node()
        results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
        readers = {_storage(arg): n for n in graph.nodes for arg in n.all_input_nodes}
        last_input = graph.find_nodes(op="placeholder")[-1]
        for place, storage in storages.items():
            # A hook may update the parameter, so its last reader has to come first.
            gradient, reader = results[place], readers.get(storage, output)
            after = max(gradient, last_input, gradient if reader is output else reader)
            arguments = gradient, edges.index(place), len(edges), is_in_order
            with graph.inserting_after(after):
                op = torch.ops.step_memory.hand_over.default
                results[place] = graph.call_function(op, arguments)
            with (value := gradient.meta["val"]).fake_mode:
                results[place].meta["val"] = _placeholder(value)
        output.args = (tuple(results),)
        backward.recompile()

    return HandOver(frozenset(storages), edit)


def _users() -> Counter[Any]:
    """How many edges lead to each node of the backward that is running.

    It is empty if that backward does not simply accumulate into all of its leaves.
    """
    users: Counter[Any] = Counter()
    if not (running := list(torch.autograd.graph._running_backwards.values())):
        return users
    roots, args, options = running[-1]
    has_inputs = len(args) != 4 or args[3]
    if has_inputs or not options.get("accumulate_grad") or torch.is_grad_enabled():
        return users
    stack = list(map(torch.autograd.graph._get_grad_fn_or_grad_acc, roots))
    while stack:
        users[node := stack.pop()] += 1
        if users[node] == 1:
            stack += [after for after, _ in node.next_functions if after]
    return users


def _has_prehooks(node: Any) -> bool:
    """Whether the node has a pre-hook from Python.

    Such hooks share one dict, which is reachable only through the handle of a new one.
    """
    with node.register_prehook(lambda _: None) as handle:
        return len(handle.hooks_dict_ref()) > 1


def _wait_before_its_hooks(node: Any, device: torch.device) -> None:
    """Make the node's hooks wait for the gradient that it has just accumulated.

    Autograd will give it None, and waits for no stream on behalf of None. But it still
    runs the node's hooks, on the node's own stream, and DDP's then reads the gradient.
    """
    if device.type == "cpu":
        return
    event = torch.accelerator.current_stream(device).record_event()

    def wait(_: object) -> None:
        handle.remove()
        torch.accelerator.current_stream(device).wait_event(event)

    handle = node.register_prehook(wait)


def _restore_hooks(key: int) -> None:
    if key in _silenced:
        hooks, contents, handle = _silenced.pop(key)
        hooks.update(contents)
        handle.remove()


def abandon_backward() -> None:
    """Restore the silenced hooks, after a backward has raised."""
    for key in list(_silenced):
        _restore_hooks(key)


class Delivery:
    """One run of a compiled backward that hands its gradients over."""

    def __init__(self, node: Any) -> None:
        users, edges = _users(), [edge for edge, _ in node.next_functions]
        is_sole = [node in users and users[edge] == 1 for edge in edges]
        self._edges = [edge if flag else None for edge, flag in zip(edges, is_sole)]
        # By the address of each placeholder, what autograd gets instead.
        self._results: dict[int, tuple[Tensor, Tensor | None]] = {}
        # The bytes of the gradients that stay, beyond those that there were before.
        self.kept = 0
        self._dispatch_keys = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )
        _deliveries[_place()] = self

    def _receiver(self, gradient: Tensor, edge: int, edges: int) -> Any:
        node = self._edges[edge] if edges == len(self._edges) else None
        param = getattr(node, "variable", None)
        if param is None or param._backward_hooks or _has_prehooks(node):
            return None
        dtype = getattr(param, "grad_dtype", param.dtype)
        expected = param.shape, dtype, param.device
        return (
            node
            if (gradient.shape, gradient.dtype, gradient.device) == expected
            else None
        )

    def take(
        self, gradient: Tensor, edge: int, edges: int, is_in_order: bool
    ) -> Tensor:
        node, result = self._receiver(gradient, edge, edges), None
        hooks = node and node.variable._post_accumulate_grad_hooks
        if node is None or (hooks and not is_in_order):
            result = gradient if is_in_order else gradient.clone()  # Inductor reuses it
            self.kept += gradient.nbytes
        else:
            had_one = node.variable.grad is not None
            # An op's kernel runs with autograd off, which a hook would not expect.
            with torch._C._ForceDispatchKeyGuard(*self._dispatch_keys):
                node(gradient)
            _wait_before_its_hooks(node, gradient.device)
            self.kept += gradient.nbytes * (
                not had_one and node.variable.grad is not None
            )
            if hooks:
                key = id(hooks)
                handle = node.register_hook(lambda *_: _restore_hooks(key))
                _silenced[key] = hooks, dict(hooks), handle
                hooks.clear()
        placeholder = _placeholder(gradient)
        self._results[placeholder.data_ptr()] = placeholder, result
        return placeholder

    def finish(self, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        """``gradients``, with no placeholder left."""
        results, self._results = self._results, {}
        found = []
        for gradient in gradients:
            is_dense = gradient is not None and gradient.layout == torch.strided
            address = gradient.data_ptr() if is_dense else None  # type: ignore[union-attr]
            found.append(results.pop(address, (None, gradient))[1])  # type: ignore[arg-type]
        if results:
            raise RuntimeError(
                "step_memory_limit cannot accumulate this graph's gradients in place, "
                "since the compiler's backend has copied a result of its backward."
            )
        return tuple(found)
