"""Make room on one device by dropping what its tapes can rebuild most cheaply.

Each waiting tape offers its ladder, and the pager offers to evict. That is the
multiple-choice knapsack of ``plan/sharing.py``, with the same greedy rule. But a drop
takes no time, so it is solved at the moment when the room is needed. No step has to be
forecast, and none that differs from the last has a wrong plan.

What a move costs depends on how much of it the link can hide. So at the end of each
step, ``depth`` finds the price beyond which moving is cheaper.
"""

import heapq
import itertools
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

from ...memory.pager import Pager, Recomputed
from ...plan.hiding import Dropped
from .depth import Depth, Row
from .recording import Recording
from .tapes import Tape, TapeState


# The first step lacks the optimizer's state, so it takes two to show that a step fits.
_FIRST_STEPS = 2
# In the first steps, nothing is noted while the demand is under this share of the
# target.
_AMPLE = 1 / 16
# Taping stops once this many steps in a row have needed no room.
_CALM_STEPS = 32
# The host's time to start the two copies of a move.
_MOVE_SECONDS = 20e-6
# A backward takes about twice as long as its forward.
_PASSES = 3
_MOST_PRICES = 256


class Dropping:
    """The pager's ``dropper``. Its methods run under the pager's lock."""

    def __init__(self, pager: Pager) -> None:
        self._pager, self._policy = pager, pager.policy
        # The tapes that have ended, numbered in that order.
        self._tapes = weakref.WeakKeyDictionary[Tape, int]()
        self._numbers = itertools.count()
        # A heap with the next rung of each tape: its price, the tape's number, the
        # rung's index, and the tape.
        self._offers: list[tuple[Any, int, int, weakref.ref[Tape]]] = []
        # The offers that were passed over, because moving those tensors is cheaper.
        self._held_back: list[Any] = []
        self._depth = Depth()
        self._prices: dict[Hashable, Any] = {}
        self._steps = self._needed_until = 0
        self._start_step()

    def _start_step(self) -> None:
        self._first_place = next(self._numbers)
        # The FLOPs and the estimated seconds of the step's forwards, and of its
        # replays.
        self._forward, self._redone = [0.0, 0.0], [0.0, 0.0]
        self._all_dropped = 0
        # The bytes that are dropped now, and the most so far.
        self._dropped = self._most_dropped = 0
        # The most bytes that the waiting tapes have saved at once, with the prices and
        # the size of each of those tapes.
        self._fullest: tuple[int, list[tuple[Any, int]]] = 0, []

    def is_wanted(self) -> bool:
        """Whether a forward that starts now should be taped."""
        pager = self._pager
        if (policy := pager.policy) is not self._policy:
            self._policy, self._steps, self._needed_until = policy, 0, 0
            self._depth = Depth()
        is_first = self._steps < _FIRST_STEPS
        if policy.limit is None:  # for the report
            return is_first
        # With moves off, nothing could make up for a tape that starts too late.
        if policy.limit == "lowest" or not policy.may_move:
            return True
        is_needed = self._steps < self._needed_until
        return is_needed or (is_first and pager.demand > _AMPLE * pager.target)

    def _waiting(self) -> list[Tape]:
        return [tape for tape in self._tapes if tape.state is TapeState.WAITING]

    def _offer(self, tape: Tape) -> None:
        if tape.rung < len(rungs := tape.prices.rungs):
            place, ref = self._tapes[tape], weakref.ref(tape)
            heapq.heappush(
                self._offers, (rungs[tape.rung].price, place, tape.rung, ref)
            )

    def start(self, is_checked: bool) -> Recording:
        return Recording(Tape(self._pager, self._offer_again), is_checked)

    def _offer_again(self, tape: Tape) -> None:
        with self._pager.lock:
            tape.rung = 0
            self._offer(tape)

    def finish(self, recording: Recording) -> None:
        if not (saved := recording.finish()):
            return
        tape, key = recording.tape, recording.signature(saved)
        if (prices := self._prices.get(key)) is None:
            from .prices import prices_of  # it imports SymPy, which takes a second

            if len(self._prices) >= _MOST_PRICES:
                self._prices.clear()
            prices = self._prices[key] = prices_of(
                recording.notes, saved, tape.pager.device
            )
        tape.prices, tape.saved = prices, list(map(weakref.ref, saved))
        tape.size = sum(buffer.size for buffer in saved)
        with self._pager.lock:
            tape.state, self._tapes[tape] = TapeState.WAITING, next(self._numbers)
            scale, waiting = tape.size / max(prices.size, 1), self._waiting()
            self._forward[0] += scale * prices.flops
            self._forward[1] += scale * prices.seconds
            self._dropped = sum(other.dropped for other in waiting)
            if (size := sum(other.size for other in waiting)) > self._fullest[0]:
                self._fullest = size, [(other.prices, other.size) for other in waiting]
            if len(self._offers) > 2 * len(waiting):
                self._offers = [offer for offer in self._offers if offer[-1]()]
                heapq.heapify(self._offers)
            if len(self._held_back) > 2 * len(waiting):
                self._held_back = [offer for offer in self._held_back if offer[-1]()]
            self._offer(tape)

    # What the pager asks

    def droppable(self) -> int:
        return sum(max(tape.size - tape.dropped, 0) for tape in self._waiting())

    def _is_cheaper_to_move(self, rung: Any, place: int) -> bool:
        pager = self._pager
        if self._depth.price is not None:
            is_cheaper = not self._depth.allows(rung.price, place - self._first_place)
        else:  # no copy is hidden
            move = _MOVE_SECONDS + sum(rung.size / rate for rate in pager.clock.rates)
            is_cheaper = rung.flops and self._seconds(rung.flops, rung.cost) > move
        may_move = pager.policy.may_move and not pager.is_host_full
        return is_cheaper and may_move and pager.works_in_place

    def _seconds(self, flops: float, guess: float) -> float:
        if (guide := self._pager.guide) is None or self._pager.device.type == "cpu":
            return guess
        is_half = any(prices.is_half for prices, _ in self._fullest[1])
        return guide.rates.corrected(flops, guess, is_half)

    def drop(self, size: float, at_any_price: bool) -> int:
        self._needed_until, freed = self._steps + _CALM_STEPS, 0
        while at_any_price and self._held_back:
            heapq.heappush(self._offers, self._held_back.pop())
        while self._offers and freed < size:
            _, place, index, ref = offer = heapq.heappop(self._offers)
            if (tape := ref()) is None or tape.rung != index:
                continue
            rung = tape.prices.rungs[index]
            if not at_any_price and self._is_cheaper_to_move(rung, place):
                self._held_back.append(offer)
            elif (gain := tape.step_down()) is not None:
                freed += gain
                self._redone[0] += rung.flops * gain / rung.size
                self._redone[1] += rung.cost * gain / rung.size
                self._offer(tape)
        self._dropped += freed
        self._all_dropped += freed
        self._most_dropped = max(self._most_dropped, self._dropped)
        return freed

    def _rows(self) -> Iterator[Row]:
        """A row for each rung of the step's fullest moment, the cheapest first."""
        total, tapes = self._fullest
        # The backward rebuilds one tape at a time, and needs the room for that.
        most = total - max((size for _, size in tapes), default=0)
        ladders = (
            [(rung, size / max(prices.size, 1)) for rung in prices.rungs]
            for prices, size in tapes
        )
        # Each micro-batch pays again.
        rounds = self._forward[1] / (
            sum(p.seconds * n / max(p.size, 1) for p, n in tapes) or 1
        )
        yield (row := Row((-1, 0), 0, 0, 0, 0))
        for rung, scale in heapq.merge(*ladders, key=lambda pair: pair[0].price):
            row = Row(
                max(row.price, rung.price),
                min(row.freed + int(scale * rung.size), most),
                row.dropped + rounds * scale * rung.size,
                row.flops + rounds * scale * rung.flops,
                row.seconds + rounds * scale * rung.cost,
            )
            yield row

    def end_step(self, with_choices: bool) -> Recomputed:
        pager, (all_flops, guess) = self._pager, self._forward
        whole = _PASSES * self._seconds(all_flops, guess) or 1

        def cost(flops: float, guess: float) -> tuple[float, float]:
            return flops / (all_flops or 1), self._seconds(flops, guess) / whole

        share, added = cost(*self._redone)
        rows = self._rows() if with_choices else ()
        cheapest = {row.freed: row for row in reversed(list(rows))}.values()
        choices = sorted((r.freed, *cost(r.flops, r.seconds)) for r in cheapest)
        recomputed = Recomputed(self._most_dropped, share, 1 + added, choices)
        is_tight = self._steps + _CALM_STEPS == self._needed_until
        if pager.guide is not None and pager.guide.may_hide and is_tight and guess:
            measured = Dropped(self._all_dropped, self._seconds(*self._redone))
            self._depth.choose(pager, list(self._rows()), measured, self._seconds)
        self._steps += 1
        self._start_step()
        return recomputed

    def close(self) -> None:
        for tape in list(self._tapes):
            tape.restore()
