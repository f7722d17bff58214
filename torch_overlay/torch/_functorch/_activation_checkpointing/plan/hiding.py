"""Choose between recomputing and moving, by what the link can hide."""

from collections.abc import Sequence
from typing import NamedTuple


# At first, copies are taken to hide behind this share of a pass's kernels.
OVERLAP = 0.8
# A hidden copy still costs this share of its time, in bandwidth and in the host's work.
_HIDDEN_COST = 0.02


class Pass(NamedTuple):
    """The seconds for which the kernels, and each direction of the link, were busy."""

    compute: float
    inward: float
    outward: float

    def seconds(self, overlap: float) -> float:
        shown = max(self.inward, self.outward) - overlap * self.compute
        copies = max(self.inward, 0) + max(self.outward, 0)
        return self.compute + max(shown, 0) + _HIDDEN_COST * copies


class Dropped(NamedTuple):
    """The bytes that a step drops, and the seconds that it takes to rebuild them."""

    size: float
    seconds: float


def step_seconds(
    forward: Pass,
    backward: Pass,
    rates: Sequence[float],
    overlap: float,
    measured: Dropped,
    other: Dropped,
) -> float:
    """The time of the two passes, if they dropped ``other`` in place of ``measured``.

    Each byte that is not dropped goes out in the forward, and comes in in the backward.
    """
    moved = measured.size - other.size
    forward = forward._replace(outward=forward.outward + moved / rates[True])
    backward = backward._replace(
        compute=backward.compute + other.seconds - measured.seconds,
        inward=backward.inward + moved / rates[False],
    )
    return forward.seconds(overlap) + backward.seconds(overlap)
