"""Run a step eagerly once its plan shows that there is room to spare.

Eager mode is the fastest plan of all, but its memory is only estimated. So each call
asks again, and the first that may not fit runs compiled. To the step limit that is a
step which differs from its plan, and it makes room as for any other.
"""

from typing import NamedTuple

import torch
from torch import nn

from .process import say, spare_room


class _Load(NamedTuple):
    nbytes: int
    trainable: int


# The last plan under which a call ran eagerly, and the last where that went badly.
_tried: object = None
_given_up: object = None


class EagerChoice:
    """For the calls of one module."""

    def __init__(self) -> None:
        self._plan: object = None
        # Of its last compiled call, and of the one that the plan was made from.
        self._last: _Load | None = None
        self._planned: _Load | None = None

    def runs_eagerly(self, module: nn.Module, nbytes: int) -> bool:
        """``nbytes`` is the size of the call's inputs."""
        global _tried, _given_up
        parameters = list(module.parameters())
        load = _Load(nbytes, sum(p.requires_grad for p in parameters))
        plan, times = spare_room(parameters[0].device)
        if plan is not self._plan:
            self._plan, self._planned = plan, self._last
        if times is None and plan is _tried:
            _given_up = plan
        if (
            times
            and plan is not _given_up
            and (planned := self._planned) is not None
            and load.trainable <= planned.trainable
            # Attention's memory may grow as the square of the length.
            and max(nbytes / max(planned.nbytes, 1), 1) ** 2 <= times
        ):
            _tried = plan
            say("eager mode fits the limit, so steps run eagerly while it does.")
            return True
        if torch.is_grad_enabled() or self._last is None:
            self._last = load
        return False
