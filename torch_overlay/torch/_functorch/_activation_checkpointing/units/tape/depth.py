"""Choose the price above which saved tensors are moved, and not dropped.

``search.ladder`` defines *rung* and *price*. The *depth* is that highest price.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...memory.pager import Pager
from ...memory.pages import Kind
from ...plan.hiding import Dropped, OVERLAP, step_seconds


# A new depth has to save this share of the time. It changes which pages move, so the
# guide then has to learn their order again.
_WORTH_CHANGING = 0.02
# If a step takes this many times as long as planned, half as much of the compute is
# taken to hide copies from then on.
_DISAPPOINTING = 1.05
_GOLDEN_RATIO = 0.618034
_PASSES = Kind.ACTIVATIONS, Kind.BACKWARD


class Row(NamedTuple):
    """The effect of dropping all the rungs up to ``price``, in every tape."""

    price: tuple[float, float]
    freed: int
    # ``freed`` is at the step's fullest moment. The rest are totals over all of its
    # micro-batches, and the seconds are estimated from the default rates.
    dropped: float
    flops: float
    seconds: float


class Depth:
    def __init__(self) -> None:
        # The price of the dearest rung that may be dropped. None until a step is
        # measured.
        self.price: tuple[float, float] | None = None
        # Identical blocks have rungs of equal price. This share of the tapes with a
        # rung at exactly ``price`` drop it.
        self._share = 1.0
        self._overlap, self._steady_steps = OVERLAP, 0

    def allows(self, price: tuple[float, float], place: int) -> bool:
        """Whether the tape at that ``place`` in the step may drop a rung of ``price``.

        The golden ratio spreads the tapes that do evenly, and so spreads the link's
        work.
        """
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
        """Set the depth from the step that has just ended.

        ``corrected`` turns FLOPs and a first guess at their seconds into measured
        seconds.
        """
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
