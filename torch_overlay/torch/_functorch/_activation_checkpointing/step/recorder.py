"""Measure a step: read the device's memory at both ends of every compiled pass.

What the calls themselves hold is then taken out. The rest does not depend on the plans.
"""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import torch

from .census import bytes_of
from .graphs import Call, waiting_graphs
from .measured import MeasuredStep, Moment, Sample
from .meters import Meter, Reading
from .offload import EagerBytes, Offloader


# A call's "forward" starts, and has "returned". Its "backward" starts, and is "done" or
# "retained" for another. At last, or instead, the call is "dropped". A compile ends in
# "compiled", and "other" is any other point.
Event = Literal[
    "forward",
    "returned",
    "backward",
    "done",
    "retained",
    "dropped",
    "compiled",
    "other",
]
# The meter is emptied after this many marks, so that a profiler's events do not pile
# up. A step that empties it this many times is taken for one that never ends.
_MARKS_PER_ROUND, _MOST_ROUNDS = 256, 256


class _Mark(NamedTuple):
    event: Event
    call: Call | None
    # For "returned", the bytes of the results. For "backward", those of the tangents.
    size: int
    gradients: int
    eager: EagerBytes


class Recorder:
    def __init__(
        self,
        meter: Meter,
        offloader: Offloader,
        trainable: list[torch.Tensor],
        waiting: list[Call],
    ) -> None:
        """``meter`` has been started."""
        self.step = MeasuredStep()
        self._meter, self._trainable, self._rounds = meter, trainable, 0
        self._offloader, self._eager = offloader, offloader.count()
        self._marks: list[_Mark] = []
        # The waiting calls, with the bytes that each holds.
        self._waiting = {call: call.compile.plan.footprint.held for call in waiting}
        self._latest: Call | None = None

    def mark(
        self, event: Event, call: Call | None = None, tensors: Iterable[object] = ()
    ) -> None:
        self._meter.mark(len(self._marks))
        device = self._offloader.device.type
        gradients = self._marks[-1].gradients if self._marks else 0
        if event in ("forward", "backward", "other"):
            gradients = bytes_of((p.grad for p in self._trainable), device)
        size, eager = bytes_of(tensors, device), self._offloader.count()
        self._marks.append(_Mark(event, call, size, gradients, eager))

    def _add_sample(
        self, moment: Moment, level: int, gradients: int, over: int
    ) -> None:
        outside = level - sum(self._waiting.values()) - self._eager.on_device
        sample = Sample(outside, gradients, over, sum(self._eager))
        if (call := self._latest) is not None:
            graph = call.compile.graph
            sample = sample._replace(graph=graph.name, load=graph.load(call.sizes))
            if call.compile.plan.is_exact:  # so the overrun is not the plan's own
                sample = sample._replace(outside=outside + over, overrun=0)
        self.step.add(moment._replace(waiting=waiting_graphs(self._waiting)), sample)

    def _add_pass(
        self, call: Call, first: _Mark, start: int, last: _Mark, end: Reading
    ) -> None:
        compile, step, in_backward = call.compile, self.step, first.event == "backward"
        name, footprint = compile.graph.name, compile.plan.footprint
        if in_backward:
            held = self._waiting.pop(call, 0)
            start -= held + first.size
        else:
            held = max(end.level - start - last.size, 0)
            step.calls[name] += 1
            load = compile.graph.load(call.sizes)
            step.loads[name] = max(step.loads.get(name, 0), load)
        overrun = 0
        if call.sizes == compile.sizes and not step.has_compile:
            taken = end.peak - start
            compile.measured[in_backward] = max(compile.measured[in_backward], taken)
            overrun = taken - (footprint.backward if in_backward else footprint.forward)
        moment = Moment((), name, in_backward)
        self._add_sample(moment, start, first.gradients, max(overrun, 0))
        if call.holds and call.has_backward and last.event != "done":
            self._waiting[call] = held

    def stop(self) -> MeasuredStep | None:
        """Stop the meter, and add what it saw. None if it was interrupted."""
        self.mark("other")
        marks, self._marks = self._marks, []
        if (readings := self._meter.stop()) is None:
            return None
        step, peak = self.step, 0
        step.resident = step.resident or readings[min(readings)].level
        # The pass that is running, with its first mark and the level there.
        running: tuple[Call, _Mark, int] | None = None
        for index, reading in readings.items():
            event, call, *_ = mark = marks[index]
            # What a compile holds at its peak is not the step's.
            peak = max(peak, reading.level if event == "compiled" else reading.peak)
            step.peak = max(step.peak, peak)
            if running is None:
                self._add_sample(Moment(), peak, mark.gradients, 0)
            if call and event == "dropped" and not (running and call is running[0]):
                self._waiting.pop(call, None)
            if running is None:
                if call and event in ("forward", "backward"):
                    running, self._latest = (call, mark, reading.level), call
            elif call is running[0] and event in ("returned", "done", "retained"):
                self._add_pass(*running, mark, reading._replace(peak=peak))
                running = None
            else:  # inside a pass, as when a checkpoint runs a forward again
                continue
            step.curve.append((peak, event))
            peak, self._eager = 0, mark.eager
        return step

    def goes_on(self, tensors: Iterable[object]) -> bool:
        """Empty the meter if that is due. False if the recording has to end."""
        if len(self._marks) < _MARKS_PER_ROUND:
            return True
        self._rounds += 1
        is_whole = self.stop() is not None
        return is_whole and self._rounds < _MOST_ROUNDS and self._meter.start(tensors)
