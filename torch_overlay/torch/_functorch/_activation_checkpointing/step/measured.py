"""A measured step, as plain data that can be pickled. Graphs appear by name."""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple


# Each graph with waiting calls, and how many, in the order of their names.
Waiting = tuple[tuple[str, int], ...]


class Moment(NamedTuple):
    waiting: Waiting = ()
    # The graph that is running, if one is, and which of its passes.
    running: str | None = None
    in_backward: bool = False

    def graphs(self) -> list[str]:
        running = [] if self.running is None else [self.running]
        return list(dict.fromkeys([*(graph for graph, _ in self.waiting), *running]))


class Sample(NamedTuple):
    """The fullest instant of a moment, less what the compiled calls hold then."""

    # The bytes that no plan changes, and the gradients among them.
    outside: int
    gradients: int = 0
    # How far the running pass went over a footprint that is only a forecast.
    overrun: int = 0
    # The loose tensors that could be offloaded. They are not part of ``outside``.
    movable: int = 0
    # The graph of the latest call, and that call's load. Eager code's memory is taken
    # to grow with that graph's sizes.
    graph: str | None = None
    load: float = 1
    # If an optimizer steps: what it takes beyond ``outside`` when it steps whole, and
    # when some of its state is parked.
    if_whole: int = 0
    if_parked: int = 0

    def scales_like(self, other: "Sample") -> bool:
        same = "load", "movable", "if_whole", "if_parked"
        return all(getattr(self, name) == getattr(other, name) for name in same)


class Update(NamedTuple):
    """The bytes that a divisible optimizer's step adds."""

    new_state: int
    # Its temporaries: in the smallest pieces with state parked, and whole.
    least: int
    whole: int


@dataclass
class MeasuredStep:
    """Parked state counts in ``resident`` and ``samples`` as if it were not parked."""

    resident: int = 0
    peak: int = 0
    # The peak if all of the state had been parked, and no optimizer had stepped.
    stateless_peak: int = 0
    samples: dict[Moment, list[Sample]] = field(default_factory=dict)
    # Each graph's number of calls, and the highest load among them.
    calls: Counter[str] = field(default_factory=Counter)
    loads: dict[str, float] = field(default_factory=dict)
    # The peak of each stretch of the step, with the event that ended the stretch.
    curve: list[tuple[int, str]] = field(default_factory=list)
    has_compile: bool = False
    # Whether anything that a compiled call held was moved off the device.
    has_moved: bool = False
    # The most calls that awaited their backward, those under a checkpoint included.
    most_waiting: int = 0
    # The sizes of each graph's largest call.
    sizes: dict[str, dict[Any, int]] = field(default_factory=dict)
    # The same with their loads, of the steps that it has replaced in the history.
    replaced: dict[str, tuple[float, dict[Any, int]]] = field(default_factory=dict)
    # Each compiled call with no backward: the calls that were waiting, and its graph.
    inference: set[tuple[Waiting, str]] = field(default_factory=set)
    # The most that one line of eager code allocated, and that line, if it was traced.
    largest_line: tuple[int, str] = (0, "")

    @functools.cached_property
    def eager_rise(self) -> int:
        """The most that it adds beside its compiled calls. Ask once it has ended."""
        busy = (samples for moment, samples in self.samples.items() if moment.graphs())
        sizes = (sample.outside for samples in busy for sample in samples)
        return max(sizes, default=self.resident) - self.resident

    @functools.cached_property
    def eager_extra(self) -> int:
        """The same, less the gradients."""
        busy = (samples for moment, samples in self.samples.items() if moment.graphs())
        sizes = (s.outside - s.gradients for samples in busy for s in samples)
        return max(max(sizes, default=0) - self.resident, 0)

    def largest_calls(self, graph: str) -> list[tuple[float, dict[Any, int]]]:
        """Loads and sizes: its own, and those that it stands for."""
        own = [(self.loads[graph], self.sizes[graph])] if graph in self.loads else []
        return [*own, self.replaced[graph]] if graph in self.replaced else own

    def add(self, moment: Moment, sample: Sample) -> None:
        """Of the samples that scale alike, only the fullest is kept."""
        kept = self.samples.setdefault(moment, [])
        rivals = [s for s in kept if s.scales_like(sample)]
        if all(s.outside + s.overrun < sample.outside + sample.overrun for s in rivals):
            kept[:] = [s for s in kept if s not in rivals] + [sample]
