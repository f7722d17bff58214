"""What is alive at the peak of a plan."""

from typing import NamedTuple

from .graph import BufferId, INPUT, MemoryGraph, OpId
from .simulator import Estimate


class AtPeak(NamedTuple):
    in_forward: bool
    op: OpId | None  # None if the pass runs no op
    # The live buffers, largest first, each with its role, such as "saved".
    roles: dict[BufferId, str]


def at_peak(graph: MemoryGraph, estimate: Estimate) -> AtPeak:
    tops = [max(s.memory, default=0) for s in (estimate.forward, estimate.backward)]
    forward = tops[0] > tops[1]
    schedule = estimate.forward if forward else estimate.backward
    if not schedule.order:
        return AtPeak(forward, None, {})
    position = schedule.memory.index(max(tops))
    made = [
        buffer
        for op in (graph.ops[index] for index in schedule.order[: position + 1])
        for buffer in op.outputs
        if not (
            op.fusion.inlined_in_forward if forward else op.fusion.inlined_in_backward
        )
        or buffer in (estimate.saved if forward else graph.gradients)
    ]
    roles = dict.fromkeys(made, "temporary")
    if forward:
        kept = estimate.saved | graph.results
        roles.update((b, "output") for b in made if b in graph.results)
        roles.update((b, "saved") for b in made if b in estimate.saved)
    else:
        results = graph.kept_results()
        kept = graph.gradients | results | graph.tangents
        redone = estimate.redone
        roles.update((b, "recomputed") for b in made if graph.makers[b] in redone)
        roles.update((b, "gradient") for b in made if b in graph.gradients)
        roles.update(dict.fromkeys(graph.tangents, "gradient"))
        roles.update(dict.fromkeys(results, "output"))
        roles.update(dict.fromkeys(estimate.saved, "saved"))
    alive = [
        buffer
        for buffer in roles
        if (buffer in kept or schedule.last_use.get(buffer, -1) >= position)
        and (graph.makers[buffer] != INPUT or buffer in graph.tangents)
    ]
    alive.sort(key=lambda buffer: (-graph.sizes[buffer], buffer))
    return AtPeak(forward, schedule.order[position], {b: roles[b] for b in alive})
