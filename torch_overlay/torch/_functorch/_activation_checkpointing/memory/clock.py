"""Reckon when the device gets to the work that the host has queued.

The host runs ahead of the device, and asking the device would make it wait. So this
clock adds up estimates instead. A wrong one costs time only: events order the work.
"""

from collections import Counter

from .pages import current_kind, Kind


# Bytes per second each way, until they are measured: about 60% of PCIe 4 with 16 lanes,
# and then for a CPU, a slow disk.
BYTES_PER_SECOND = 20e9, 0.2e9


class Clock:
    """Each pair is indexed by ``is_outward``: to the device, and then to the host."""

    def __init__(self, is_cpu: bool) -> None:
        self.rates = [BYTES_PER_SECOND[is_cpu]] * 2
        # When the kernels so far will have ended, and the copies so far.
        self.now, self._free_at = 0.0, [0.0, 0.0]
        # All the bytes that have crossed the link.
        self.traffic = 0
        self.restart(is_traced=False)

    def restart(self, is_traced: bool) -> None:
        self.start = self.now
        # By the phase of the step: the seconds of its kernels, those for which they had
        # to wait, and the bytes each way.
        self.computed: Counter[Kind] = Counter()
        self.waited: Counter[Kind] = Counter()
        self.copied: tuple[Counter[Kind], ...] = Counter(), Counter()
        # The start and end of what has run: copies each way, and then kernels.
        self.spans: list[list[list[float]]] | None = [[], [], []] if is_traced else None

    def _trace(self, lane: int, start: float, end: float) -> None:
        if self.spans is not None:
            if (spans := self.spans[lane]) and spans[-1][1] >= start:
                spans[-1][1] = end
            else:
                spans.append([start, end])

    def compute(self, seconds: float) -> None:
        self._trace(2, self.now, self.now + seconds)
        self.now += seconds
        self.computed[current_kind()] += seconds  # type: ignore[assignment]

    def copy(self, size: int, is_outward: bool) -> float:
        """Queue a copy behind the others in its direction, and return its end."""
        start = max(self.now, self._free_at[is_outward])
        end = self._free_at[is_outward] = start + size / self.rates[is_outward]
        self._trace(is_outward, start, end)
        self.copied[is_outward][current_kind()] += size
        self.traffic += size
        return end

    def wait(self, until: float) -> None:
        if until > self.now:
            self.waited[current_kind()] += until - self.now  # type: ignore[assignment]
            self.now = until

    def backlog(self, is_outward: bool) -> float:
        """The bytes that are queued and have not crossed yet."""
        return max(self._free_at[is_outward] - self.now, 0) * self.rates[is_outward]
