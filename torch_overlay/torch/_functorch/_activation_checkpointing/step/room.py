"""Make room for a call that the plan does not cover."""

import math
import weakref
from collections.abc import Iterable

import torch
from torch.utils import _pytree as pytree

from ..kernels.probe import has_other_ranks
from .boundary import StepBoundary
from .census import storages_of
from .graphs import Call, InferenceCompile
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
        # For the running backward, the gradients that its compiled calls have returned.
        # Autograd keeps them out of ``.grad`` until every call has added its part.
        self._unsummed: dict[int, list[weakref.ref[torch.UntypedStorage]]] = {}
        # Those that have a lower variant, with the most that one of their calls takes.
        self._inference: dict[InferenceCompile, int] = {}

    def free(self) -> int:
        """About what a lean call can take, once the waiting calls are offloaded."""
        observer, plans = self._observer, self._plans
        level, to_come = observer.level, observer.trainable_bytes
        if self._may_offload:
            holding = (c for c in list(self._boundary.calls) if not c.is_checkpointed)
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

    def retire_when_short_of(self, peak: int, compile: InferenceCompile) -> None:
        self._inference[compile] = peak

    def retire_inference_compiles(self) -> None:
        """The same for graphs with no backward, which need no room for gradients."""
        room = _LEAN_ENOUGH * (self._plans.limit.target - self._observer.level)
        for compile, peak in list(self._inference.items()):
            if peak > room:
                compile.is_current = False
                del self._inference[compile]

    def _is_covered(self, is_planned: bool) -> bool:
        forecast = self._plans.forecast
        return is_planned and forecast is not None and forecast.fits

    def keep_allowance(self, args: Iterable[object]) -> None:
        """Offload what eager code has saved before a call, beyond what may stay."""
        offloader = self._observer.offloader
        if self._may_offload and self._plans.current is None:
            offloader.allowance = min(
                offloader.allowance, FIRST_EAGER_SHARE * self.free()
            )
        self._offload_past_allowance(args)

    def _offload_past_allowance(self, args: Iterable[object] = ()) -> None:
        observer, offloader = self._observer, self._observer.offloader
        # A measured step has to learn how much could be offloaded.
        if self._may_offload and (observer.recorder or offloader.allowance < math.inf):
            observer.level -= offloader.make_room(args)

    def _offload(self, size: int, args: Iterable[object] = ()) -> None:
        nodes = filter(
            None, (call.node and call.node() for call in list(self._boundary.calls))
        )
        self._observer.level -= self._observer.offloader.make_room(args, nodes, size)

    def _excess(self, peak: int) -> int:
        """Over the target, with a pass of this ``peak`` and the rest of its step."""
        observer, plans = self._observer, self._plans
        rest = plans.history.eager_rise(is_cautious=True) + observer.trainable_bytes
        return observer.level + peak + rest - plans.limit.target

    def before_forward(
        self, peak: int, args: Iterable[object], is_planned: bool
    ) -> None:
        if (
            self._may_offload
            and not self._is_covered(is_planned)
            and self._excess(peak) > 0
        ):
            self._offload(self._excess(peak), args)

    def before_backward(
        self, call: Call, tangents: Iterable[object], is_planned: bool
    ) -> None:
        # The last forward's input can be moved only now that the script has let it go.
        self._offload_past_allowance()
        if self._is_covered(is_planned) or not self._may_offload:
            return
        observer, peak = self._observer, call.footprint.backward
        if not (is_read := observer.read()):
            # The last reading is from before this backward's gradients.
            peak += sum(storage.nbytes() for storage in self._unsummed_gradients())
        self.before_forward(peak, (), is_planned)
        # If this call's forward ran the richer plan before a surprise, its backward
        # needs that plan's peak. Gradients and optimizer state make way until it ends.
        over = observer.level + peak - self._plans.limit.target
        size = over if is_read else self._excess(peak)
        if call.compile.has_share and size > 0:
            observer.offloader.set_aside(self._unread(tangents), size)

    def _unsummed_gradients(self) -> list[torch.UntypedStorage]:
        refs = self._unsummed.get(torch._C._current_graph_task_id(), ())
        return [storage for ref in refs if (storage := ref()) is not None]

    def _unread(self, tangents: Iterable[object]) -> list[torch.UntypedStorage]:
        """Gradients and optimizer state that nothing reads during the next pass."""
        observer, device = self._observer, self._observer.device.type
        unread = {storage.data_ptr(): storage for storage in self._unsummed_gradients()}
        gradients = storages_of(observer.gradients(), device)
        # A CUDA graph of an optimizer's step relies on the addresses that it has.
        groups = [(o, group) for o in observer.optimizers for group in o.param_groups]
        if any(group.get("capturable") for _, group in groups):
            groups, in_use = [], gradients
        else:  # with other ranks, a gradient may be in the middle of its all-reduce
            in_use = gradients if has_other_ranks() else {}
        state = [o.state.get(p, {}) for o, group in groups for p in group["params"]]
        for address, storage in (
            gradients | storages_of(pytree.tree_leaves(state), device)
        ).items():
            # Two references are expected: the tensor's, and ``storage``.
            if torch._C._storage_Use_Count(storage._cdata) == 2:
                unread[address] = storage
        in_use = in_use | storages_of(tangents, device)
        return [storage for address, storage in unread.items() if address not in in_use]

    def before_recompute(self, args: Iterable[object]) -> None:
        """A checkpoint may rerun a call on the very tensors that were set aside."""
        tensors = (arg for arg in args if type(arg) is torch.Tensor and arg.numel())
        if not all(tensor.data_ptr() for tensor in tensors):
            self._observer.offloader.bring_back()

    def after_backward(self, gradients: Iterable[object], is_planned: bool) -> None:
        self._observer.offloader.bring_back()
        if self._plans.current is not None and not self._is_covered(is_planned):
            task = torch._C._current_graph_task_id()
            storages = storages_of(gradients, self._observer.device.type).values()
            refs = [*self._unsummed.get(task, ()), *map(weakref.ref, storages)]
            self._unsummed = {task: refs}
