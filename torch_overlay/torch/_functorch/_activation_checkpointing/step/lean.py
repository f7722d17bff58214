"""How much room a lean compile may take, and when it has to be compiled again."""

from ..graphs.autograd_nodes import in_backward
from .blocks import CAN_OFFLOAD
from .boundary import StepBoundary
from .graphs import Compile, InferenceCompile, LeanRoom, StepGraph
from .optimizers import local
from .plans import Plans
from .settings import UNMEASURED_SHARE


# A lean plan, or a probe, takes at most this share of the room that seems to be free.
CAUTION = 0.4
# A lean plan serves batches that are at least this many times as large as its own.
LEAN_GROWTH = 2
# Gradients and Adam's two moments, which the first step has yet to allocate.
_COPIES_TO_COME = 3
# A lean compile is replaced once its peak is over this share of the free room.
_LEAN_ENOUGH = 0.8
# A graph hands its gradients over only if that frees this share of the limit.
_WORTH_HANDING_OVER = 0.05


class LeanCompiles:
    def __init__(self, plans: Plans, boundary: StepBoundary, may_offload: bool) -> None:
        self._plans, self._observer, self._boundary = plans, plans.observer, boundary
        # Whether saved tensors can be moved off the device.
        self.may_offload = may_offload and plans.limit.is_set and CAN_OFFLOAD
        # It traces a compiled backward, which must then be free of side effects.
        self.uses_compiled_autograd = False
        # Whether a graph has had to start handing its gradients over.
        self.accumulates = False
        # Whether the step's plan foresees the coming call.
        self.is_expected = False
        # Those that have a lower variant, with the most that one of their calls takes.
        self._inference: dict[InferenceCompile, int] = {}

    def free(self, parks_state: bool = False) -> int:
        """About what a lean call can take, once the waiting calls are offloaded."""
        observer, plans = self._observer, self._plans
        level, to_come = observer.level, observer.trainable_bytes
        if parks_state:
            level -= observer.store.count().on_device
        if self.may_offload:
            holding = (c for c in list(self._boundary.calls) if not c.is_checkpointed)
            held = sum(call.footprint.held for call in holding)
            level -= max(held - observer.offloader.count().held_moved, 0)
        if plans.history.steps == 0 and not parks_state:
            to_come *= _COPIES_TO_COME
        room = plans.limit.target - level - max(to_come, plans.history.eager_rise())
        return 0 if plans.limit.wants_lowest else max(room, 0)

    def planned_for(self, graph: StepGraph) -> Compile | None:
        """An earlier run's lean compile, if the coming call is planned to run it."""
        return graph.planned_lean if self.is_expected else None

    def room_for(
        self, graph: StepGraph, is_dynamic: bool, is_checkpointed: bool
    ) -> LeanRoom:
        peak = self.free() * CAUTION / (1 + graph.holds_twice)
        if is_dynamic:
            # A checkpoint needs the same compile twice, so one has to serve all sizes.
            peak = 0 if is_checkpointed else peak / LEAN_GROWTH
        # What a call holds can be moved away, but its own peak has to fit.
        can_move = graph.can_move and not (is_checkpointed or graph.holds_twice)
        return LeanRoom(peak, self.free(parks_state=True) if can_move else 0)

    def compiled(self, compile: Compile) -> None:
        """An earlier run's plan holds only if this takes no more than it counts on."""
        graph = compile.graph
        if (planned := graph.planned_lean) is not None:
            ratio = graph.load(planned.sizes) / graph.load(compile.sizes)
            new, old = graph.scaled(compile.plan, ratio), graph.scaled(planned.plan, 1)
            pairs = zip(new.footprint, old.footprint)
            graph.has_changed |= any(a > b * (1 + UNMEASURED_SHARE) for a, b in pairs)
            graph.planned_lean = None

    def retire_lean_compiles(self) -> None:
        """A lean plan was low enough for the room at its compile, which may be gone."""
        room = _LEAN_ENOUGH * self.free()
        for graph in self._plans.graphs.values():
            for compile in graph.live_compiles(has_share=False):
                peak = graph.charged(compile.plan.footprint).peak() * compile.growth
                if peak > room and not (compile.is_lowest or graph.checkpointed):
                    compile.is_stale = True

    def _gains_by_handing_over(self, graph: StepGraph) -> bool:
        """It costs a compile, and a little time for each parameter in each backward."""
        limit, observer = self._plans.limit, self._observer
        needs = observer.level + _COPIES_TO_COME * observer.trainable_bytes
        needs += max((plan.peak for plan in graph.plans), default=0)
        room = needs if limit.wants_lowest else limit.target
        is_large = graph.early_gradient_bytes > _WORTH_HANDING_OVER * room
        return is_large and needs >= room and not self.uses_compiled_autograd

    def starts_by_handing_over(self, graph: StepGraph, runs_hooks: bool) -> bool:
        """For a graph's first compile. Only some backends run hooks early."""
        is_wanted = self.accumulates or (
            runs_hooks and self._observer.has_gradient_hooks
        )
        return is_wanted and self._gains_by_handing_over(graph)

    def _will_add_to_gradients(self, looks_at_values: bool) -> bool:
        """Those of the step before may yet be dropped, unless they were zeroed."""
        if self._boundary.events["done"]:
            return self._observer.gradient_bytes() > 0
        gradients = (g for g in self._observer.gradients() if g is not None)
        first = next(gradients, None) if looks_at_values else None
        return first is not None and not (first.is_sparse or local(first).any())

    def stop_holding_gradients_twice(self, looks_at_values: bool) -> None:
        """Before a forward. To look at a gradient's values waits for the device."""
        if self._boundary.calls or in_backward():
            return
        graphs = [
            graph for graph in self._plans.graphs.values() if not graph.hands_over
        ]
        graphs = list(filter(self._gains_by_handing_over, graphs))
        if graphs and self._will_add_to_gradients(looks_at_values):
            self.accumulates = True
            for graph in graphs:
                graph.start_handing_over()

    def retire_when_short_of(self, peak: int, compile: InferenceCompile) -> None:
        self._inference[compile] = peak

    def retire_inference_compiles(self) -> None:
        """The same for graphs with no backward, which need no room for gradients."""
        room = _LEAN_ENOUGH * (self._plans.limit.target - self._observer.level)
        for compile, peak in list(self._inference.items()):
            if peak > room:
                compile.takes_calls = False
                del self._inference[compile]
