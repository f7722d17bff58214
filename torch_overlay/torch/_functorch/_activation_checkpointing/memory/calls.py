"""Run one op within the limit: make room first, and try again if it still fails."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import overflow
from .errors import is_out_of_memory
from .generators import GeneratorState
from .kernels import run_plainly, run_under, with_workspace
from .ledger import is_dense, storage_of
from .ops import Facts, needs_of, tensors_in, written_by
from .pager import Pager, this_thread
from .pages import Kind, Page, Place


# The workspace of an op is measured if its tensors take this share of the limit.
_WORTH_MEASURING = 1 / 1024
# To undo a failed try, what an op writes is copied, up to this share of the limit.
_WORTH_COPYING = 1 / 64
_Parameter, _FAILED = torch.nn.Parameter, object()


class OpCall:
    """One call of an op that has operands or results on ``pager``'s device."""

    is_captured = False
    # Whether there is room for its results, but not for the guess at its workspace.
    _is_watched = False
    # The operands that have a copy on the host which this op leaves valid, and the
    # event that marks its kernel's start.
    _sealed: Sequence[Page] = ()
    _start: Any = None

    def __init__(
        self,
        mode: Any,
        pager: Pager,
        op: Any,
        facts: Facts,
        args: Any,
        kwargs: dict[str, Any],
        tensors: list[Tensor],
    ) -> None:
        self.mode, self.pager, self.op, self.facts = mode, pager, op, facts
        self.args, self.kwargs, self.tensors = args, kwargs, tensors
        self.needs = needs_of(op, facts, args, kwargs, tensors)
        # The operands' pages, which this call pins, by their key.
        self.pages: dict[int, Page] = {}
        is_elsewhere = (own := kwargs.get("device")) and own.type != pager.device.type
        # The bytes that its results add to the device, and those that it has reserved.
        self.results, self.promised = 0 if is_elsewhere else self.needs.results, 0

    def _pin(self) -> int:
        """Pin the operands, and return the bytes of those that are evicted."""
        pager, pages, evicted = self.pager, self.pages, 0
        ledger, device = pager.ledger, pager.device
        for tensor in self.tensors:
            if tensor.device != device or (storage := storage_of(tensor)) is None:
                continue
            if (key := id(storage)) in pages:
                continue
            page = pages[key] = ledger.find(storage) or pager.page_of(storage, tensor)
            page.pins += 1
            if type(tensor) is _Parameter and page.kind is not Kind.PARAMETERS:
                ledger.change(page, kind=Kind.PARAMETERS)
            if page.place is Place.EVICTED:
                evicted += page.size
            elif key in (queue := ledger.queues[page.is_small]):
                queue.move_to_end(key)
        return evicted

    def _unpin(self) -> None:
        while self.pages:
            self.pages.popitem()[1].pins -= 1

    def _with_operands_unpinned(self, action: Callable[[], Any]) -> Any:
        """Run ``action``, which may move the operands: no kernel has started yet."""
        self._unpin()
        try:
            return action()
        finally:
            self._pin()

    def _evicted(self) -> list[Page]:
        return [page for page in self.pages.values() if page.place is Place.EVICTED]

    def _grow(self) -> None:
        """Make room for the operands that the op will resize, or grow them on the host.

        PyTorch cannot resize an evicted storage.
        """
        pager, written = self.pager, written_by(self.facts, self.args, self.kwargs)
        sizes = self.needs.sizes_after or [None] * len(written)
        for tensor, size in zip(written, sizes):
            storage = storage_of(tensor)
            if storage is None or (page := self.pages.get(id(storage))) is None:
                continue
            if size is None:
                pager.fetch(page, own_pins=1)
            elif size > storage.nbytes() and page.place is not Place.FOREIGN:
                if pager.fetch(page, own_pins=1) and pager.reserve(self.results + size):
                    self.results += size
                elif pager.may_move and pager.works_in_place and not page.is_fixed:
                    pager.grow_on_host(page, size)
                else:
                    pager.fetch(page, own_pins=1, must=True)

    def _fetch_operands(self, needed: int) -> None:
        pager, evicted = self.pager, self._evicted()
        evicted.sort(key=lambda page: page.copy is None)  # the others may take its room
        if not pager.works_in_place:
            for page in evicted:
                if not pager.fetch(page, own_pins=page.pins, must=True):
                    raise pager.refusal(f" {self.op} has no room.", page.size)
        elif pager.device.type != "cpu":  # which reads a mapped file as fast as any
            # Reading an operand once takes as long as fetching it, and takes no room.
            is_wanted = self.facts.rereads or pager.is_lowest
            for page in evicted:
                if is_wanted or page.copy or page.size + needed <= pager.room:
                    pager.fetch(page, own_pins=1)

    def _make_room(self, evicted: int) -> bool:
        """Fetch operands and reserve memory. False if the results have no room."""
        pager, workspace = self.pager, self.needs.workspace
        if pager.is_lowest:
            large = (page for page in self.pages.values() if not page.is_small)
            own = workspace * self.needs.is_measured + self.results
            pager.need_at_once(own + sum(page.size for page in large))
        if self.facts.may_resize:
            self._grow()
        if evicted:
            self._fetch_operands(self.results + workspace)
        needed = self.results + workspace
        if needed <= pager.room or pager.reserve(needed) or not pager.may_move:
            return True
        if not pager.works_in_place:
            pager.evict(needed - pager.room)
            return True
        # A guess at the workspace is no reason to leave the results off the device.
        if not self.needs.is_measured and pager.reserve(self.results):
            pager.evict(needed - pager.room)
            self._is_watched = self.facts.is_aten and self.is_dense()
            return True
        may_use_in_place = self.results and not self.facts.rereads
        if may_use_in_place and self._with_operands_unpinned(
            lambda: pager.reserve(needed)
        ):
            return True
        pager.evict(workspace - pager.room)
        return not needed

    def _undoer(self) -> Callable[[], None] | None:
        """A function that undoes a failed try, or None if the op cannot be retried.

        A kernel may have drawn its random numbers, or written half of its results,
        before the allocation that fails. A single op in place allocates first.
        """
        facts, pager = self.facts, self.pager
        if not (facts.written or facts.is_random):
            return _nothing
        if self.is_captured:
            return None
        steps: list[Callable[[], object]] = []
        written = written_by(facts, self.args, self.kwargs) if facts.written else []
        if written and (facts.keeps_addresses or isinstance(self.args[0], list)):
            return None  # a collective, a ``foreach`` op or a fused optimizer
        if written and (facts.allocates or not facts.is_aten):
            size = sum(t.numel() * t.element_size() for t in written)
            if size > min(
                _WORTH_COPYING * pager.limit.size, pager.limit.size - pager.level
            ):
                return None
            steps += [functools.partial(t.copy_, t.clone()) for t in written]
        if facts.is_random:
            # A custom op may draw from the device's generator beside its own.
            for given in (), (*self.args, *self.kwargs.values()):
                steps.append(GeneratorState(pager.device, given).restore)

        def undo() -> None:
            for step in steps:
                step()

        return undo

    def _on_device(self) -> Any:
        op, facts = self.op, self.facts
        if self._is_watched:
            return overflow.run_watched(
                self.mode, self.pager, op, self.args, self.kwargs
            )
        if facts.is_custom and self.tensors and self.is_dense():
            # The ops that its kernel calls can then be paged.
            return run_under(self.mode, op, self._kind(), self.args, self.kwargs)
        return run_plainly(op, facts, self.args, self.kwargs, self.tensors)

    def is_dense(self) -> bool:
        return all(map(is_dense, self.tensors))

    def _kind(self) -> str:
        is_here = any(t.device == self.pager.device for t in self.tensors)
        return self.pager.device.type if is_here or not self.tensors else "cpu"

    def _measuring(self) -> Any:
        """Run the op, and note its workspace for later calls with that signature."""
        needs, pager = self.needs, self.pager
        size = needs.results + sum(page.size for page in self.pages.values())
        is_small = (
            size < _WORTH_MEASURING * pager.limit.size and not self.facts.is_hungry
        )
        if is_small or not self.facts.is_aten or this_thread.is_in_a_kernel:
            needs.is_measured = not this_thread.is_in_a_kernel
            needs.workspace *= self.facts.is_aten
            return self._on_device()
        # With ``benchmark`` on, cuDNN's first call tries algorithms with all the memory
        # that is free. So the second call is the one to measure.
        if (
            self.facts.is_hungry
            and torch.backends.cudnn.benchmark
            and not needs.has_run
        ):
            needs.has_run = True
            return self._on_device()
        evicted = pager.traffic
        result, workspace = with_workspace(self._on_device, pager.device)
        if workspace is not None:
            # What a watched kernel had no room for has started out on the host.
            needs.workspace = workspace + pager.traffic - evicted
            needs.is_measured = True
        return result

    def _into_host(self) -> Any:
        if not (self.facts.is_aten and self.is_dense()):
            return self._on_device()
        return overflow.run_into_host(
            self.mode, self.pager, self.op, self.args, self.kwargs
        )

    def _retried(
        self, way: Callable[[], Any], undo: Callable[[], None]
    ) -> tuple[Any, int]:
        """Evict more after each failure, and then try slower ways of running the op.

        Returns the result, and the bytes that had to be evicted beyond the forecast.
        """
        pager, unplanned = self.pager, 0
        last = functools.partial(
            overflow.run_on_cpu, pager, self.op, self.args, self.kwargs
        )
        for extra in pager.extra_sizes(self.results):
            with pager.lock:
                if not (freed := pager.recover(extra)) and pager.works_in_place:
                    freed = self._with_operands_unpinned(
                        functools.partial(pager.evict, extra)
                    )
            unplanned += freed
            if not freed:
                if not (pager.may_move and pager.works_in_place) or way is last:
                    break
                if way != self._into_host:
                    way = self._into_host
                elif overflow.can_run_on_cpu(self.op, pager):
                    way = last
                else:
                    break
            try:
                undo()
                with pager.link.timed():
                    return way(), unplanned
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
        if this_thread.is_in_a_kernel:  # the op that has called this one tries again
            raise torch.OutOfMemoryError(f"{self.op} has no room")
        raise pager.refusal(
            f" {self.op} has no room, though all that can move has moved.",
            self.results + self.needs.workspace,
        )

    def _note_results(self, result: Any, workspace: int, unplanned: int) -> None:
        pager, ledger, size, new = self.pager, self.pager.ledger, 0, []
        ledger.collect()
        results = [result] if type(result) is Tensor else tensors_in([result])
        for tensor in results:
            if tensor.device == pager.device and (s := storage_of(tensor)) is not None:
                if (page := ledger.find(s)) is None:
                    new.append(page := pager.add(s, tensor))
                    if self.pages and not page.is_small:
                        weights = (own.is_a_weight for own in self.pages.values())
                        page.is_from_weights = all(weights)
                size += page.size * (page.key not in self.pages)
                if self.facts.keeps_addresses or self.is_captured:
                    pager.fix(page)
        if self.facts.may_resize:
            for page in self.pages.values():
                if page.place is Place.RESIDENT and (storage := page()) is not None:
                    ledger.update_size(page, storage)
        # Reserve more next time: the workspace was underestimated, or the allocator is
        # fragmented.
        self.needs.workspace += min(unplanned, max(self.results, self.needs.workspace))
        self.needs.results = max(self.needs.results, size)
        pager.note_peak(workspace, unplanned)
        for page in self._sealed:
            pager.copies.seal_again(page)
        if pager.guide is not None and not self.is_captured:
            pager.guide.after(self, self._start, result, results, new)

    def _check_copies(self) -> None:
        """Discard the host's copies of the operands that this op may write.

        Only ATen's simpler ops are trusted to write just what their schemas say. For
        the others the seal stays on, and shows afterwards whether they wrote.
        """
        copies, facts = self.pager.copies, self.facts
        if pages := [page for page in self.pages.values() if page.copy is not None]:
            written = written_by(facts, self.args, self.kwargs)
            keys = {id(storage_of(tensor)) for tensor in written}
            for page in pages:
                if page.key in keys or not facts.is_aten:
                    copies.discard(page)
            if not facts.is_hungry:
                self._sealed = list(filter(copies.is_valid, pages))
                # PyTorch takes other kernels for some ops if an operand is sealed.
                for page in self._sealed:
                    copies.unseal(page)

    def is_plain_run(self) -> bool:
        """Whether its kernel will have all of its tensors on the device."""
        return self._fits and not (self._is_watched or self._evicted())

    def _prepare(self) -> bool:
        """Pin the operands and make room. Returns whether the results have any."""
        pager = self.pager
        pager.ledger.collect()
        evicted = self._pin()
        if pager.link.note_stream():  # a CUDA graph will replay it on these addresses
            self.is_captured = True
        fits = self._fits = self.is_captured or self._make_room(evicted)
        if self.is_captured or self.facts.keeps_addresses:
            pages = list(self.pages.values())
            self._with_operands_unpinned(lambda: list(map(pager.fix, pages)))
        # The ops that the mode sees inside a kernel make their own reservations.
        if fits and not (self.facts.is_custom or self._is_watched):
            self.promised = self.results + self.needs.workspace
            pager.promised += self.promised
        if pager.copies.pages:
            self._check_copies()
        if pager.guide is not None and not self.is_captured:
            self._start = pager.guide.before(self)
        return fits

    def _count_in_place(self, pages: list[Page]) -> None:
        def size(tensors: list[Tensor]) -> int:
            own = (t for t in tensors if id(storage_of(t)) in keys)
            return sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in own)

        clock, keys = self.pager.clock, {page.key for page in pages}
        written = written_by(self.facts, self.args, self.kwargs)
        with self.pager.lock:
            ends = (
                clock.copy(size(self.tensors), False),
                clock.copy(size(written), True),
            )
            clock.wait(max(ends))

    def _first_try(self, fits: bool) -> Any:
        pager = self.pager
        if self.is_captured:
            return self._on_device()
        in_place = self._evicted() if pager.ledger.evicted else []
        if fits and not (in_place and pager.device.type != "cpu"):
            return self._on_device() if self.needs.is_measured else self._measuring()
        if pager.device.type != "cpu":
            self._count_in_place(in_place)
        with pager.link.timed():
            return self._on_device() if fits else self._into_host()

    def run(self) -> Any:
        pager, unplanned = self.pager, 0
        try:
            with pager.lock:
                fits = self._prepare()
            undo = self._undoer()
            try:
                result = self._first_try(fits)
            except RuntimeError as error:
                if undo is None or not is_out_of_memory(error):
                    raise
                result = _FAILED
            if result is _FAILED and undo is not None:
                # Out here, no traceback holds what the failed try has allocated.
                way = self._on_device if fits else self._into_host
                result, unplanned = self._retried(way, undo)
            with pager.lock:
                pager.promised, self.promised = pager.promised - self.promised, 0
                is_real = fits and not (unplanned or self._is_watched)
                is_real &= self.needs.is_measured
                self._note_results(result, self.needs.workspace * is_real, unplanned)
            return result
        finally:
            if self.promised:
                with pager.lock:
                    pager.promised -= self.promised
            self._unpin()


def _nothing() -> None:
    pass
