"""Give a pager a guide while it needs one. A guide costs the host time at each op."""

import weakref
from dataclasses import dataclass

from torch._functorch import config

from ...memory.pager import Pager


# A guide starts with the run, so that it has recorded the whole of the first step that
# needs it. It stops after this many stretches with no move: the first number if nothing
# has ever moved, and else the second.
_QUIET_STRETCHES = 3, 32


@dataclass
class _Need:
    traffic: int = 0
    has_dropped: bool = False
    stretches_left: int = _QUIET_STRETCHES[False]


class Guides:
    def __init__(self) -> None:
        self._needs = weakref.WeakKeyDictionary[Pager, _Need]()

    def switch(self, pager: Pager) -> None:
        """Start or stop the pager's guide. Call this before each call of a model."""
        need, policy = self._needs.setdefault(pager, _Need()), pager.policy
        if (need.traffic, need.has_dropped) != (pager.traffic, pager.has_dropped):
            need.traffic, need.has_dropped = pager.traffic, pager.has_dropped
            need.stretches_left = _QUIET_STRETCHES[pager.traffic > 0]
        is_traced = config.activation_memory_report_dir is not None
        may_hide = pager.device.type != "cpu" and policy.may_move
        may_hide &= policy.limit not in (None, "lowest")
        if not (need.stretches_left > 0 and (may_hide or is_traced)):
            pager.set_guide(None)
        elif pager.guide is None:
            from .guide import Guide  # it imports SymPy, which takes a second

            with pager.lock:
                pager.set_guide(Guide(pager, may_hide, is_traced))

    def end_stretch(self, pager: Pager, is_a_step: bool) -> None:
        self._needs.setdefault(pager, _Need()).stretches_left -= 1
        with pager.lock:
            if pager.guide is not None:
                pager.guide.end_stretch(is_a_step)
