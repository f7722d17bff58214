"""The rules that keep gradients right under any plan, in the order that they apply."""

from .base import Constraint
from .must_save import MustSave
from .random_ops import RandomOps
from .returned_tensors import ReturnedTensors
from .updated_inputs import UpdatedInputs


CONSTRAINTS: tuple[Constraint, ...] = (
    MustSave(),
    UpdatedInputs(),
    RandomOps(),
    ReturnedTensors(),
    # A repair may save more, or edit the graph, for the rules after it to check.
)
