"""Move what the plan says, and make room for a call that it does not cover."""

import contextlib
import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ..kernels.probe import has_other_ranks
from . import messages
from .boundary import StepBoundary
from .census import storages_of
from .graphs import Call, StepGraph
from .lean import LeanCompiles
from .link import HostFullError
from .measured import MeasuredStep
from .parking import take_back_loans
from .plans import Plans
from .settings import FIRST_EAGER_SHARE


# A plan may count on moving what a call holds only if this share of it can be moved.
_ALMOST_ALL = 0.9


class Room:
    def __init__(
        self, plans: Plans, boundary: StepBoundary, lean: LeanCompiles
    ) -> None:
        self._plans, self._observer, self._boundary = plans, plans.observer, boundary
        self._lean, self._may_offload = lean, lean.may_offload
        # For the running backward, the gradients that its compiled calls have returned.
        # Autograd keeps them out of ``.grad`` until every call has added its part.
        self._unsummed: dict[int, list[weakref.ref[torch.UntypedStorage]]] = {}

    def _is_covered(self, is_planned: bool) -> bool:
        forecast = self._plans.forecast
        return is_planned and forecast is not None and forecast.fits

    def settle_state(self) -> None:
        """Between steps, the script may have read or loaded state."""
        with contextlib.suppress(HostFullError):  # ``park`` says so, if it matters
            take_back_loans()
            if torch.is_grad_enabled():
                self._observer.note_state()
                self._observer.store.keep_allowance()

    def park(self, size: int) -> None:
        if size > 0 and self._plans.limit.is_set:
            try:
                self._observer.level -= self._observer.store.park(size)
            except HostFullError as error:
                messages.warn_of_a_full_host("optimizer state", error)

    def _follows_saved_tensors(self) -> bool:
        """A measured step has to learn how much could be offloaded."""
        observer = self._observer
        is_wanted = observer.recorder or observer.offloader.allowance < math.inf
        return self._may_offload and bool(is_wanted)

    def _note_passed(self, tensors: Iterable[object]) -> None:
        forecast = self._plans.forecast
        if self._follows_saved_tensors() or (forecast and forecast.moves):
            self._observer.offloader.note_passed(tensors)

    def keep_allowance(self, args: Iterable[object]) -> None:
        """Offload the loose tensors from before a call, beyond what may stay."""
        observer, offloader = self._observer, self._observer.offloader
        if self._may_offload and self._plans.current is None:
            room = FIRST_EAGER_SHARE * self._lean.free(parks_state=True)
            offloader.allowance = min(offloader.allowance, room)
        self._note_passed(args)
        if self._follows_saved_tensors():
            observer.level -= offloader.make_room(args)

    def _waiting(self, graph: StepGraph | None = None) -> list[tuple[Call, Any]]:
        """The calls that hold their saved tensors, oldest first, with their nodes."""
        calls = [
            c for c in list(self._boundary.calls) if graph in (None, c.compile.graph)
        ]
        nodes = ((call, call.node and call.node()) for call in calls)
        return [(c, node) for c, node in nodes if node and not c.is_checkpointed]

    def _excess(self, peak: int) -> int:
        """Over the target, with a pass of this ``peak`` and the rest of its step."""
        observer, plans = self._observer, self._plans
        rest = plans.history.eager_rise(is_cautious=True) + observer.trainable_bytes
        return observer.level + peak + rest - plans.limit.target

    def _make_room(self, size: int, args: Iterable[object] = ()) -> None:
        """State comes last, since the step's end has to fetch it to no purpose."""
        observer = self._observer
        if size > 0 and self._may_offload:
            nodes = [node for _, node in self._waiting()]
            freed = observer.offloader.make_room(args, nodes, size)
            observer.level, size = observer.level - freed, size - freed
        self.park(size)

    def _step_like_this(self, call: Call) -> MeasuredStep | None:
        """With no plan yet, the step before, if it had such a call at such a moment."""
        graph, plans = call.compile.graph, self._plans
        for step in plans.history.measured[-1:] if plans.current is None else ():
            is_smaller = graph.load(call.sizes) <= step.loads.get(graph.name, 0)
            waiting = sum(self._boundary.holding.values())
            if is_smaller and waiting <= step.most_waiting:
                # Only a step that fitted by itself shows what fits.
                fits = step.stateless_peak <= plans.limit.target
                return step if fits and not step.has_moved else None
        return None

    def _before_pass(self, call: Call, peak: int, args: Iterable[object]) -> None:
        """A pass that no plan covers will add ``peak`` bytes."""
        if (step := self._step_like_this(call)) is None:
            self._make_room(self._excess(max(peak, call.footprint.backward)), args)
        else:  # it was given the room that that step took
            needed = self._observer.level + peak + step.eager_extra
            self._make_room(needed - self._plans.limit.target, args)

    def before_forward(
        self, call: Call, args: Iterable[object], is_planned: bool
    ) -> None:
        if not self._is_covered(is_planned):
            self._before_pass(call, call.footprint.forward, args)

    def before_inference(
        self, peak: int, args: Iterable[object], is_planned: bool
    ) -> None:
        if not self._is_covered(is_planned):
            self._make_room(self._excess(peak), args)

    def after_forward(self, call: Call, results: Iterable[object]) -> None:
        """Move what the graph's share says. This call's copies may still be running."""
        graph, offloader = call.compile.graph, self._observer.offloader
        self._note_passed(results)
        if (moves := graph.moves) is None:
            return
        waiting = self._waiting(graph)
        for index, (other, node) in list(enumerate(waiting))[: moves.calls][-2:]:
            if index >= len(waiting) - 2:
                waits = other is not call or not moves.is_ahead
                size = offloader.send_held(node, waits)
                graph.can_move &= size >= _ALMOST_ALL * other.footprint.held

    def _fetch_ahead(self, call: Call) -> None:
        graph, observer = call.compile.graph, self._observer
        if observer.offloader.allowance < math.inf:
            observer.offloader.fetch_ahead()
        if graph.moves is not None and graph.moves.is_ahead:
            earlier = [
                node for other, node in self._waiting(graph) if other is not call
            ]
            for node in earlier[-1:]:
                observer.offloader.fetch_held(node)

    def before_backward(
        self, call: Call, tangents: Iterable[object], is_planned: bool
    ) -> None:
        observer, offloader = self._observer, self._observer.offloader
        is_covered, follows = (
            self._is_covered(is_planned),
            self._follows_saved_tensors(),
        )
        if follows or (self._may_offload and not is_covered):
            # A retained graph frees nothing, but a copy of a moved tensor is freed.
            node = None if call.is_retained else call.node and call.node()
            offloader.reserve_for(node)
        # The last forward's input can be moved only now that the script has let it go.
        if follows:
            observer.level -= offloader.make_room(())
        if not is_covered and observer.store.may_park:
            self._before_unplanned_backward(call, tangents)
        offloader.fetch_missing()
        if is_covered:
            self._fetch_ahead(call)

    def _before_unplanned_backward(
        self, call: Call, tangents: Iterable[object]
    ) -> None:
        observer = self._observer
        peak = call.footprint.backward + observer.offloader.missing_bytes()
        if not (is_read := observer.read()):
            # The last reading is from before this backward's gradients.
            peak += sum(storage.nbytes() for storage in self._unsummed_gradients())
        self._before_pass(call, peak, ())
        # If this call's forward ran the richer plan before a surprise, its backward
        # needs that plan's peak. Gradients, and state that cannot be parked, make way.
        over = observer.level + peak - self._plans.limit.target
        size = over if is_read else self._excess(peak)
        # A hook that runs inside the pass may touch any of them.
        runs_hooks = call.compile.hands_over and any(
            param._post_accumulate_grad_hooks for param in observer.parameters()
        )
        if call.compile.has_share and size > 0 and not runs_hooks:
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
        self._observer.offloader.reserve_for(None)
        self._observer.offloader.bring_back()
        has_shares = any(call.compile.has_share for call in list(self._boundary.calls))
        if (self._plans.current or has_shares) and not self._is_covered(is_planned):
            task = torch._C._current_graph_task_id()
            storages = storages_of(gradients, self._observer.device.type).values()
            refs = [*self._unsummed.get(task, ()), *map(weakref.ref, storages)]
            self._unsummed = {task: refs}
