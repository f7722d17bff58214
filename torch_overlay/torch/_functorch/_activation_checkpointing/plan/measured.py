"""A measured step, as plain data that can be pickled. Graphs appear by name."""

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
    # The graph of the latest call, and that call's load. Eager code's memory is taken
    # to grow with that graph's sizes.
    graph: str | None = None
    load: float = 1
    # If an optimizer steps: what it takes beyond ``outside`` when it steps whole.
    if_whole: int = 0

    def scales_like(self, other: "Sample") -> bool:
        return (self.load, self.if_whole) == (other.load, other.if_whole)


@dataclass
class MeasuredStep:
    """Its sizes are demands: what was evicted counts as if it were on the device."""

    resident: int = 0
    peak: int = 0
    samples: dict[Moment, list[Sample]] = field(default_factory=dict)
    # Each graph's number of calls, and the highest load among them.
    calls: Counter[str] = field(default_factory=Counter)
    loads: dict[str, float] = field(default_factory=dict)
    # The peak of each stretch of the step, with the event that ended the stretch.
    curve: list[tuple[int, str]] = field(default_factory=list)
    has_compile: bool = False
    # Whether a call was too large for its graph's share.
    has_outgrown: bool = False
    # The sizes of each graph's largest call.
    sizes: dict[str, dict[Any, int]] = field(default_factory=dict)
    # The same with their loads, of the steps that it has replaced in the history.
    replaced: dict[str, tuple[float, dict[Any, int]]] = field(default_factory=dict)

    def largest_calls(self, graph: str) -> list[tuple[float, dict[Any, int]]]:
        """The load and sizes of the graph's largest call, here or in ``replaced``."""
        own = [(self.loads[graph], self.sizes[graph])] if graph in self.loads else []
        return [*own, self.replaced[graph]] if graph in self.replaced else own

    def add(self, moment: Moment, sample: Sample) -> None:
        """Of the samples that scale alike, only the fullest is kept."""
        kept = self.samples.setdefault(moment, [])
        rivals = [s for s in kept if s.scales_like(sample)]
        if all(s.outside + s.overrun < sample.outside + sample.overrun for s in rivals):
            kept[:] = [s for s in kept if s not in rivals] + [sample]
