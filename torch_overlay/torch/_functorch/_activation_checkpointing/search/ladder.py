"""Order a graph's saved buffers by how little it costs to do without them.

A *ladder* is a chain of plans, each of which saves a part of what the one before saves.
So a call that has already run can step down it, one *rung* at a time, by freeing
tensors. The plans of a frontier do not allow that, since they are not nested.
"""

from collections import defaultdict
from typing import NamedTuple

from ..memory_model.graph import BufferId, MemoryGraph, OpId
from ..memory_model.simulator import Simulator


# Each rung costs one simulation, so a large graph gives up several ops in each.
_MOST_RUNGS = 32


class Rung(NamedTuple):
    buffers: tuple[BufferId, ...]
    size: int
    # What the backward redoes without them, beyond what the rungs above cost.
    flops: int
    cost: float

    @property
    def price(self) -> tuple[float, float]:
        """The FLOPs and the time per byte. FLOPs count first, as in a fill."""
        return self.flops / self.size, self.cost / self.size


def ladder_of(graph: MemoryGraph) -> list[Rung]:
    """From the plan that saves all that the backward reads, down to the empty one."""
    simulate = Simulator(graph)
    estimate, rungs = simulate(graph.savable), list[Rung]()

    def rung(buffers: list[BufferId], redone: list[OpId]) -> Rung:
        ops = [graph.ops[index] for index in redone]
        flops, cost = sum(op.flops for op in ops), sum(op.cost for op in ops)
        return Rung(tuple(buffers), max(graph.bytes_of(buffers), 1), flops, cost)

    while estimate.saved:
        # An op is redone for all of its results if any is missing, so they go together.
        by_op: dict[OpId, list[BufferId]] = defaultdict(list)
        for buffer in sorted(estimate.saved):
            by_op[graph.makers[buffer]].append(buffer)
        options = [
            rung(buffers, simulate.to_rebuild(estimate, buffers[0]))
            for buffers in by_op.values()
        ]
        options.sort(key=lambda option: option.price)
        chosen = options[: len(options) // _MOST_RUNGS + 1]
        dropped = [buffer for option in chosen for buffer in option.buffers]
        before, estimate = estimate, simulate(estimate.saved.difference(dropped))
        rungs.append(
            rung(dropped, [i for i in estimate.redone if i not in before.redone])
        )
    return rungs
