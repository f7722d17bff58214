"""Make room for a call that the plan does not cover."""

import math
from collections.abc import Callable, Iterable

from .boundary import StepBoundary
from .graphs import Call
from .offload import CAN_OFFLOAD
from .plans import Plans
from .settings import FIRST_EAGER_SHARE


# Gradients and Adam's two moments, which the first step has yet to allocate.
_COPIES_TO_COME = 3
# A lean compile is replaced once its peak is over this share of the free room.
_LEAN_ENOUGH = 0.8


class Room:
    def __init__(self, plans: Plans, boundary: StepBoundary, may_offload: bool) -> None:
        self._plans, self._observer, self._boundary = plans, plans.observer, boundary
        self._may_offload = may_offload and plans.limit.is_set and CAN_OFFLOAD
        self._restore_gradients: Callable[[], object] | None = None

    def free(self) -> int:
        """About what a lean call can take, once the waiting calls are offloaded."""
        observer, plans = self._observer, self._plans
        level, to_come = observer.level, observer.trainable_bytes
        if self._may_offload:
            holding = (c for c in self._boundary.calls if not c.is_checkpointed)
            held = sum(call.footprint.held for call in holding)
            level -= max(held - observer.offloader.count().compiled_moved, 0)
        if plans.history.steps == 0:
            to_come *= _COPIES_TO_COME
        room = plans.limit.target - level - max(to_come, plans.history.eager_rise())
        return 0 if plans.limit.wants_lowest else max(room, 0)

    def retire_lean_compiles(self) -> None:
        """A lean plan was low enough for the room at its compile, which may be gone."""
        room = _LEAN_ENOUGH * self.free()
        for graph in self._plans.graphs.values():
            for compile in graph.live_compiles(has_share=False):
                peak = graph.charged(compile.plan.footprint).peak() * compile.growth
                if peak > room and not (compile.is_lowest or graph.checkpointed):
                    compile.is_stale = True

    def _is_covered(self, is_planned: bool) -> bool:
        forecast = self._plans.forecast
        return is_planned and forecast is not None and forecast.fits

    def before_forward(
        self, peak: int, args: Iterable[object], is_planned: bool
    ) -> None:
        """Offload until a call of this ``peak``, and the rest of its step, will fit."""
        if not self._may_offload:
            return
        observer, plans, size = self._observer, self._plans, 0
        offloader = observer.offloader
        if plans.current is None:
            offloader.allowance = min(
                offloader.allowance, FIRST_EAGER_SHARE * self.free()
            )
        if not self._is_covered(is_planned):
            rest = plans.history.eager_rise() + observer.trainable_bytes
            size = observer.level + peak + rest - plans.limit.target
        # A measured step has to learn how much could be offloaded.
        if size > 0 or observer.recorder or offloader.allowance < math.inf:
            nodes = (call.node and call.node() for call in self._boundary.calls)
            observer.level -= offloader.make_room(args, filter(None, nodes), size)

    def before_backward(self, call: Call, is_planned: bool, resident: int) -> None:
        if self._is_covered(is_planned):
            return
        observer, peak = self._observer, call.footprint.backward
        if not observer.read():  # the last reading may be from before any gradient
            observer.level = max(observer.level, resident + observer.gradient_bytes())
        if self._plans.current is None or not self._may_offload:
            return
        self.before_forward(peak, (), is_planned)
        # A call that ran the plan before a surprise cannot run lean any more. What it
        # did not count on is the gradients of the calls that came after it.
        excess = observer.level + peak - self._plans.limit.target
        if excess > 0 and call.compile.has_share:
            gradients = observer.gradients()
            self._restore_gradients = observer.offloader.set_aside(gradients, excess)

    def after_backward(self) -> None:
        if self._restore_gradients is not None:
            self._restore_gradients()
