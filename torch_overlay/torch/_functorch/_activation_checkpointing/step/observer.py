"""Keep the level up to date, feed the recorder, and say when the limit is passed."""

import logging
import math
import weakref
from collections.abc import Iterable

import torch

from ..graphs.autograd_nodes import in_backward
from ..peak_limit import format_peak_limit
from .census import bytes_of, take_census
from .graphs import Call
from .measured import MeasuredStep, Update
from .meters import meter_for
from .offload import Offloader
from .recorder import Event, Mark, Recorder
from .state_store import StateStore


log = logging.getLogger(__name__)

# After a warning, only a peak that is this many times as high gets another.
_WORTH_REPEATING = 1.05


class Observer:
    def __init__(self, device: torch.device, may_park: bool) -> None:
        self.device, self.meter = device, meter_for(device)
        self.offloader, self.store = Offloader(device), StateStore(device, may_park)
        # None while the step is not being measured.
        self.recorder: Recorder | None = Recorder()
        # The level at the last reading, and the peak since ``check_peak``.
        self.level = self.peak = 0
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.trainable_bytes = self._warned_of = 0
        # Whether a hook waits for a parameter's gradient, as to step an optimizer.
        self.has_gradient_hooks = False
        # The marks whose readings the meter still has.
        self._marks: list[Mark] = []
        self._gradient_bytes: int | None = None

    @property
    def step(self) -> MeasuredStep | None:
        """What has been measured of this step so far."""
        return None if self.recorder is None else self.recorder.step

    def find_parameters(self) -> None:
        census = take_census(self.device.type)
        self.meter.start_from(census)
        self.optimizers.update(census.optimizers)
        self.note_state()
        self.trainable_bytes = bytes_of(census.trainable, self.device.type)
        hooks = (param._post_accumulate_grad_hooks for param in census.trainable)
        self.has_gradient_hooks = any(hooks)
        if not self.read() and self.device.type == "cpu":
            self.level = census.total

    def note_state(self) -> None:
        """The script may have loaded, cleared or replaced some."""
        for optimizer in list(self.optimizers):
            self.store.note(optimizer)

    def parameters(self) -> list[torch.Tensor]:
        groups = (g for o in self.optimizers for g in getattr(o, "param_groups", ()))
        return [parameter for group in groups for parameter in group["params"]]

    def gradients(self) -> list[torch.Tensor | None]:
        return [parameter.grad for parameter in self.parameters()]

    def gradient_bytes(self) -> int:
        if self._gradient_bytes is None:
            self._gradient_bytes = bytes_of(self.gradients(), self.device.type)
        return self._gradient_bytes

    def gradients_changed(self) -> None:
        self._gradient_bytes = None

    def _new_mark(
        self, event: Event, call: Call | None, tensors: Iterable[object], line: str
    ) -> Mark:
        size, offloaded = bytes_of(tensors, self.device.type), self.offloader.count()
        gradients, state = self.gradient_bytes(), self.store.count()
        return Mark(event, call, size, gradients, offloaded, line, state)

    def mark(
        self,
        event: Event,
        call: Call | None,
        tensors: Iterable[object] = (),
        line: str = "",
        update: Update | None = None,
    ) -> None:
        """Note a point of a measured step. Unlike ``read``, this works anywhere."""
        if self.recorder is not None:
            mark = self._new_mark(event, call, tensors, line)
            self._marks.append(mark._replace(update=update))
            self.meter.mark()

    def read(self, event: Event = "other", call: Call | None = None) -> bool:
        """Update the level and the peak. False if the meter cannot be read now."""
        if (readings := self.meter.read()) is None and in_backward():
            self.mark(event, call)
            return False
        marks, self._marks = self._marks, []
        if readings is None or len(readings) != len(marks) + 1:
            self.recorder = None  # the user's profiler has taken over
        if readings is None:
            return False
        self.level = readings[-1].level
        self.peak = max(self.peak, *(reading.peak for reading in readings))
        if (recorder := self.recorder) is not None:
            marks.append(self._new_mark(event, call, (), ""))
            for mark, reading in zip(marks, readings):
                recorder.add(mark, reading)
        return True

    def recount(self) -> None:
        """Make sure of the level and the peak, before acting on them."""
        error = self.meter.recount()
        self.level -= error
        self.peak = max(self.peak - max(error, 0), self.level)

    def check_peak(self, limit: float, what: str, advice: str = "") -> bool:
        """Whether ``limit`` was passed since the last check. That gets a warning."""
        if self.peak > limit:
            self.recount()
        peak, self.peak = self.peak, 0
        if peak > max(limit, _WORTH_REPEATING * self._warned_of):
            self._warned_of = peak
            log.warning(
                "%s peaked at %s, over the step_memory_limit of %s.%s",
                *(
                    what,
                    format_peak_limit(peak),
                    format_peak_limit(math.floor(limit)),
                    advice,
                ),
            )
        return peak > limit
