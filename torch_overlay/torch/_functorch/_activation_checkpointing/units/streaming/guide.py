"""Follow one device's ops on the timeline, and start copies ahead of them."""

import contextlib
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ...memory.errors import HostFullError, StepLimitError
from ...memory.pager import Pager, this_thread
from ...memory.pages import Kind, Page, plainly
from ...plan.hiding import Pass
from ...plan.timeline import Event, Timeline
from .ahead import look_ahead, window_of
from .labels import Labels
from .rates import KernelRates, work_of


# Kernels are timed in this many steps.
_FIRST_STEPS = 3
# The guide looks ahead this many times for each window of progress. Progress is the
# bytes that ops allocate, plus those that the link could copy in their time.
_LOOKS = 4
# The most samples of a step's memory that a report has.
_MOST_SAMPLES = 2**11


class Guide:
    """The pager's ``guide``. Its methods run under the pager's lock."""

    def __init__(self, pager: Pager, may_hide: bool, is_traced: bool) -> None:
        self._pager, self.rates = pager, KernelRates(pager)
        self._timeline, self._labels = Timeline(), Labels()
        self._steps, self.may_hide, self._is_traced = 0, may_hide, is_traced
        # The last step in which any page was on the host.
        self._has_moved_in = -2
        # The seconds of this step's replays.
        self._replayed = 0.0
        # When it last looked ahead, and the bytes that ops have allocated since.
        self._looked_at, self._allocated = 0.0, 0
        # The time, and the bytes of each kind on the device.
        self._samples: list[tuple[float, ...]] = []
        self._sample_gap = 0.0
        # The last step on a time axis, for the report.
        self.trace: dict[str, Any] | None = None
        for page in pager.ledger.live():
            page.label, page.used_at = None, 0
        pager.ledger.on_free.append(self._forget)
        pager.clock.restart(is_traced)

    def close(self) -> None:
        self._pager.ledger.on_free.remove(self._forget)
        self._pager.copies.discard_all()

    def _forget(self, page: Page) -> None:
        self._labels.forget(page)
        if page.label and not page.is_small:
            self._timeline.note(page.label, Event.DEATH)

    def use(self, pages: Iterable[Page]) -> None:
        timeline, ledger = self._timeline, self._pager.ledger
        demand = ledger.resident + ledger.evicted
        for page in pages:
            page.used_at = len(timeline)
            if self._labels.of(page) and not page.is_small:
                timeline.use(page.label, demand)  # type: ignore[arg-type]

    def before(self, call: Any) -> Any:
        """Note an ``OpCall`` that is about to run. Returns an event if it is timed."""
        pager, work = self._pager, call.needs.work
        if not this_thread.is_slicing:
            self.use(call.pages.values())
        clock, self._allocated = pager.clock, self._allocated + call.results
        end = clock.now + (self.rates.seconds(work) if work else 0)
        progress = self._allocated + (end - self._looked_at) * clock.rates[False]
        if _LOOKS * progress >= window_of(pager):
            self._allocated, self._looked_at = 0, clock.now
            self._look_ahead()
        # The first call with each signature may have to load or to choose its kernel.
        is_timed = self._steps < _FIRST_STEPS and work and self.rates.wants(work)
        return pager.link.mark() if is_timed and call.is_plain_run() else None

    def after(
        self, call: Any, start: Any, result: Any, results: list[Tensor], new: list[Page]
    ) -> None:
        if (work := call.needs.work) is None:
            work = call.needs.work = work_of(call, result, results)
        if start is not None:
            self.rates.add(work, start, self._pager.link.mark())
            if not self._steps and self.rates.has_news():
                self.rates.measure()
        self._pager.clock.compute(seconds := self.rates.seconds(work))
        self._replayed += seconds * this_thread.is_replaying
        # Which ops are replayed varies from step to step, so they leave no trace.
        if not (this_thread.is_replaying or this_thread.is_slicing):
            self._labels.name(call.op, call.pages.values(), new)
        for page in new:
            page.label, page.used_at = page.label or 0, len(self._timeline)
            if page.label and not page.is_small:
                self._timeline.note(page.label, Event.BIRTH)
        if self._is_traced:
            self._sample()

    def _look_ahead(self) -> None:
        pager = self._pager
        if pager.ledger.evicted:
            self._has_moved_in = self._steps
        is_tight = pager.traffic or pager.has_dropped
        if not (is_tight and self.may_hide):
            return
        # A full host ends the run only once an op cannot do without it.
        with plainly(), contextlib.suppress(HostFullError, StepLimitError):
            if pager.may_swap() and pager.works_in_place:
                self.rates.probe_link()
                if self._steps <= self._has_moved_in + 1:
                    look_ahead(pager, self._timeline)

    def pass_of(self, kind: Kind) -> Pass:
        """This step's time so far, in the phases that make pages of that kind."""
        clock = self._pager.clock
        copies = (
            copied[kind] / rate for copied, rate in zip(clock.copied, clock.rates)
        )
        return Pass(clock.computed[kind], *copies)

    def forecast(self) -> float | None:
        """The slowdown if all that can be hidden were; None after the first steps."""
        if self._steps >= _FIRST_STEPS or not self.may_hide:
            return None
        # Before the first step, the other phases have loaded the model.
        passes = [self.pass_of(k) for k in Kind if k is not Kind.OTHER or self._steps]
        own = sum(each.compute for each in passes) - self._replayed
        return sum(map(max, passes)) / own if own > 0 else 1.0

    def _sample(self) -> None:
        ledger, clock = self._pager.ledger, self._pager.clock
        now, samples = clock.now - clock.start, self._samples
        sample = now, *map(int.__sub__, ledger.by_kind, ledger.evicted_by_kind)
        if not samples or now >= samples[-1][0] + self._sample_gap:
            samples.append(sample)
        elif sum(sample[1:]) > sum(samples[-1][1:]):
            samples[-1] = samples[-1][0], *sample[1:]
        if len(samples) > _MOST_SAMPLES:
            pairs = zip(samples[::2], samples[1::2])
            self._samples = [max(pair, key=lambda s: sum(s[1:])) for pair in pairs]
            self._sample_gap = 2 * now / _MOST_SAMPLES

    def end_stretch(self, is_a_step: bool) -> None:
        clock = self._pager.clock
        if self._steps < _FIRST_STEPS:
            self.rates.measure()
        if clock.spans is not None and self._samples:
            spans = (
                [[start - clock.start, end - clock.start] for start, end in lane]
                for lane in clock.spans
            )
            self.trace = dict(zip(("to_device", "to_host", "compute"), spans))
            self.trace["kinds"] = [kind.name.lower() for kind in Kind]
            self.trace["memory"] = self._samples
        self._samples, self._sample_gap, self._replayed = [], 0.0, 0.0
        self._steps += 1
        if is_a_step:
            self._timeline.end_step()
        clock.restart(self._is_traced)
