"""Tell where one training step ends and the next begins."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch


if TYPE_CHECKING:
    from .timeline import Call, Event


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class StepBoundary:
    """A step ends once an optimizer has stepped and no call awaits its backward.

    So a GAN's step goes on past the critic's optimizer, until the generator's.
    """

    def __init__(self) -> None:
        self.at_start = True
        # Whether a backward has run in this step, so that gradients are held.
        self.has_gradients = False
        self._waiting: dict[Call, None] = {}
        self._optimizers: set[int] = set()
        # Whether some call is always waiting, as under retain_graph.
        self._is_never_idle = False

    def holding(self) -> list[Call]:
        return [call for call in self._waiting if call.holds]

    def note(self, event: Event, call: Call | None) -> None:
        if call is None:
            return
        if event == "forward":
            self.at_start = False
        elif event == "backward":
            self.has_gradients = True
        elif event == "returned" and call.has_backward and not in_backward():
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
        self.at_start, self.has_gradients = True, False
        self._optimizers.clear()
