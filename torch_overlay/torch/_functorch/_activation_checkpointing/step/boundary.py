"""Tell where a training step ends, and which calls are waiting."""

from collections import Counter

from ..graphs.autograd_nodes import in_backward
from .graphs import Call
from .measured import Waiting
from .recorder import Event


class StepBoundary:
    """A step ends once an optimizer has stepped and no call awaits its backward.

    So a GAN's step goes on past the critic's optimizer, until the generator's.
    """

    def __init__(self) -> None:
        # How often each event has come in this step.
        self.events: Counter[Event] = Counter()
        # The calls that await their backward, the oldest first.
        self.calls: dict[Call, None] = {}
        # By graph, the number of those that hold their saved tensors.
        self.holding: Counter[str] = Counter()
        self._optimizers: set[int] = set()
        # Set for good once an optimizer steps twice within one step, as when a retained
        # call is always waiting. From then on each optimizer's step ends the step.
        self._is_never_idle = False

    def waiting(self) -> Waiting:
        return tuple(sorted(item for item in self.holding.items() if item[1]))

    def note(self, event: Event, call: Call | None) -> None:
        self.events[event] += 1
        if call is None or call.is_recompute:
            return
        if event == "returned" and call.node is not None:
            self.calls[call], change = None, 1
        elif event in ("done", "dropped") and self.calls.pop(call, call) is None:
            change = -1
        else:
            return
        if not call.is_checkpointed:
            self.holding[call.compile.graph.name] += change

    def optimizer_stepped(self, optimizer: object) -> list[Call]:
        """Returns the calls whose backward is no longer to be waited for."""
        if not self.events["forward"]:
            return []
        self._is_never_idle |= id(optimizer) in self._optimizers and not in_backward()
        self._optimizers.add(id(optimizer))
        return list(self.calls) if self._is_never_idle else []

    def has_ended(self) -> bool:
        return bool(self._optimizers) and not self.calls and not in_backward()

    def reset(self) -> None:
        self.events.clear()
        self._optimizers.clear()
