"""Cut the forward into segments that the backward can rebuild one at a time.

Saving every buffer that is live across a point of the forward stops recomputation
there. Good points are those where little is live, such as the residual stream between
blocks. A skip connection or a mask crosses many points, and is paid for once.

While a segment is rebuilt, only the cuts before it are still held. So segments early
in the model can be longer than late ones, and a shortest-path search finds how long.
"""

import bisect
import functools
import itertools
import math
from typing import NamedTuple

from ..memory_model.graph import BufferId, Buffers, INPUT, OpId
from ..memory_model.simulator import Position, Simulator


# A segment spans at most this many candidate points, which keeps the search linear.
_LONGEST_SEGMENT = 64


class _Point(NamedTuple):
    position: Position  # in the forward; the cut is just before this op
    live: list[BufferId]


class _Segment(NamedTuple):
    first: int  # the point at which it starts
    peak: int  # the bytes to recompute it, not counting the earlier cuts
    cut_bytes: int  # the bytes that the cut at its end adds


class CutPoints:
    def __init__(self, estimate: Simulator) -> None:
        graph = self._graph = estimate.graph
        everything = estimate(graph.savable)
        order = everything.forward.order
        position_of = {op: position for position, op in enumerate(order)}
        self._birth = {
            b: position_of[op] for op in order for b in graph.ops[op].outputs
        }

        # Estimate what the backward of each part of the forward takes, from the plan
        # that saves everything. Match each backward op to the forward position at which
        # as many bytes had been saved as are still held, and keep the highest memory.
        stored = [0] * len(order)
        freed = [0] * len(everything.backward.order)
        for buffer in everything.saved - graph.pinned:
            stored[self._birth[buffer]] += graph.sizes[buffer]
            freed[everything.backward.last_use.get(buffer, -1)] += graph.sizes[buffer]
        stored_before = [0, *itertools.accumulate(stored)]
        highest, held = [0] * len(order), stored_before[-1]
        for memory, size in zip(everything.backward.memory, freed):
            front = max(bisect.bisect_left(stored_before, held) - 1, 0)
            highest[front] = max(highest[front], memory)
            held -= size

        self._points = self._find_points(order, estimate(frozenset()).backward.last_use)
        self._segments: list[list[_Segment]] = []  # by their last point
        positions = [position for position, _ in self._points]
        tops = [max(highest[a:b], default=0) for a, b in itertools.pairwise(positions)]
        for last, (_, live) in enumerate(self._points):
            waiting = sorted(live, key=self._birth.__getitem__)
            segments, top, added = [], 0, 0
            for first in reversed(range(max(last - _LONGEST_SEGMENT, 0), last)):
                top = max(top, tops[first])
                while waiting and self._birth[waiting[-1]] >= positions[first]:
                    added += graph.sizes[waiting.pop()]
                peak = top - stored_before[positions[first]]
                segments.append(_Segment(first, peak, added))
            self._segments.append(segments)

    def _find_points(
        self, order: list[OpId], needed: dict[BufferId, Position]
    ) -> list[_Point]:
        """Both ends of the forward, and the local minima of its live bytes."""
        graph = self._graph
        live: set[BufferId] = set()
        points = []
        for position in reversed(range(1, len(order))):
            op = graph.ops[order[position]]
            live.difference_update(op.outputs)
            live.update(
                b
                for b in op.inputs
                if b in needed and graph.makers[b] != INPUT and b not in graph.pinned
            )
            savable = live & graph.savable
            # Inside a checkpointed region, too little can be saved to make a cut.
            blocked = sum(graph.sizes[b] for b in live - savable)
            size = sum(graph.sizes[b] for b in savable)
            price = size if blocked <= size else math.inf
            points.append((price, position, list(savable)))
        points.reverse()
        sizes = [math.inf, *(size for size, _, _ in points), math.inf]
        minima = [
            _Point(position, saved)
            for (size, position, saved), before, after in zip(points, sizes, sizes[2:])
            if size < before and size <= after
        ]
        return [_Point(0, []), *minima, _Point(len(order), [])]

    def plan(self, peak: float) -> Buffers | None:
        """The cuts that save the fewest bytes and should stay under ``peak``."""
        held: list[float] = [0]
        previous = [0]
        for segments in self._segments[1:]:
            best, choice = math.inf, 0
            for first, needed, added in segments:
                if needed > peak:
                    break
                before = held[first]
                if before + added < best and before + needed <= peak:
                    best, choice = before + added, first
            held.append(best)
            previous.append(choice)
        if held[-1] == math.inf:
            return None
        saved: list[BufferId] = []
        point = previous[-1]
        while point:
            saved += self._points[point].live
            point = previous[point]
        return frozenset(saved)

    @functools.cached_property
    def lowest_peak(self) -> float:
        """The least ``peak`` for which ``plan`` has an answer, to within 0.2%."""
        # Cutting at every point gives the smallest segments and saves the most bytes,
        # so it bounds the answer on both sides.
        shortest = [segments[0] for segments in self._segments[1:]]
        low = float(max(1, *(segment.peak for segment in shortest)))
        high = low + sum(segment.cut_bytes for segment in shortest)
        while high > 1.002 * low:
            middle = math.sqrt(low * high)
            if self.plan(middle) is None:
                low = middle
            else:
                high = middle
        return high
