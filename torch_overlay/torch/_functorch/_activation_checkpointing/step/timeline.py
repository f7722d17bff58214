"""Record a step: the device's memory at the start and the end of every compiled pass.

What the calls themselves hold is then taken out. The rest does not depend on the plans.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TYPE_CHECKING

from .census import bytes_of
from .sharing import Moment


if TYPE_CHECKING:
    from collections.abc import Iterable

    import torch

    from .graphs import Compile, SizeValues, StepGraph
    from .meters import Meter, Reading
    from .offload import EagerBytes, Offloader


# A call's forward starts and has "returned". Its backward starts and is "done", or is
# "retained" for another. Or else the call is "dropped". A compile ends in "compiled".
Event = str


@dataclass(eq=False)
class Call:
    compile: Compile
    sizes: SizeValues
    # Whether it holds its saved tensors. A checkpoint of the user's drops them.
    holds: bool = True
    has_backward: bool = True


def waiting_graphs(calls: Iterable[Call]) -> tuple[tuple[StepGraph, int], ...]:
    return tuple(Counter(call.compile.graph for call in calls).items())


class _Mark(NamedTuple):
    event: Event
    call: Any
    # For "returned", the bytes of the results. For "backward", those of the tangents.
    size: int
    gradients: int
    eager: EagerBytes


class Sample(NamedTuple):
    """The fullest instant of one moment."""

    # All that is held beside the calls' own memory, and the gradients among that.
    outside: int
    gradients: int
    # How far the running pass went over its footprint, if that is known.
    overrun: int
    # The latest call, to whose sizes the eager code's memory is taken to be due.
    call: Call | None
    # What eager code has saved that can be moved off the device. Not in ``outside``.
    movable: int = 0


@dataclass
class Timeline:
    """One step, from its first compiled call."""

    # The bytes held at the start, and the most that were held at any time.
    resident: int = 0
    peak: int = 0
    samples: dict[Moment, list[Sample]] = field(default_factory=dict)
    calls: Counter[StepGraph] = field(default_factory=Counter)
    # The highest ``StepGraph.load`` among each graph's calls.
    loads: dict[StepGraph, float] = field(default_factory=dict)
    # The peak between each mark and the next, with the event that ended the stretch.
    curve: list[tuple[int, str]] = field(default_factory=list)
    has_compile: bool = False

    def add(self, moment: Moment, sample: Sample) -> None:
        kept = self.samples.setdefault(moment, [])
        kind = sample.call and sample.call.sizes, sample.movable
        rivals = [s for s in kept if (s.call and s.call.sizes, s.movable) == kind]
        if all(s.outside + s.overrun < sample.outside + sample.overrun for s in rivals):
            kept[:] = [s for s in kept if s not in rivals] + [sample]


class Recorder:
    def __init__(
        self,
        meter: Meter,
        offloader: Offloader,
        device: str,
        trainable: list[torch.Tensor],
        waiting: list[Call],
    ) -> None:
        self._meter, self._device, self._trainable = meter, device, trainable
        self._offloader, self._eager = offloader, offloader.count()
        self.timeline = Timeline()
        self._marks: list[_Mark] = []
        # The calls that await their backward, with the bytes that each holds.
        self._waiting = {call: call.compile.choice.footprint.held for call in waiting}
        self._latest: Call | None = None

    def mark(self, event: Event, call: Call | None = None, tensors: Any = ()) -> None:
        self._meter.mark(len(self._marks))
        gradients = self._marks[-1].gradients if self._marks else 0
        if event in ("forward", "backward", "other"):
            gradients = bytes_of((p.grad for p in self._trainable), self._device)
        size, eager = bytes_of(tensors, self._device), self._offloader.count()
        self._marks.append(_Mark(event, call, size, gradients, eager))

    def pending(self) -> int:
        return len(self._marks)

    def _sample(
        self, level: int, gradients: int, overrun: int = 0, **running: Any
    ) -> None:
        outside = level - sum(self._waiting.values()) - self._eager.on_device
        moment = Moment(waiting_graphs(self._waiting), **running)
        sample = Sample(outside, gradients, overrun, self._latest, sum(self._eager))
        self.timeline.add(moment, sample)

    def _end_pass(self, first: _Mark, start: int, last: _Mark, end: Reading) -> None:
        call, in_backward = first.call, first.event == "backward"
        footprint = call.compile.choice.footprint
        if in_backward:
            held = self._waiting.pop(call, 0)
            start -= held + first.size
        else:
            held = max(end.level - start - last.size, 0)
            graph, loads = call.compile.graph, self.timeline.loads
            self.timeline.calls[graph] += 1
            loads[graph] = max(loads.get(graph, 0), graph.load(call.sizes))
        overrun = 0
        if call.sizes == call.compile.sizes and not self.timeline.has_compile:
            taken, measured = end.peak - start, call.compile.measured
            measured[in_backward] = max(measured[in_backward], taken)
            overrun = taken - (footprint.backward if in_backward else footprint.forward)
        running = {"running": call.compile.graph, "in_backward": in_backward}
        self._sample(start, first.gradients, max(overrun, 0), **running)
        if call.holds and call.has_backward and last.event != "done":
            self._waiting[call] = held

    def finish_round(self) -> bool:
        """Stop the meter, and add what it saw. False if it was broken off."""
        self.mark("other")
        marks, self._marks = self._marks, []
        if (readings := self._meter.stop()) is None:
            return False
        timeline = self.timeline
        timeline.resident = timeline.resident or readings[min(readings)].level
        opened: tuple[_Mark, int] | None = None
        peak = 0
        for index, reading in readings.items():
            mark = marks[index]
            # What a compile holds at its peak is not the step's.
            peak = max(
                peak, reading.level if mark.event == "compiled" else reading.peak
            )
            timeline.peak = max(timeline.peak, peak)
            if opened is None:
                self._sample(peak, mark.gradients)
                if mark.event == "dropped":
                    self._waiting.pop(mark.call, None)
                if mark.event in ("forward", "backward"):
                    opened, self._latest = (mark, reading.level), mark.call
            elif mark.call is opened[0].call and mark.event in (
                "returned",
                "done",
                "retained",
            ):
                self._end_pass(*opened, mark, reading._replace(peak=peak))
                opened = None
            else:  # inside a pass, as when a checkpoint runs a forward again
                if mark.event == "dropped" and mark.call is not opened[0].call:
                    self._waiting.pop(mark.call, None)
                continue
            timeline.curve.append((peak, mark.event))
            peak, self._eager = 0, mark.eager
        return True
