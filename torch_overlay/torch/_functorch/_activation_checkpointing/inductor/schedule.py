"""The memory of a plan under Inductor, from the code that Inductor would generate.

Fusion, layouts, reordering and the reuse of buffers all move the peak, and change with
every release. So nothing is imitated: both passes are lowered, as far as their Python
wrappers. No kernel is compiled. ``dry_run`` then follows the wrappers' allocations.
"""

import contextlib
from typing import Any

import torch
from torch._dynamo.utils import preserve_rng_state
from torch._functorch import config, partitioners
from torch._functorch._aot_autograd.graph_compile import collect_fw_donated_buffer_idxs
from torch._functorch.partitioners import raise_getitems
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import is_sym_node

from ..constraints import repair_plan
from ..graphs.nodes import is_tensor
from ..graphs.partitioner import is_tangent
from ..graphs.planning_graph import PlanningGraph
from ..graphs.sizes import Sizes
from ..kernels.calls import KernelCall, UNKNOWN
from ..kernels.probe import has_other_ranks
from ..memory_model.graph import MemoryGraph
from ..memory_model.plan import Footprint
from .benchmarks import without_collectives
from .dry_run import DryRun, Wrapper
from .order import mark_passes, planned_order


def _inputs(module: GraphModule) -> list[Node]:
    return module.graph.find_nodes(op="placeholder")


def _outputs(module: GraphModule) -> list[Any]:
    return list(module.graph.output_node().args[0])  # type: ignore[arg-type]


def _values(nodes: list[Any]) -> list[Any]:
    return [node.meta.get("val") if node is not None else None for node in nodes]


def _custom_ops(module: GraphModule) -> list[Node]:
    return [
        node
        for node in module.graph.nodes
        if isinstance(node.target, torch._ops.OpOverload)
        and node.target.namespace not in ("aten", "prims")
    ]


def _split(
    module: GraphModule, tensors: list[Node], scalars: list[Node], num_fwd_outputs: int
) -> tuple[GraphModule, GraphModule]:
    """The forward and the backward that the partitioner would make of a plan."""
    forward, backward = partitioners._extract_fwd_bwd_modules(
        module, tensors, scalars, num_fwd_outputs=num_fwd_outputs
    )
    if partitioners.has_recomputable_rng_ops(module):
        forward, backward = partitioners.functionalize_rng_ops(
            module, forward, backward, len(scalars)
        )
    backward = partitioners.reordering_to_mimic_autograd_engine(backward)
    return raise_getitems(forward), raise_getitems(backward)


def _lower(
    module: GraphModule, inputs: list[Any], visible: int, donated: list[int] | None
) -> tuple[Wrapper, list[Any]]:
    """The wrapper and its outputs, of which the first ``visible`` keep their strides.

    ``donated`` lists the inputs that a backward may overwrite; it is None in a forward.
    """
    from torch._inductor import compile_fx, lowering
    from torch._inductor.debug import DebugContext
    from torch._inductor.graph import GraphLowering

    lowerings = {**lowering.lowerings, **getattr(lowering, "user_lowerings", {})}
    for node in module.graph.nodes:
        node.meta = dict(node.meta)  # the two passes share their saved nodes' meta
        # register_custom_op_autotuning, whose lowering wraps the op, has no off switch.
        wrapped = getattr(lowerings.get(node.target), "__wrapped__", None)
        if wrapped is node.target and has_other_ranks():
            raise NotImplementedError(f"autotuning {wrapped} may run collectives")
    module.graph.output_node().meta["user_visible_output_idxs"] = [
        i for i, node in enumerate(_outputs(module)[:visible]) if node is not None
    ]
    compile_fx.view_to_reshape(module)
    fake_mode = compile_fx.fake_tensor_prop(module, inputs)
    compile_fx._recursive_record_original_output_strides(module)
    with V.set_fake_mode(fake_mode), DebugContext():
        compile_fx._recursive_post_grad_passes(module, is_inference=False)
        graph = GraphLowering(
            module, inputs, fake_mode.shape_env, is_backward=donated is not None
        )
        graph.bw_donated_idxs = donated
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            source = graph.codegen()[0].value
    return Wrapper(source, dict(graph.constants)), graph.graph_outputs


def _with_strides_of(value: Any, output: Any) -> Any:
    """A saved tensor as the forward really lays it out: channels last, say."""
    if not isinstance(value, torch.Tensor) or not output.has_tensor_output():
        return value
    env = value.fake_mode.shape_env  # type: ignore[attr-defined]
    strides = [
        env.create_symintnode(s, hint=None)
        if getattr(s, "free_symbols", ())
        else int(s)
        for s in output.get_stride()
    ]
    if list(map(str, strides)) == list(map(str, value.stride())):
        return value
    return value.new_empty_strided(value.shape, strides)


class InductorSchedule:
    """One plan, lowered once. Its footprint can then be computed for any sizes."""

    def __init__(self, joint: PlanningGraph, plan: list[Node]) -> None:
        self._custom_ops = _custom_ops(joint.module)
        joint = joint.copy()
        plan = joint.named(plan)
        saved = repair_plan(
            joint,
            [node for node in plan if not is_sym_node(node)],
            [node for node in plan if is_sym_node(node)],
        )
        results = self._results = joint.num_fwd_outputs
        forward, backward = _split(joint.module, saved.tensors, saved.scalars, results)
        mark_passes(forward, backward, is_planned=True)
        outputs, wanted = _outputs(forward), _inputs(backward)
        place = {node.name: i for i, node in enumerate(outputs) if i >= results}
        # For each input of the backward, the output of the forward that it is, if any.
        self._sources = [place.get(node.name) for node in wanted]
        self._is_tangent = list(map(is_tangent, wanted))
        self._arguments = _values(_inputs(forward)), _values(wanted)
        donated = []
        if config.donated_buffer:
            tensors = [
                n if is_tensor(n) and not is_tangent(n) else None for n in wanted
            ]
            donated = collect_fw_donated_buffer_idxs(
                self._arguments[0],
                _values(outputs[:results]),
                _values(_outputs(backward)),
                _values(tensors),
            )
        options = {"triton.autotune_at_compile_time": False, "trace.enabled": False}
        alone = without_collectives() if has_other_ranks() else contextlib.nullcontext()
        with preserve_rng_state(), torch._inductor.config.patch(options), alone:
            with planned_order(forward):
                self._forward, laid_out = _lower(
                    forward, self._arguments[0], results, None
                )
            inputs = [
                value if source is None else _with_strides_of(value, laid_out[source])
                for value, source in zip(self._arguments[1], self._sources)
            ]
            visible = len(_outputs(backward))
            visible *= torch._inductor.config.bw_outputs_user_visible
            with planned_order(backward):
                self._backward, _ = _lower(backward, inputs, visible, donated)

    def footprint(self, graph: MemoryGraph, sizes: Sizes, room: float) -> Footprint:
        """``room`` is the most bytes that measuring a kernel may take."""
        # The wrapper passes plain numbers, so only the graph shows which are invented.
        calls = (KernelCall.of_node(sizes, node) for node in self._custom_ops)
        unprobed = {call.target for call in calls if UNKNOWN in call.arguments()}
        with DryRun(sizes, lambda op: 0 if op in unprobed else room) as run:
            inputs = list(map(run.make_up, self._arguments[0]))
            run.ignore_what_is_held()
            outputs = run.call(self._forward, list(inputs))
            forward = run.take_peak()
            saved = [None if i is None else outputs[i] for i in self._sources]
            held = run.bytes_of(saved)
            kept = outputs[: self._results] if graph.caller_keeps_results else []
            del outputs
            run.take_peak()
            for i, source in enumerate(self._sources):
                if source is None:
                    saved[i] = run.make_up(self._arguments[1][i])
            # Autograd holds the tangents until the backward returns.
            kept += [value for value, flag in zip(saved, self._is_tangent) if flag]
            kept += run.call(self._backward, saved)
            at_the_end = run.held + graph.gradient_copies
            return Footprint(forward, held, max(run.take_peak(), at_the_end))
