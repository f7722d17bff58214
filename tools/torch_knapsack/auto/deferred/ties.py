"""Give a comparison the very bits that an earlier run has picked a maximum from.

A kernel may round in another way on slices of another shape. That is harmless, until a
tensor is compared with one of its own elements: the backward of ``amax`` looks for the
places that equal the maximum, and divides by their number. So a run that picks elements
notes how it has sliced, and such a comparison runs at once, on the same slices.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch._functorch._activation_checkpointing.rewrites.slicing.axes import seeks_ties

from .planning import Route, steps_behind
from .steps import Leaf, Step


aten = torch.ops.aten
_PICKING = (
    *(aten.amax, aten.amin, aten.max, aten.min, aten.linalg_vector_norm),
    *(aten.gather, aten.index, aten.sort, aten.topk),
)


def picks_elements(step: Step) -> bool:
    """Whether the step picks elements of a deferred tensor, as a maximum does."""
    return step.op.overloadpacket in _PICKING and not isinstance(step.operands[0], Leaf)


@dataclass(eq=False)
class Grid:
    """How one run has sliced. Each of its steps has its own cuts, in ``grids``."""

    length: int
    count: int
    # Whether its softmaxes were taken apart.
    is_apart: bool

    def note(self, sinks: list[Step], routes: list[Route], outs: list[Tensor]) -> None:
        for step in steps_behind(sinks):
            step.grids[self] = set()
        for route in routes:
            for step, cut in route.ways:
                step.grids.setdefault(self, set()).add(cut)
        for out in outs:
            out.untyped_storage()._grid = self  # type: ignore[attr-defined]

    def allows(self, route: Route) -> bool:
        noted = ((step.grids.get(self), cut) for step, cut in route.ways)
        is_alike = all(not cuts or cut in cuts for cuts, cut in noted)
        return is_alike and route.length == self.length


def picked_from(source: Tensor, result: Tensor) -> Tensor:
    """Give ``result``, which has some of the elements of ``source``, the same grid."""
    if type(source) is type(result) is Tensor:
        grid = getattr(source.untyped_storage(), "_grid", None)
        result.untyped_storage()._grid = grid  # type: ignore[attr-defined]
    return result


def grid_to_repeat(step: Step) -> Grid | None:
    """The grid on which a comparison has to run; None for any other step.

    That is the grid of the run that made its leaf, or else the latest.
    """
    leaves = [o for o in step.operands if isinstance(o, Leaf)]
    if not (
        leaves and seeks_ties(step.form.node) and leaves[0].meta.is_floating_point()
    ):
        return None
    grids = [grid for earlier in steps_behind([step]) for grid in earlier.grids]
    own = getattr(leaves[0].tensor.untyped_storage(), "_grid", None)
    return own if own in grids else next(reversed(grids), None)
