"""The details of a ``PeakLimitError``: what keeps a graph's peak from going lower."""

from collections import Counter

from torch.fx import Node

from ..graphs.names import module_name, op_name
from ..graphs.nodes import is_tensor
from ..memory_model.at_peak import at_peak
from ..memory_model.plan import Plan
from ..peak_limit import format_peak_limit
from .graph_model import GraphModel
from .space import PlanSpace


_LISTED = 4
# The graph's results are mentioned only if they exceed this share of the peak.
_NOTABLE_SHARE = 0.05


def _shape(model: GraphModel, node: Node) -> str:
    if not is_tensor(node):
        return ""
    return str(list(model.sizes.spec(node.meta["val"]).shape))


def input_shapes(model: GraphModel) -> str:
    """The shapes of the inputs, without parameters and buffers if there are others."""
    info = model.joint.node_info
    inputs = [n for n in info.inputs if is_tensor(n) and n.meta["val"].dim()]
    data = [n for n in inputs if n not in info.static_lifetime_input_nodes]
    shapes = list(dict.fromkeys(_shape(model, node) for node in data or inputs))
    return ", ".join(shapes[:_LISTED] + ["..."] * (len(shapes) > _LISTED))


def returned_bytes_note(model: GraphModel, peak: int) -> str:
    graph = model.graph
    if (size := graph.bytes_of(graph.results)) <= _NOTABLE_SHARE * peak:
        return ""
    return (
        f"The graph returns {format_peak_limit(size)}. The caller is assumed to keep "
        "that through the backward, and a result that can take a gradient is given one "
        "of its own size. To drop both, compile a function that returns only the loss."
    )


def describe_floor(space: PlanSpace, plan: Plan) -> str:
    model = space.models[plan.variant]
    graph, peak = model.graph, at_peak(model.graph, space.estimate(plan))
    lines = ["", f"Input shapes: {input_shapes(model)}"]
    if peak.op is not None:
        node = model.op_nodes[peak.op]
        where = " in ".join(filter(None, (op_name(node), module_name(node))))
        side = "forward" if peak.in_forward else "backward"
        lines.append(f"The peak is in the {side}, at {where}. Largest there:")
        counts: Counter[str] = Counter()
        sizes: Counter[str] = Counter()
        for buffer, role in peak.roles.items():
            node = model.buffer_nodes[buffer]
            label = f"{_shape(model, node)} {op_name(node)} ({role})"
            counts[label] += 1
            sizes[label] += graph.sizes[buffer]
        counts["the kernel's own temporaries"] = 1
        sizes["the kernel's own temporaries"] = graph.ops[peak.op].workspace
        lines += [
            f"  {format_peak_limit(size)}: {counts[label]} x {label}"
            for label, size in (+sizes).most_common(_LISTED)
        ]
    lines.append(returned_bytes_note(model, plan.peak))
    return "\n".join(lines).rstrip()
