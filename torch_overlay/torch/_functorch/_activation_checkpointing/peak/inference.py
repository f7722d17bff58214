"""Fit a graph that has no backward into some room, by slicing its large ops."""

from torch.fx import GraphModule
from torch.utils._ordered_set import OrderedSet

from ..graphs.partitioner import NodeInfo
from ..graphs.planning_graph import PlanningGraph
from ..graphs.sizes import Sizes
from ..inductor.order import mark_passes
from ..rewrites import enabled_rewrites
from ..settings import Settings
from .graph_model import peak_in_order


def _without_a_backward(module: GraphModule) -> PlanningGraph:
    """``module`` as a joint graph in which every node belongs to the forward."""
    nodes = list(module.graph.nodes)
    fields = {name: OrderedSet() for name in NodeInfo.__dataclass_fields__} | {  # type: ignore[var-annotated]
        "inputs": module.graph.find_nodes(op="placeholder"),
        "_required_fw_nodes": OrderedSet(nodes),
        "fw_order": {node: index for index, node in enumerate(nodes)},
    }
    outputs = len(module.graph.output_node().args[0])  # type: ignore[arg-type]
    info, settings = NodeInfo(**fields), Settings.read()  # type: ignore[arg-type]
    return PlanningGraph(
        module, info, outputs, False, _default_plan=[], settings=settings
    )


def _peak(joint: PlanningGraph, sizes: Sizes) -> int:
    return peak_in_order(joint.graph, sizes, lambda node: 0)


def fit_inference(module: GraphModule, sizes: Sizes, room: float) -> int:
    """Give ``module`` its fastest variant within ``room``, or else its lowest.

    Returns the peak of a call.
    """
    best = joint = _without_a_backward(module)
    if (peak := _peak(joint, sizes)) <= room:
        return peak
    with sizes.deferring_guards() as shared_guards:
        variants = [v for rewrite in enabled_rewrites() for v in rewrite(joint, sizes)]
    for variant in variants:
        with sizes.deferring_guards() as own_guards:
            built = variant.build()
        if (lower := _peak(built, sizes)) < peak:
            best, peak, guards = built, lower, shared_guards + own_guards
        if peak <= room:
            break
    if best is not joint:
        for add_guard in guards:
            add_guard()
        joint.adopt(best)
        mark_passes(module, module, is_planned=True)
    return peak
