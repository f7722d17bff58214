"""Say what the limit costs on one device, and refuse a run that it cannot serve."""

import logging
import math

from ..memory.clock import BYTES_PER_SECOND
from ..memory.errors import StepLimitError
from ..memory.pager import Pager, Recomputed
from ..memory.pages import Kind
from ..peak_limit import format_peak_limit
from .upkeep import Upkeep


log = logging.getLogger(__name__)

# From this slowdown on, the line also names what is large.
_COSTS_MUCH = 1.25
# Another line comes once paging is this many times as costly.
_WORTH_REPEATING = 1.5
# Or once this much more of the forward is redone.
_MORE_REDONE = 0.25
# The first steps are over after this many with no new optimizer and no larger batch.
_FIRST_STEPS, _LARGER = 8, 1.25
# It takes two steps to show what a run needs, since the first makes the state.
_MEASURED_STEPS = 2
_NAMES = {
    Kind.OTHER: "other tensors",
    Kind.PARAMETERS: "parameters",
    Kind.ACTIVATIONS: "activations",
    Kind.BACKWARD: "gradients",
    Kind.OPTIMIZER_STATE: "optimizer state",
}


def describe_largest(pager: Pager) -> str:
    """What the demand was made of at its peak."""
    rows = (pager.largest or pager.ledger.by_origin()).most_common(3)
    parts = [
        f"{format_peak_limit(size)} of {_NAMES[kind]}"
        + (f" made at {origin}" if origin else "")
        for (kind, origin), size in rows
        if size >= rows[0][1] / 4
    ]
    return f"The largest: {'; '.join(parts)}."


class Pace:
    """Times one device's *stretches*: steps, or some calls of a model if none end."""

    def __init__(self, pager: Pager) -> None:
        self._pager, self.steps, self.upkeep = pager, 0, Upkeep()
        # The steps since the run last looked like a new try of a batch-size search.
        self._steady_steps = self._steady_demand = 0
        self._traffic = self._measured_traffic = self._said_lowest = 0
        self._said_slowdown = 0.0
        # Whether the last stretch's slowdown was only forecast.
        self._is_forecast = False
        # That of the last stretch that was timed, with its replays.
        self.slowdown = 1.0
        # The highest level of the last step.
        self.level = 0
        # What eager code recomputed in the last step, and the share that was last said.
        self.recomputed, self._said_share = Recomputed(), -math.inf
        self.start_stretch()

    def start_stretch(self) -> None:
        self._traffic = self._pager.traffic
        self._pager.link.restart_clock()

    def start_again(self) -> None:
        """Count the first steps afresh: the script may be trying a new batch size."""
        self._steady_steps = self._steady_demand = 0

    def forget(self) -> None:
        """Forget the steps so far, since a refused script may try a smaller batch."""
        self._pager.forget_peaks()
        self.steps = 0
        self.start_again()

    def _refuse(self, details: str, needed: int = 0) -> StepLimitError:
        return self._pager.refusal(f"{details} {describe_largest(self._pager)}", needed)

    def needs_moves(self) -> bool:
        """Whether the limit was not met, with ``step_memory_offload`` off."""
        pager = self._pager
        is_over = pager.has_run_out or pager.peak.demand > pager.limit.size
        return is_over and not pager.policy.may_move and pager.policy.limit is not None

    def refusal_of_moves(self, needed: int = 0) -> StepLimitError:
        return self._refuse(" step_memory_offload is off, so nothing may move.", needed)

    def _measure(self, traffic: int) -> None:
        total, added = self._pager.link.times()
        own = max(total - added, 1e-9)
        if self._pager.device.type == "cpu":
            # A file that the system keeps in its cache costs little, but then there
            # was no need for the limit.
            added = max(added, traffic / BYTES_PER_SECOND[True])
        self.slowdown, self._measured_traffic = 1 + added / own, traffic

    def _say_the_cost(self, what: str, is_news: bool = False) -> None:
        pager, is_costly = self._pager, self.slowdown >= _COSTS_MUCH
        is_news |= is_costly and self._said_slowdown < _COSTS_MUCH
        if not is_news and self.slowdown < _WORTH_REPEATING * self._said_slowdown:
            return
        self._said_slowdown = self.slowdown
        text = (
            f"step_memory_limit: {what} needs {format_peak_limit(pager.peak.demand)}, "
            f"and has {format_peak_limit(pager.target)}. Moving "
            f"{format_peak_limit(self._measured_traffic)} off the device and back"
            f"{', and recomputing,' if self.recomputed.freed else ''} makes it "
            f"{'at least' if self._is_forecast else 'about'} "
            f"{self.slowdown:.{1 if self.slowdown >= 3 else 2}f} times as slow."
        )
        if is_costly:
            text += (
                f" {describe_largest(pager)} To stop instead of running slowly, set "
                "--max-slowdown (step_memory_max_slowdown)."
            )
        log.warning("%s", text)

    def end_stretch(self, what: str, must_measure: bool = False) -> None:
        """Update the slowdown, and log it if it has changed much.

        Timing makes the host wait, so it is done only if the traffic has grown.
        """
        pager, was_forecast = self._pager, self._is_forecast
        traffic, forecast = pager.traffic - self._traffic, None
        if traffic and pager.guide is not None:
            forecast = pager.guide.forecast()
        self._is_forecast = forecast is not None
        is_news = was_forecast or traffic > _COSTS_MUCH * self._measured_traffic
        if forecast is not None:  # these steps are slower than the later ones will be
            self.slowdown, self._measured_traffic = forecast, traffic
            if forecast >= _COSTS_MUCH:
                self._say_the_cost(what)
        elif not (traffic or self.recomputed.freed):
            self.slowdown = 1.0
        elif must_measure or is_news:
            self._measure(traffic)
            if traffic:
                self._say_the_cost(what, is_news=was_forecast)
        self.start_stretch()

    def end_run(self) -> None:
        if not self.steps:
            self.end_stretch("the run")
        if self._is_forecast and not self._said_slowdown:
            self._say_the_cost("a step" if self.steps else "the run")

    def note_recomputing(self, recomputed: Recomputed) -> None:
        """Log what the ending step has recomputed, unless it is the first step."""
        self.recomputed, pager = recomputed, self._pager
        is_news = recomputed.share > self._said_share + _MORE_REDONE
        if (
            recomputed.freed
            and is_news
            and self.steps
            and pager.policy.limit != "lowest"
        ):
            self._said_share = recomputed.share
            log.warning(
                "step_memory_limit: a step peaks at %s, for the limit of %s. "
                "Recomputing frees %s, redoing %.0f%% of the eager forward's FLOPs.",
                *map(
                    format_peak_limit, (self.level, pager.limit.size, recomputed.freed)
                ),
                100 * recomputed.share,
            )

    def _say_the_lowest(self) -> None:
        pager = self._pager
        peak = pager.target if pager.is_lowest else pager.peak.demand
        if peak > 1.05 * self._said_lowest:
            self._said_lowest = peak
            log.warning(
                "step_memory_limit: the step runs in %s, the least that it can. A "
                "limit of '%s' would hold this step.",
                *map(format_peak_limit, (peak, pager.limit.needed_for(peak))),
            )

    def end_step(
        self,
        demand: int,
        max_slowdown: float | None,
        recomputing: float | None,
        spare: int,
    ) -> None:
        """Judge a step whose peak was ``demand``. Raises ``StepLimitError``.

        ``recomputing`` is the slowdown of the compiled graphs' plans, or None while a
        better plan is on its way. With more room, they could take ``spare`` more.
        """
        pager = self._pager
        self.steps += 1
        if self.steps <= _FIRST_STEPS:
            pager.read_limit_again()  # libraries take their own memory as they start
        if self.needs_moves() and self.steps >= _MEASURED_STEPS:
            raise self.refusal_of_moves(pager.peak.demand - pager.demand + spare)
        is_first = self._steady_steps < _FIRST_STEPS
        if is_first and demand > _LARGER * self._steady_demand:
            self._steady_steps, self._steady_demand = 0, demand
        if recomputing is None or self.needs_moves():
            self.start_stretch()
            return
        self._steady_steps += 1
        may_refuse = is_first and max_slowdown is not None
        self.end_stretch("a step", may_refuse or self.steps <= _MEASURED_STEPS)
        if pager.policy.limit == "lowest" and self.steps >= _MEASURED_STEPS:
            self._say_the_lowest()
        # A step that fits may still have to fetch what a larger one has evicted.
        spare += self.recomputed.freed
        slowdown = recomputing * (self.slowdown if demand + spare > pager.target else 1)
        if is_first and max_slowdown is not None and slowdown > max_slowdown:
            raise self._refuse(
                f" Within the limit, a step takes about {slowdown:.2f} times as long "
                f"as with none, and --max-slowdown (step_memory_max_slowdown) allows "
                f"{max_slowdown:g}.",
                pager.peak.demand - pager.demand + spare,
            )
