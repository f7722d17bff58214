"""Measure how fast a device's kernels and its link are, with events."""

import heapq
import itertools
import statistics
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.calls import KernelCall
from ...kernels.costs import call_flops, first_guess
from ...memory.link import bytes_in
from ...memory.pager import Pager


# A rate is the median of this many kernels, which are the largest of their kind.
_SAMPLES = 15
# The link is timed with copies of this share of the limit, up to this many bytes.
_PROBE_SHARE, _LARGEST_PROBE, _PROBES = 1 / 64, 2**26, 3
# The kinds of work: FLOPs in 32-bit matmuls, FLOPs in 16-bit ones, and bytes.
FLOPS, HALF_FLOPS, BYTES = range(3)


class Work(NamedTuple):
    """What one kernel computes, and the bytes that it reads and writes."""

    kind: int
    amount: int
    traffic: int


def work_of(call: Any, result: Any, results: list[Tensor]) -> Work:
    """The work of an ``OpCall`` that has run."""
    tensors = (t for t in (*call.tensors, *results) if t.layout is torch.strided)
    traffic = sum(t.numel() * t.element_size() for t in tensors)
    if call.facts.rereads and call.facts.is_aten and call.is_dense():
        described = KernelCall.of_tensors(call.op, call.args, call.kwargs, result)
        if flops := call_flops(described):
            is_half = call.tensors[0].element_size() <= 2
            return Work(HALF_FLOPS if is_half else FLOPS, flops, traffic)
    is_kernel = "empty" not in str(call.op)
    return Work(BYTES, traffic * is_kernel, traffic * is_kernel)


class KernelRates:
    def __init__(self, pager: Pager) -> None:
        self._pager, self._numbers = pager, itertools.count()
        # Per second, for each kind of work.
        self.guessed = first_guess(pager.device)
        self.rates = list(self.guessed)
        # For each kind, a heap of the amount, a tie-breaker, and the two events.
        self._samples: list[list[tuple[int, int, Any, Any]]] = [[], [], []]
        self._measured = [0, 0, 0]
        self._has_probed = pager.device.type == "cpu"

    def seconds(self, work: Work) -> float:
        return max(
            work.amount / self.rates[work.kind], work.traffic / self.rates[BYTES]
        )

    def corrected(self, flops: float, guess: float, is_half: bool) -> float:
        """The seconds of kernels with those FLOPs, from the first guess at them."""
        kind, (guessed, rates) = int(is_half), (self.guessed, self.rates)
        rest = max(guess - flops / guessed[kind], 0)
        return flops / rates[kind] + rest * guessed[BYTES] / rates[BYTES]

    def wants(self, work: Work) -> bool:
        samples = self._samples[work.kind]
        return work.amount > (samples[0][0] if len(samples) == _SAMPLES else 0)

    def add(self, work: Work, start: Any, end: Any) -> None:
        heapq.heappush(
            samples := self._samples[work.kind],
            (work.amount, next(self._numbers), start, end),
        )
        if len(samples) > _SAMPLES:
            heapq.heappop(samples)

    def has_news(self) -> bool:
        """Whether the samples of a kind have doubled since they were measured."""
        return any(len(s) > 2 * n for s, n in zip(self._samples, self._measured))

    def measure(self) -> None:
        """Set the rates from the samples. The host waits for the device."""
        self._measured = list(map(len, self._samples))
        seconds = self._pager.link.seconds_between
        for kind, samples in enumerate(self._samples):
            times = [(amount, seconds(start, end)) for amount, _, start, end in samples]
            if rates := [amount / time for amount, time in times if time > 0]:
                self.rates[kind] = statistics.median(rates)

    def probe_link(self) -> None:
        """Time the link, once, when there is room. The host waits for the device."""
        pager, link = self._pager, self._pager.link
        size = min(int(_PROBE_SHARE * pager.limit.size) + 1, _LARGEST_PROBE)
        if self._has_probed or size > pager.limit.size - pager.level - pager.promised:
            return
        self._has_probed = True
        if (memory := pager.allocate(size, may_evict=False)) is None:
            return
        link.await_side_streams()
        block = link.host.allocate(size)
        pair = bytes_in(memory), link.host.bytes_of(block, size)
        for is_outward in (True, False):
            marks = [link.mark()]
            for _ in range(_PROBES):
                link.copy(pair[is_outward], pair[not is_outward])
                marks.append(link.mark())
            times = itertools.starmap(link.seconds_between, itertools.pairwise(marks))
            pager.clock.rates[is_outward] = size / max(min(times), 1e-9)
        link.host.free(block)
