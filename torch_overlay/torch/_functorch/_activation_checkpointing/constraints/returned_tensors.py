"""Keep the backward from reading a result that the caller is free to overwrite.

The caller may edit a result in place before the backward, unless autograd has saved
it. A budget must not take that freedom away, and the version counter will not always
catch the edit: a returned view does not share the counter of a saved base.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.utils._ordered_set import OrderedSet

from ..graphs.joint import JointGraph, trace_backward
from ..graphs.nodes import base_of, is_tensor, on_copy, view_source
from .base import Constraint, SavedValues


def _bases(nodes: Iterable[Any]) -> OrderedSet[Node]:
    """The tensors behind ``nodes`` that the graph allocates."""
    bases = (base_of(node) for node in nodes if isinstance(node, torch.fx.Node))
    return OrderedSet(b for b in bases if is_tensor(b) and b.op == "call_function")


def editable_results(joint: JointGraph) -> OrderedSet[Node]:
    """The bases of results that some plan could save, but the default plan does not."""
    ops = (n for n in joint.graph.nodes if n.op != "output" and not view_source(n))
    read = _bases(arg for op in ops for arg in op.all_input_nodes)
    results = _bases(joint.results()) & read
    return results and results - _bases(joint.default_plan())


class ReturnedTensors(Constraint):
    def prepare(self, joint: JointGraph) -> None:
        if not joint.keeps_default_plan:
            # If ``repair`` will need the default plan, cache it before any graph edits.
            editable_results(joint)

    def repair(self, joint: JointGraph, saved: SavedValues) -> None:
        """Return a copy of each editable tensor that the plan saves."""
        if joint.keeps_default_plan:
            return
        reads = trace_backward(joint.node_info, saved.tensors).reads
        if not (shared := editable_results(joint) & _bases(reads)):
            return
        graph, outputs = joint.graph, joint.outputs()
        with graph.inserting_before(graph.output_node()):
            copies = {}
            for base in shared:
                # Unlike clone, copy keeps any gaps in the strides, which views rely on.
                copy, value = torch.ops.aten.copy.default, base.meta["val"].detach()
                copies[base] = graph.call_function(copy, (base, base))
                copies[base].meta["val"] = copy(value, value)
            for index, result in enumerate(joint.results()):
                if isinstance(result, torch.fx.Node) and base_of(result) in shared:
                    outputs[index] = on_copy(result, copies)
        graph.output_node().args = (outputs,)
