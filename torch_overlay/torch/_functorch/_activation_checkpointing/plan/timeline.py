"""Foretell the uses of pages, from the order in which they were used before.

The timeline is a list of labels, one for each use of a page. Its *cursor* is an earlier
place at which the script did what it does now, so all from there on is the likely
future. When the script departs from that, the cursor finds another such place.
"""

import bisect
import enum
from collections import defaultdict


# With more uses than this, most of the older ones are forgotten.
_MOST_USES = 2**19
# The cursor skips up to this many foretold uses that do not come, and ignores a use
# that comes up to this many places late.
_SLACK = 24
# After _RESTLESS more misses than hits, the cursor looks for a better place. After
# _LOST, nothing is foretold until it has found one.
_RESTLESS, _LOST = 4, 32
# A new place has to agree with this many of the latest uses, at least and at best.
_LEAST_MATCH, _BEST_MATCH = 3, 12
# The new place is looked for among this many events of the latest use's label.
_CANDIDATES = 48
_RUN = 64


class Event(enum.IntEnum):
    DEATH = 0
    BIRTH = 1
    USE = 2


class Timeline:
    def __init__(self) -> None:
        self._labels: list[int] = []
        # The demand at each use, and the highest in each run of them.
        self._demands: list[int] = []
        self._highest: list[int] = []
        # By label, ``3 * place + event`` for each of its events.
        self._events: dict[int, list[int]] = defaultdict(list)
        self.cursor, self._misses, self._step_start = 0, _LOST, 0

    def __len__(self) -> int:
        return len(self._labels)

    @property
    def is_following(self) -> bool:
        return self._misses < _LOST and self.cursor < len(self._labels)

    def note(self, label: int, event: Event) -> None:
        self._events[label].append(3 * len(self._labels) + event)

    def _append(self, label: int, demand: int) -> None:
        if not len(self._labels) % _RUN:
            self._highest.append(demand)
        elif demand > self._highest[-1]:
            self._highest[-1] = demand
        self._events[label].append(3 * len(self._labels) + 2)
        self._labels.append(label)
        self._demands.append(demand)

    def _match(self, place: int) -> int:
        """How many uses up to that place are like the latest ones."""
        labels, count = self._labels, 1
        while count < min(_BEST_MATCH, place + 1):
            if labels[place - count] != labels[-1 - count]:
                break
            count += 1
        return count

    def _look_elsewhere(self, label: int) -> None:
        """Move the cursor to the place that matches the latest uses best.

        Of equal matches, the next after the cursor is taken, or else the latest.
        """
        events = self._events[label]
        first = bisect.bisect_left(events, 3 * (self.cursor - 8 * _SLACK))
        near, latest = events[first : first + _CANDIDATES], events[::-1][:_CANDIDATES]
        last = len(self._labels) - _SLACK
        places = [e // 3 for e in near + latest if e % 3 == 2 and e // 3 < last]
        best = max(places, key=self._match, default=None)
        if best is not None and self._match(best) >= _LEAST_MATCH:
            self.cursor, self._misses = best + 1, 0

    def use(self, label: int, demand: int) -> None:
        labels, cursor = self._labels, self.cursor
        ahead = labels[cursor : cursor + _SLACK]
        if label in ahead:
            self.cursor += ahead.index(label) + 1
            if 0 < self._misses < _LOST:
                self._misses -= 1
        elif label not in labels[max(cursor - _SLACK, 0) : cursor]:
            self._misses = min(self._misses + 1, _LOST)
        self._append(label, demand)
        if self._misses >= _RESTLESS:
            self._look_elsewhere(label)
        if len(labels) > _MOST_USES:
            self._shorten()

    def end_step(self) -> None:
        """Move the cursor to this step's start, since the next is likely the same."""
        self.cursor, self._misses = self._step_start, 0
        self._step_start = len(self._labels)

    def _shorten(self) -> None:
        """Keep the latest uses, and the end of the last step, which has its update."""
        labels, demands, events = self._labels, self._demands, self._events
        latest = len(labels) - _MOST_USES // 3
        end = min(self._step_start, latest)
        kept = [*range(max(end - _MOST_USES // 3, 0), end), *range(latest, len(labels))]
        places = {old: new for new, old in enumerate(kept)}
        self._labels, self._demands, self._highest = [], [], []
        for old in kept:
            self._append(labels[old], demands[old])
        self._events = defaultdict(list)
        for label, own in events.items():
            if new := [3 * places[e // 3] + e % 3 for e in own if e // 3 in places]:
                self._events[label] = new
        self._step_start = bisect.bisect_left(kept, self._step_start)
        self.cursor = bisect.bisect_left(kept, self.cursor)

    def next_event(self, label: int | None) -> tuple[int, int]:
        """The place and kind of a label's next event.

        A BIRTH belongs to a later page, so it means that nothing is known of the live
        one.
        """
        events = self._events.get(label, ())  # type: ignore[arg-type]
        index = bisect.bisect_left(events, 3 * self.cursor)
        return divmod(events[index], 3) if index < len(events) else (0, Event.BIRTH)

    def rise_until(self, place: int) -> int:
        """The most by which the demand will grow before that place."""
        start, end, demands = self.cursor, min(place + 1, len(self)), self._demands
        first, last = start // _RUN + 1, end // _RUN
        if first >= last:
            parts = demands[start:end]
        else:
            parts = self._highest[first:last]
            parts += demands[start : first * _RUN] + demands[last * _RUN : end]
        return max(max(parts, default=0) - demands[max(start - 1, 0)], 0)
