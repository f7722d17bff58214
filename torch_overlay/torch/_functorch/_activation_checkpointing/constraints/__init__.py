"""The rules that keep gradients right, whatever the partitioner chooses to save."""

# isort: skip_file

from contextlib import AbstractContextManager

from torch._functorch import config
from torch.fx import Node

from ..graphs.joint import JointGraph
from .base import Constraint, SavedValues
from .must_save import MustSave
from .updated_inputs import UpdatedInputs
from .random_ops import RandomOps
from .returned_tensors import ReturnedTensors


CONSTRAINTS: tuple[Constraint, ...] = (
    MustSave(),
    UpdatedInputs(),
    RandomOps(),
    ReturnedTensors(),
    # The order matters: each rule checks what the repairs before it have done.
)


def sizing_opaque_objects() -> AbstractContextManager[None]:
    """Count an opaque object as 0 bytes, as the min-cut does, instead of raising."""
    name = "unsafe_treat_script_objects_as_zero_size"
    return config.patch({name: True} if hasattr(config, name) else {})


def prepare_graph(joint: JointGraph) -> None:
    for constraint in CONSTRAINTS:
        constraint.prepare(joint)


def repair_plan(
    joint: JointGraph, tensors: list[Node], scalars: list[Node]
) -> SavedValues:
    """Edit the two lists of saved nodes, and the graph, until they keep every rule."""
    saved = SavedValues(tensors, scalars)
    with sizing_opaque_objects():
        for constraint in CONSTRAINTS:
            constraint.repair(joint, saved)
    return saved
