"""Tell where one training step ends and the next begins."""

import torch

from .graphs import Call
from .recorder import Event


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class StepBoundary:
    """A step ends once an optimizer has stepped and no call awaits its backward.

    So a GAN's step goes on past the critic's optimizer, until the generator's.
    """

    def __init__(self) -> None:
        # The kinds of event that this step has had so far.
        self.events: set[Event] = set()
        self._waiting: dict[Call, None] = {}
        self._optimizers: set[int] = set()
        # Whether some call is always waiting, as under retain_graph.
        self._is_never_idle = False

    @property
    def at_start(self) -> bool:
        return "forward" not in self.events

    def holding(self) -> list[Call]:
        return [call for call in self._waiting if call.holds]

    def note(self, event: Event, call: Call | None) -> None:
        self.events.add(event)
        if call is None:
            return
        if event == "returned" and call.has_backward and not in_backward():
            self._waiting[call] = None
            call.compile.graph.waiting += call.holds
        elif event in ("done", "dropped") and call in self._waiting:
            del self._waiting[call]
            call.compile.graph.waiting -= call.holds

    def optimizer_stepped(self, optimizer: object) -> list[Call]:
        """Returns the calls whose backward is no longer to be waited for."""
        if self.at_start:
            return []
        self._is_never_idle |= id(optimizer) in self._optimizers and not in_backward()
        self._optimizers.add(id(optimizer))
        return list(self._waiting) if self._is_never_idle else []

    def has_ended(self) -> bool:
        return bool(self._optimizers) and not self._waiting and not in_backward()

    def reset(self) -> None:
        self.events.clear()
        self._optimizers.clear()
