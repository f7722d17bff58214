"""The record of one plan for one graph. It is plain data, and can be pickled."""

from typing import NamedTuple

from .graph import Buffers


class Footprint(NamedTuple):
    """The bytes that one call of a graph takes."""

    forward: int  # at the forward's peak
    held: int  # saved between the forward and the backward
    backward: int  # at the backward's peak

    def peak(self, other_calls: float = 0) -> int:
        """The peak, while this many other calls of the graph await their backward."""
        return max(self.forward, self.backward) + int(other_calls * self.held)


class Plan(NamedTuple):
    """What the forward saves, and the memory and the time that follow from that."""

    saved: Buffers
    footprint: Footprint
    # Of a forward and a backward, recomputation included, in the estimator's unit.
    time: float
    flops_redone: float = 0
    # Which rewrite of the graph ``saved`` refers to. 0 is the graph as traced.
    variant: int = 0
    # False while the footprint is only a forecast of what Inductor will allocate.
    is_exact: bool = True

    @property
    def peak(self) -> int:
        return self.footprint.peak()
