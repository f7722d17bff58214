"""From recorded steps to a plan for each graph."""

from __future__ import annotations

import bisect
import math
from typing import Any, NamedTuple, TYPE_CHECKING

from ..peak_limit import format_peak_limit, PeakLimitError
from .sharing import Outside, Sharing


if TYPE_CHECKING:
    from .census import Census
    from .graphs import Compile, StepGraph
    from .sharing import Choice, Moment
    from .timeline import Sample, Timeline


# Eager code's memory is scaled up from a smaller batch's by at most this. Beyond it,
# the part that does not grow with the batch would be overstated too far.
_MOST_SCALING = 2
# A recompile has to spare at least this share of the graphs' time.
_LEAST_GAIN = 0.002
# What stays on the device, of all that eager code saves, is chosen in this many steps.
_ALLOWANCE_STEPS = 256


class Breakdown(NamedTuple):
    """The bytes at the step's fullest moment."""

    parameters: int
    gradients: int
    optimizer_state: int
    other_tensors: int
    activations: int

    def __str__(self) -> str:
        rows = zip(self._fields, map(format_peak_limit, self))
        return "\n".join(
            f"  {name.replace('_', ' '):<16}{size:>10}" for name, size in rows
        )


class StepLimitError(PeakLimitError):
    """No plans that were found fit ``step_memory_limit``."""

    def __str__(self) -> str:
        limit, lowest = format_peak_limit(self.limit), format_peak_limit(self.lowest)
        return (
            f"step_memory_limit is {limit} ({self.limit} bytes), but the lowest limit "
            f"that this step can meet is {lowest} ({self.lowest} bytes). Set the limit "
            f"to '{lowest}' or more, or shrink the batch.{self.details}"
        )


def serving(graph: StepGraph) -> Compile:
    """The compile that runs the graph's largest calls."""
    current = [c for c in graph.compiles if not c.is_stale] or graph.compiles
    has_outgrown = graph.shared_sizes != graph.largest
    return max(reversed(current), key=lambda c: c.has_share != has_outgrown)


class StepPlans:
    """All that the recorded steps say, for the largest sizes in them."""

    def __init__(
        self, timelines: list[Timeline], resident: int, allowance: float = math.inf
    ) -> None:
        """``resident`` bytes are now held at the start of a step.

        Of what eager code saves, ``allowance`` bytes stay on the device.
        """
        self._timelines, self._resident, self.allowance = timelines, resident, allowance
        # The most of it that can be moved.
        self.movable = 0
        self.calls: dict[Any, int] = {}
        self.moments: dict[Moment, Outside] = {}
        self._samples: dict[Moment, Sample] = {}
        for timeline in timelines:
            for graph, count in timeline.calls.items():
                self.calls[graph] = max(self.calls.get(graph, 0), count)
            for moment, samples in timeline.samples.items():
                # With no call alive, this may be the optimizer making that very growth.
                growth = max(resident - timeline.resident, 0) * bool(moment.graphs())
                for sample in samples:
                    self._add(moment, sample, timeline, growth)
        graphs: list[Any] = [g for moment in self.moments for g in moment.graphs()]
        self.running: dict[Any, Choice] = {}
        self.options: dict[Any, list[Choice]] = {}
        for graph in dict.fromkeys(graphs):
            self.calls.setdefault(graph, 1)
            now = serving(graph)
            self.running[graph] = graph.resized(
                now.as_measured(), now.sizes, graph.largest
            )
            self.options[graph] = [
                self.running[graph],
                *(graph.resized(c, graph.sizes, graph.largest) for c in graph.options),
            ]

    def _add(
        self, moment: Moment, sample: Sample, timeline: Timeline, growth: int
    ) -> None:
        size, error, movable = sample.outside + growth, sample.overrun, sample.movable
        if sample.call is not None and moment.graphs():
            graph = sample.call.compile.graph
            # A call may be small in a step that is not, like that of one expert.
            load = timeline.loads.get(graph) or graph.load(sample.call.sizes)
            ratio = min(graph.load(graph.largest) / load, _MOST_SCALING)
            eager = max(sample.outside - timeline.resident - sample.gradients, 0)
            size, movable = size + int(eager * (ratio - 1)), int(movable * ratio)
            if sample.call.compile.choice.is_exact:
                size, error = size + error, 0
        self.movable = max(self.movable, movable)
        size += int(min(movable, self.allowance))
        known = self.moments.get(moment, Outside(-(2**62)))
        if size > known.size:
            self._samples[moment] = sample
        self.moments[moment] = Outside(
            max(size, known.size), max(error, known.model_error)
        )

    def moved(self) -> int:
        """The most bytes that are off the device at once."""
        return int(max(self.movable - self.allowance, 0))

    def offloading_for(self, limit: int) -> StepPlans:
        """The same steps, with as little moved off the device as lets any plans fit.

        Recomputing comes first, since a device computes far faster than it transfers.
        """

        def moving(steps: int) -> StepPlans:
            kept = self.movable * (1 - steps / _ALLOWANCE_STEPS) if steps else math.inf
            return StepPlans(self._timelines, self._resident, kept)

        def fits(steps: int) -> bool:
            return moving(steps).lowest().peak() <= limit

        if not self.movable:
            return self
        return moving(bisect.bisect_left(range(_ALLOWANCE_STEPS), True, key=fits))

    def as_running(self, limit: int) -> Sharing:
        return Sharing(self.moments, self.running, limit)

    def lowest(self) -> Sharing:
        sharing = self.as_running(0)
        sharing.lower(self.options)
        return sharing

    def time(self, sharing: Sharing) -> float:
        return sum(
            self.calls[g] * choice.mean("time") for g, choice in sharing.chosen.items()
        )

    def under(self, limit: int) -> Sharing:
        """The fastest plans that were found to fit; else the lowest."""
        running, sharing = self.as_running(limit), self.lowest()
        sharing.limit = limit
        sharing.spend(self.options, self.calls)
        for graph, choices in self.options.items():
            if lean := graph.lean_compile():
                sharing.mix(graph, choices, lean.choice)
        is_no_slower = self.time(running) * (1 - _LEAST_GAIN) <= self.time(sharing)
        fits = running.peak() <= max(limit, sharing.peak())
        return running if fits and is_no_slower else sharing

    def share_redone(self, sharing: Sharing) -> float:
        """Of the compiled forward's FLOPs."""
        redone = total = 0.0
        graph: Any
        for graph, choice in sharing.chosen.items():
            ratio = graph.load(graph.largest) / graph.load(graph.sizes)
            redone += self.calls[graph] * choice.mean("flops_redone")
            total += self.calls[graph] * graph.forward_flops * ratio
        return redone / (total or 1)

    def breakdown(self, sharing: Sharing, census: Census) -> Breakdown:
        moment = sharing.fullest()
        outside, gradients = self.moments[moment].size, self._samples[moment].gradients
        activations = sharing.peak() - outside
        other = outside - census.parameters - census.optimizer_state - gradients
        if moment.in_backward:
            fresh = min(serving(moment.running).gradients_at_peak, activations)  # type: ignore[arg-type]
            gradients, activations = gradients + fresh, activations - fresh
        sizes = census.parameters, gradients, census.optimizer_state
        return Breakdown(*sizes, max(other, 0), activations)
