"""A measured step, as plain data. Graphs appear in it by name."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Moment(NamedTuple):
    # The name and the number of waiting calls of each graph, sorted by name.
    waiting: tuple[tuple[str, int], ...] = ()
    # The graph that is running, if one is, and which of its passes.
    running: str | None = None
    in_backward: bool = False

    def graphs(self) -> list[str]:
        running = [] if self.running is None else [self.running]
        return list(dict.fromkeys([*(graph for graph, _ in self.waiting), *running]))


class Outside(NamedTuple):
    """What a moment holds outside the compiled calls. No plan changes them."""

    size: int
    # What an optimizer adds to ``size`` if there is room for it to step whole.
    optional: int = 0


def keep_fullest(moments: dict[Moment, Outside], moment: Moment, new: Outside) -> None:
    known = moments.get(moment, new)
    size = max(known.size, new.size)
    moments[moment] = Outside(size, max(sum(known), sum(new)) - size)


@dataclass
class MeasuredStep:
    """Its sizes are demands: what was evicted counts as if it were on the device."""

    resident: int = 0
    peak: int = 0
    moments: dict[Moment, Outside] = field(default_factory=dict)
    calls: Counter[str] = field(default_factory=Counter)
    # The peak of each stretch of the step, with the event that ended the stretch.
    curve: list[tuple[int, str]] = field(default_factory=list)
    has_compile: bool = False
    # Whether a call was larger than the sizes that its graph's share was planned for.
    has_outgrown: bool = False
