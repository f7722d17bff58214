"""Make room on one device by dropping what its tapes can rebuild most cheaply.

Each waiting tape offers its ladder, and the pager offers to evict at the link's price.
That is the multiple-choice knapsack of ``plan/sharing.py``, with the same greedy rule.
But a drop takes no time, so it is solved at the moment when the room is needed. No step
has to be forecast, and none that differs from the last has a wrong plan.
"""

import heapq
import itertools
import weakref
from collections.abc import Hashable
from typing import Any

from ...memory.link import BYTES_PER_SECOND
from ...memory.pager import Pager, Recomputed
from .recording import Recording
from .tapes import Tape, TapeState


# The first step lacks the optimizer's state, so it takes two to show that a step fits.
_FIRST_STEPS = 2
# In those, nothing is noted while the demand is under this share of the target.
_AMPLE = 1 / 16
# Taping stops once this many steps in a row have needed no room.
_CALM_STEPS = 32
# To start the two copies of a move.
_MOVE_SECONDS = 20e-6
# A backward takes about twice as long as its forward.
_PASSES = 3
_MOST_PRICES = 256


class Dropping:
    """The pager's ``dropper``. Its methods run under the pager's lock."""

    def __init__(self, pager: Pager) -> None:
        self._pager, self._policy = pager, pager.policy
        # The tapes that may be waiting, each with its place in the order of their ends.
        self._tapes = weakref.WeakKeyDictionary[Tape, int]()
        self._numbers = itertools.count()
        # The next rung of each tape: its price, and the tape's place, rung and self.
        self._offers: list[tuple[Any, int, int, weakref.ref[Tape]]] = []
        self._prices: dict[Hashable, Any] = {}
        self._steps = self._needed_until = 0
        self._start_step()

    def _start_step(self) -> None:
        # Each pair has FLOPs and seconds.
        self._forward, self._redone = [0.0, 0.0], [0.0, 0.0]
        # The bytes that are dropped now, and the most so far.
        self._dropped = self._most_dropped = 0
        # When the tapes saved the most: those bytes, and each tape's prices and size.
        self._fullest: tuple[int, list[tuple[Any, int]]] = 0, []

    def is_wanted(self) -> bool:
        """Whether a forward that starts now should be taped."""
        pager = self._pager
        if (policy := pager.policy) is not self._policy:
            self._policy, self._steps, self._needed_until = policy, 0, 0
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
            self._offer(tape)

    # What the pager asks

    def droppable(self) -> int:
        return sum(max(tape.size - tape.dropped, 0) for tape in self._waiting())

    def _is_cheaper_to_move(self, rung: Any) -> bool:
        pager = self._pager
        move = (
            _MOVE_SECONDS + 2 * rung.size / BYTES_PER_SECOND[pager.device.type == "cpu"]
        )
        is_cheaper = rung.flops and rung.cost > move
        return is_cheaper and pager.policy.may_move and pager.works_in_place

    def drop(self, size: float) -> int:
        self._needed_until, freed = self._steps + _CALM_STEPS, 0
        while self._offers and freed < size:
            *_, index, ref = heapq.heappop(self._offers)
            if (tape := ref()) is None or tape.rung != index:
                continue
            rung = tape.prices.rungs[index]
            if self._is_cheaper_to_move(rung) or (gain := tape.step_down()) is None:
                continue
            freed += gain
            self._redone[0] += rung.flops * gain / rung.size
            self._redone[1] += rung.cost * gain / rung.size
            self._offer(tape)
        self._dropped += freed
        self._most_dropped = max(self._most_dropped, self._dropped)
        return freed

    def _choices(self) -> list[tuple[int, float, float]]:
        """The rungs of the step's fullest moment, in the order that they would go."""
        flops, seconds = self._forward[0] or 1, _PASSES * self._forward[1] or 1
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
        rows = [(0, 0.0, 0.0)]
        for rung, scale in heapq.merge(*ladders, key=lambda pair: pair[0].price):
            freed, share, slowdown = rows[-1]
            if freed >= most:
                break
            share += rounds * scale * rung.flops / flops
            slowdown += rounds * scale * rung.cost / seconds
            rows.append((freed + int(scale * rung.size), share, slowdown))
        return rows

    def end_step(self, with_choices: bool) -> Recomputed:
        (flops, seconds), (all_flops, all_seconds) = self._redone, self._forward
        recomputed = Recomputed(
            self._most_dropped,
            flops / (all_flops or 1),
            1 + seconds / (_PASSES * all_seconds or 1),
            self._choices() if with_choices else [],
        )
        self._steps += 1
        self._start_step()
        return recomputed

    def close(self) -> None:
        for tape in list(self._tapes):
            tape.restore()
