"""How far down their ladders the tapes go, before moving is the cheaper way."""

from collections.abc import Callable
from typing import NamedTuple

from ...memory.pager import Pager
from ...memory.pages import Kind
from ...plan.hiding import Dropped, OVERLAP, step_seconds


# Another depth has to save this share of the time, since the guide must learn it anew.
_WORTH_CHANGING = 0.02
# If a step takes this many times as long as planned, the overlap is halved.
_DISAPPOINTING = 1.05
_GOLDEN_RATIO = 0.618034
_PASSES = Kind.ACTIVATIONS, Kind.BACKWARD


class Row(NamedTuple):
    """What a step frees at its fullest moment, if it drops all down to a rung."""

    price: tuple[float, float]
    freed: int
    # Over the whole step, with each of its micro-batches. The seconds are a first
    # guess.
    dropped: float
    flops: float
    seconds: float


class Depth:
    def __init__(self) -> None:
        # That of the dearest rung to be dropped. None until a step has been measured.
        self.price: tuple[float, float] | None = None
        # Of the tapes that have a rung at just that price, the share that drop it.
        self._share = 1.0
        self._overlap, self._steady_steps = OVERLAP, 0

    def allows(self, price: tuple[float, float], place: int) -> bool:
        """``place`` is the tape's, in its step. Those that drop are spread evenly."""
        if self.price is None or price < self.price:
            return True
        return price == self.price and place * _GOLDEN_RATIO % 1 < self._share

    def choose(
        self,
        pager: Pager,
        rows: list[Row],
        measured: Dropped,
        corrected: Callable[[float, float], float],
    ) -> None:
        """At the end of a step. ``corrected`` gives seconds for FLOPs and a guess."""
        clock, (forward, backward) = pager.clock, map(pager.guide.pass_of, _PASSES)

        def seconds(other: Dropped) -> float:
            facts = forward, backward, clock.rates, self._overlap, measured
            return step_seconds(*facts, other)

        taken = sum(clock.computed[kind] + clock.waited[kind] for kind in _PASSES)
        if self._steady_steps and taken > _DISAPPOINTING * seconds(measured):
            self._overlap /= 2
        times = [
            seconds(Dropped(r.dropped, corrected(r.flops, r.seconds))) for r in rows
        ]
        best = times.index(min(times))
        self._steady_steps += 1
        if self.price is None or times[best] < (1 - _WORTH_CHANGING) * seconds(
            measured
        ):
            price = rows[best].price
            alike = [index for index, row in enumerate(rows) if row.price == price]
            chosen = price, (best + 1 - alike[0]) / len(alike)
            if chosen != (self.price, self._share):
                (self.price, self._share), self._steady_steps = chosen, 0
