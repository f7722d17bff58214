"""Make room on one device, by moving its pages to the host and back."""

import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage
from torch.accelerator._peaks import peek_at_peak, take_peak

from ..peak_limit import format_peak_limit
from ..warn import warn_once
from .addresses import end_stale_leases, is_called_by_an_extension, trust_the_backend_of
from .clock import Clock
from .copies import Copies, CopyState
from .errors import HostFullError, is_out_of_memory, StepLimitError
from .ledger import Ledger, storage_of
from .limits import Policy, read_limit
from .link import Access, bytes_in, link_of
from .pages import current_kind, current_origin, Kind, Page, Place, plainly
from .swap import address_of, is_resizable, make_sealable, storage_at, swap


log = logging.getLogger(__name__)

# A page remembers the line that made it if it takes this share of the target. The first
# share holds while the demand is under half the target, and the second above that.
_WORTH_NAMING = 1 / 64, 1 / 2048
# What is large is looked at again once the demand is this many times as high.
_WORTH_ANOTHER_LOOK = 1.05
# The allocator is asked for its own count after this many new pages.
_PAGES_PER_READING = 256
# Only these move on a device that cannot use them in place. An extension may add to a
# parameter or a gradient at any time, and there such a write would be lost.
_SURE_TO_BE_FETCHED = (Kind.ACTIVATIONS, Kind.OPTIMIZER_STATE)


class Peak(NamedTuple):
    """The fullest moment of some stretch of the run, in bytes."""

    demand: int = 0
    by_kind: tuple[int, ...] = (0,) * len(Kind)


class Recomputed(NamedTuple):
    """What a dropper has done in one step."""

    # The most bytes that were dropped at once.
    freed: int = 0
    # Of the forward's FLOPs.
    share: float = 0
    slowdown: float = 1
    # For the report, what dropping more and more would give. Each row has the bytes
    # freed, the share of the FLOPs redone, and the share of time added.
    choices: Sequence[tuple[int, float, float]] = ()


class Dropper(Protocol):
    """What can free some pages for less than a move costs, and remake them later."""

    def droppable(self) -> int: ...

    def drop(self, size: float, at_any_price: bool) -> int:
        """Free ``size`` bytes, or as many as are worth it. Returns how many."""

    def end_step(self, with_choices: bool) -> Recomputed: ...

    def close(self) -> None: ...


class _Thread(threading.local):
    # Whether a kernel is running further up the stack, which may have any address.
    is_in_a_kernel = False
    # The ``Recording`` that notes this thread's ops, if a tape is running.
    tape: Any = None
    is_replaying = False
    # Whether its ops work on slices, whose results are freed at once.
    is_slicing = False


this_thread = _Thread()


class Pager:
    """Keeps one device within its limit. Any thread may call it: it takes ``lock``."""

    def __init__(self, device: torch.device, policy: Policy) -> None:
        backend = torch.get_device_module(device)
        if device.type != "cpu" and not hasattr(backend, "max_memory_allocated"):
            raise RuntimeError(
                f"step_memory_limit needs memory statistics, and torch.{device.type} "
                "has none. Set activation_memory_peak_limit instead."
            )
        self.device, self.link, self.lock = device, link_of(device), threading.RLock()
        self.ledger = Ledger(device, self.link.host)
        # The bytes that running ops have reserved and not yet allocated.
        self.promised = 0
        self.clock = Clock(device.type == "cpu")
        self.copies = Copies(self.link, self.ledger, self.clock)
        # What hears of each op, and starts copies ahead of it: a ``Guide``.
        self.guide: Any = None
        self.pages_made = 0
        self.dropper: Dropper | None = None
        self.has_dropped = self.is_host_full = False
        with plainly():
            self.ledger.add_existing()
        trust_the_backend_of(device)
        self.ledger.read_allocator()
        self.ledger.on_free.append(self.link.before_reuse)
        self.follow(policy)

    def follow(self, policy: Policy) -> None:
        """Start afresh under ``policy``. No page moves until an op needs the room."""
        with self.lock:
            self.policy, self.limit = (
                policy,
                read_limit(policy, self.device, self.level),
            )
            self.is_lowest = policy.limit == "lowest" and policy.may_move
            # Under "lowest", the most that one op has needed so far.
            self.least = 0
            # What the allocator was found to need beyond the reserve.
            self._lost = 0
            self._warned_of = 0
            self.forget_peaks()
            self._set_target()

    def forget_peaks(self) -> None:
        # With moves off, pages move all the same once the device has run out. The run
        # is then refused, but only after it has shown how much it needs.
        self.has_run_out = False
        # The highest demand since ``take_demand``, and the highest of all.
        self._recent_demand, self.peak = 0, Peak()
        # What the demand was made of, at about its peak.
        self.largest: Counter[tuple[Kind, str | None]] = Counter()
        # The highest level since ``take_level``.
        self._recent_level = 0
        if self.device.type != "cpu":
            take_peak(self.device.index)

    def _set_target(self) -> None:
        target = self.limit.target - self._lost
        self.target = min(target, self.least) if self.is_lowest else target

    def read_limit_again(self) -> None:
        with self.lock:
            self.limit = read_limit(self.policy, self.device, self.level, self.limit)
            self._set_target()

    def lower_target(self, size: int) -> None:
        """The allocator needs ``size`` more than the reserve, up to half the limit."""
        with self.lock:
            self._lost = min(self._lost + size, self.limit.target // 2)
            self._set_target()

    # The ledger's totals

    @property
    def level(self) -> int:
        with self.lock:
            self.ledger.collect()
            return self.ledger.resident + self.ledger.unseen + self.ledger.arriving

    @property
    def traffic(self) -> int:
        """The bytes that have crossed the link, with those used in place."""
        return self.clock.traffic

    @property
    def demand(self) -> int:
        return self.level + self.ledger.evicted - self.ledger.arriving

    @property
    def room(self) -> int:
        return self.target - self.level - self.promised

    @property
    def droppable(self) -> int:
        with self.lock:
            return self.dropper.droppable() if self.dropper else 0

    @property
    def may_move(self) -> bool:
        is_allowed = self.policy.may_move or self.has_run_out
        return is_allowed and self.policy.limit is not None

    @property
    def works_in_place(self) -> bool:
        with self.lock, plainly(), self.explaining_a_full_host():
            return self.link.access is Access.IN_PLACE

    def note_peak(self, workspace: int = 0, unplanned: int = 0) -> None:
        """An op has just ended, which took ``workspace`` bytes while it ran.

        ``unplanned`` is what had to be evicted for it after an allocator's error.
        """
        ledger = self.ledger
        held = ledger.resident + ledger.unseen + workspace
        level = held + ledger.arriving
        if level > self.limit.size and self.device.type != "cpu":
            # A measured workspace includes what other threads allocated meanwhile.
            level = min(level, peek_at_peak(self.device.index))
        if level > self._recent_level:
            self._recent_level = level
            self._check(level)
        if (demand := held + ledger.evicted + unplanned) > self._recent_demand:
            self._recent_demand = demand
        if demand > self.peak.demand:
            self.peak = Peak(demand, tuple(ledger.by_kind))
            if demand > max(self.target, _WORTH_ANOTHER_LOOK * self.largest.total()):
                self.largest = ledger.by_origin()
                self.largest[Kind.OTHER, None] += demand - self.largest.total()

    def _check(self, level: int) -> None:
        if level > max(self.limit.size, _WORTH_ANOTHER_LOOK * self._warned_of):
            self._warned_of = level
            log.warning(
                "%s peaked at %s, over the step_memory_limit of %s, at or before %s.",
                self.device,
                *map(format_peak_limit, (level, self.limit.size)),
                current_origin(),
            )

    def take_demand(self) -> int:
        """The highest demand since the last call."""
        with self.lock:
            peak, self._recent_demand = self._recent_demand, self.demand
            return max(peak, self._recent_demand)

    def take_level(self) -> int:
        """The highest level since the last call, by the allocator if it can say."""
        with self.lock:
            peak, self._recent_level = self._recent_level, 0
            if self.device.type != "cpu":
                # Another thread's op may have results that have no pages yet.
                if not self.promised:
                    self.ledger.read_allocator()
                self._check(peak := max(peak, take_peak(self.device.index).allocated))
            return max(peak, self.level)

    def refusal(self, details: str, needed: int = 0) -> StepLimitError:
        """``needed`` is what an op that cannot run would add to the demand."""
        peak = max(self.peak.demand, self.demand + needed) + self._lost
        lowest = max(self.limit.needed_for(peak), self.limit.size + 1)
        return StepLimitError(self.limit.size, lowest, details)

    # Pages

    def page_of(self, storage: UntypedStorage, tensor: Tensor | None = None) -> Page:
        """An operand's page. If the storage was allocated unseen, it gets one now."""
        with self.lock:
            if (page := self.ledger.find(storage)) is None:
                page = self.ledger.add(storage, Kind.OTHER, tensor)
                if page.place is Place.RESIDENT and self.ledger.unseen >= page.size:
                    self.ledger.unseen -= page.size
            return page

    def pages_of(self, tensors: Iterable[object]) -> list[Page]:
        """The distinct pages of the ``tensors`` that are dense and on this device."""
        with plainly():
            found = [s for s in map(storage_of, tensors) if s is not None]
        own = (storage for storage in found if storage.device == self.device)
        return list({id(page): page for page in map(self.page_of, own)}.values())

    def add(
        self,
        storage: UntypedStorage,
        tensor: Tensor | None = None,
        is_owned: bool = False,
    ) -> Page:
        """Add the page of a storage that has just been allocated."""
        with self.lock:
            page = self.ledger.add(storage, current_kind(), tensor, is_owned)
            is_tight = 2 * (self.ledger.resident + self.ledger.evicted) > self.target
            if page.size >= _WORTH_NAMING[is_tight] * self.target:
                page.origin = current_origin()
            page.number = self.pages_made = self.pages_made + 1
            if not self.pages_made % _PAGES_PER_READING and not self.promised:
                self.ledger.read_allocator()
            return page

    def fix(self, page: Page) -> None:
        """Fetch a page if possible, and never move it again: its address is kept."""
        with self.lock:
            if not page.is_fixed:
                self.fetch(page)
                self.copies.discard(page)
                self.ledger.change(page, is_fixed=True)

    def share(self, tensors: Iterable[Tensor | UntypedStorage]) -> None:
        """Mark tensors that our own ops use, perhaps on another than their stream."""
        with self.lock, plainly():
            for each in tensors:
                storage = each.untyped_storage() if isinstance(each, Tensor) else each
                if self.page_of(storage).place is Place.RESIDENT:
                    self.link.share(storage)

    def demote(self, pages: Iterable[Page]) -> None:
        """Make these pages the next to be evicted, since they are not needed soon."""
        with self.lock:
            for page in pages:
                if page.key in (queue := self.ledger.queues[page.is_small]):
                    queue.move_to_end(page.key, last=False)

    # Moves

    @contextlib.contextmanager
    def explaining_a_full_host(self) -> Iterator[None]:
        try:
            yield
        except HostFullError as error:
            raise self.refusal(f" No more can move, since {error}.") from None

    def may_swap(self) -> bool:
        """False while code up the stack may have the address of any page."""
        return not (
            this_thread.is_in_a_kernel
            or self.link.note_stream()
            or is_called_by_an_extension()
        )

    def can_evict(self, page: Page) -> bool:
        if page.pins or (storage := page()) is None:
            return False
        if page.copy is not None:  # it was checked then, and this would break its seal
            return True
        try:
            address_of(storage)
        except RuntimeError:  # a tensor that is known to be zero has no memory
            return False
        # A storage stops being resizable only when it is exported to NumPy, which C++
        # can do unseen. Such a page, or one in shared memory, is pinned for good.
        if (page.was_resizable and not is_resizable(storage)) or (
            self.device.type == "cpu" and storage.is_shared()
        ):
            page.pins += 1
            return False
        return self.link.access is Access.IN_PLACE or page.kind in _SURE_TO_BE_FETCHED

    def _victims(self, size: int) -> tuple[list[Page], int]:
        """The least recently used pages that make up ``size``, and what is missing."""
        found = []
        for queue in self.ledger.queues:
            for page in queue.values():
                if size <= 0:
                    break
                if self.can_evict(page):
                    found.append(page)
                    size -= page.size
        return found, size

    def _place_on_host(self, page: Page, storage: UntypedStorage, size: int) -> None:
        """Give ``storage`` that many bytes on the host, and its values so far."""
        host, old, kept = self.link.host, page.block, min(size, storage.nbytes())
        if (block := self.copies.take(page)) is not None:
            self.link.join()
            memory = host.bytes_of(block, size)
        else:
            memory = host.bytes_of(block := self.copies.new_block(size), size)
            if kept:
                self.link.copy(memory[:kept], bytes_in(storage)[:kept])
                self.clock.wait(self.clock.copy(kept, is_outward=True))
            else:  # a stream may still be using the block's last owner
                self.link.join()
        address = address_of(memory.untyped_storage()) + block.start
        other = storage_at(address, self.device, size)
        if self.device.type != "cpu":
            make_sealable(other)
        if storage.nbytes() != size:
            swap(storage, UntypedStorage(0, device=self.device))
        swap(storage, other)
        # The storage keeps its memory alive, even if it outlives the pager.
        storage._host_memory = memory  # type: ignore[attr-defined]
        size = self.ledger.rounded(size)
        self.ledger.change(page, place=Place.EVICTED, block=block, size=size)
        if old is not None:
            host.free(old)

    def evict_page(self, page: Page) -> None:
        page.assert_place(Place.RESIDENT)
        if page.copy is not None:  # the copy may be all that keeps it alive
            self.copies.finish(page.copy)
        if (storage := page()) is not None:
            self._place_on_host(page, storage, storage.nbytes())

    def grow_on_host(self, page: Page, size: int) -> None:
        """Resize a storage to ``size`` bytes on the host, if the device has no room."""
        with self.lock, plainly(), self.explaining_a_full_host():
            if (storage := page()) is not None:
                self.copies.discard(page)
                self._place_on_host(page, storage, size)
                self.clock.wait(self.clock.copy(size, is_outward=True))

    def discard(self, page: Page) -> None:
        """Make an evicted storage empty, as ``resize_(0)`` does a resident one."""
        page.assert_place(Place.EVICTED)
        with self.lock, plainly():
            if (storage := page()) is not None and (block := page.block) is not None:
                swap(storage, UntypedStorage(0, device=self.device))
                self.ledger.change(page, place=Place.RESIDENT, block=None, size=0)
                self.link.host.free(block)

    def new_on_host(self, size: int) -> UntypedStorage:
        """A storage of this device that starts out evicted."""
        with plainly():
            storage = torch.empty(0, device=self.device).untyped_storage()
        page = self.add(storage)
        page.origin, page.is_small = current_origin(), False
        self.grow_on_host(page, size)
        return storage

    def drop(self, size: float, at_any_price: bool = False) -> int:
        """Have the dropper free ``size`` bytes, and return how many it has."""
        with self.lock:
            dropper = self.dropper if size > 0 else None
            freed = dropper.drop(size, at_any_price) if dropper else 0
            self.has_dropped |= freed > 0
            self.link.release(freed, self.target)
            return freed

    def make_room_by_dropping(self, size: int, at_any_price: bool = False) -> bool:
        """Whether there is room for ``size`` bytes, with no move."""
        with self.lock:
            # A buffer that was on the host frees no room.
            while (missing := size - self.room) > 0:
                if not self.drop(missing, at_any_price):
                    return False
            return True

    def evict(self, size: int, is_partial: bool = True) -> int:
        """Evict ``size`` bytes, and return how many were freed.

        If there are not so many, all are evicted, or unless ``is_partial``, none.
        """
        with self.lock, plainly(), self.explaining_a_full_host():
            if size <= 0 or not self.may_move or not self.may_swap():
                return 0
            if (access := self.link.access) is not Access.IN_PLACE:
                what = "nothing" if access is Access.NONE else "only activations and "
                what += "optimizer state" * (access is not Access.NONE)
                warn_once(
                    f"step_memory_limit moves {what} off {self.device}, since "
                    f"{access.value}. It can still run out of memory."
                )
            if access is Access.NONE:
                return 0
            self.ledger.collect()
            end_stale_leases()
            pages, missing = self._victims(size)
            arriving = self.ledger.arriving
            if missing > 0 and arriving and (is_partial or missing <= arriving):
                self.copies.discard_all(CopyState.ARRIVING)
                missing -= arriving
            if missing > 0 and not is_partial:
                return 0
            try:
                for page in pages:
                    self.evict_page(page)
            except HostFullError:
                self.is_host_full = True
                if not (freed := self.drop(size, at_any_price=True)):
                    raise
                return freed
            self.link.release(size - missing, self.target)
            return size - missing

    def reserve(self, size: int) -> bool:
        """Make room for ``size`` bytes. If that cannot be done, nothing moves."""
        with self.lock:
            if self.make_room_by_dropping(size):
                return True
            if not self.promised:
                self.ledger.read_allocator()
            while (missing := size - self.room) > 0:
                if not self.evict(missing, is_partial=False):
                    # What is better moved than dropped may not be able to move.
                    return self.make_room_by_dropping(size, at_any_price=True)
            return True

    def need_at_once(self, size: int) -> None:
        """Under "lowest", one op or compiled call needs this much on the device."""
        if self.is_lowest:
            with self.lock:
                size += self.level - self.ledger.queued
                if size > self.least:
                    self.least = size
                    self._set_target()

    def _is_in_its_block(self, storage: UntypedStorage) -> bool:
        """Whether an evicted storage still points at its block on the host.

        C++ may have given it other memory, or Ctrl-C may have cut a fetch short.
        """
        memory = storage._host_memory  # type: ignore[attr-defined]
        start = address_of(memory.untyped_storage()) + memory.storage_offset()
        return address_of(storage) == start

    def prefetch(self, page: Page) -> bool:
        """Start to copy an evicted page back. The caller has made room for it."""
        if (storage := page()) is None or not self._is_in_its_block(storage):
            return False
        if (memory := self.allocate(storage.nbytes(), may_evict=False)) is not None:
            self.copies.prefetch(page, storage, memory)
        return memory is not None

    def fetch(self, page: Page, own_pins: int = 0, must: bool = False) -> bool:
        """Bring a page back, and return whether it is on the device.

        The caller has ``own_pins`` of its pins, and no address. If it ``must``, the
        page comes back even if that passes the limit.
        """
        with self.lock, plainly():
            if page.place is not Place.EVICTED or (storage := page()) is None:
                return True
            if page.is_fixed or page.pins > own_pins or not self.may_swap():
                return False
            memory = self.copies.take(page)
            if memory is None and self._is_in_its_block(storage):
                if not (self.reserve(page.size) or must):
                    return False
                if (memory := self.allocate(storage.nbytes())) is None:
                    return False
                self.link.copy(bytes_in(memory), storage._host_memory)  # type: ignore[attr-defined]
                self.clock.wait(self.clock.copy(memory.nbytes(), is_outward=False))
            if memory is not None:
                self.link.share(memory)
                swap(storage, memory)
            block: Any = page.block
            size = self.ledger.rounded(storage.nbytes())
            self.ledger.change(page, place=Place.RESIDENT, block=None, size=size)
            page.was_resizable = is_resizable(storage)
            if memory is not None and self.guide and self.works_in_place:
                self.copies.keep(page, storage, block)
            else:
                self.link.host.free(block)
            return True

    def relocate(self, page: Page) -> None:
        """Give a resident page new memory on the device, if nothing has its address."""
        storage = page()
        if storage is None or page.is_fixed or page.pins or not self.may_swap():
            return
        page.pins += 1
        try:
            self.reserve(page.size)
            if (memory := self.allocate(storage.nbytes())) is not None:
                self.link.copy(bytes_in(memory), bytes_in(storage))
                self.link.share(storage)
                swap(storage, memory)
        finally:
            page.pins -= 1

    def before_unseen_use(self, page: Page) -> None:
        """Prepare a page for a kernel that passes no mode, and that may write to it."""
        page.before_write()
        with self.lock:
            if self.guide is not None and not page.pins:
                self.guide.use([page])
            if self.copies.is_valid(page):  # so this fetch evicts nothing
                self.fetch(page)
                self.copies.discard(page)

    def fetch_all(self, pages: list[Page]) -> None:
        """Have as many of these on the device together as there is room for."""
        if not self.ledger.evicted:
            return
        with self.lock:
            for page in pages:
                page.pins += 1
            try:
                for page in pages:
                    self.fetch(page, own_pins=1)
            finally:
                for page in pages:
                    page.pins -= 1

    def allocate(self, size: int, may_evict: bool = True) -> UntypedStorage | None:
        """On the device, whatever the limit says. None if it has no room."""
        for extra in self.extra_sizes(size):
            try:
                with plainly():
                    new = torch.empty(size, dtype=torch.uint8, device=self.device)
                    return new.untyped_storage()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            if not (may_evict and self.recover(extra)):
                break
        return None

    def extra_sizes(self, size: int) -> Iterator[int]:
        """How much more to evict after each failure to allocate ``size`` bytes."""
        extra = max(size // 4, self.limit.size // 64, 1)
        while True:
            yield extra
            extra *= 2

    def recover(self, size: int) -> int:
        """The allocator has failed. Free ``size`` bytes, and return how many went."""
        with self.lock:
            if freed := self.drop(size):
                return freed
            self.has_run_out = True
            if self.device.type != "cpu":
                self.ledger.read_allocator()
                self.read_limit_again()
            return self.evict(max(size, -self.room)) or self.drop(size, True)

    def set_guide(self, guide: Any) -> None:
        with self.lock:
            if self.guide is not None:
                self.guide.close()
            self.guide = guide

    def close(self) -> None:
        """Bring back what the device has room for. The rest stays usable."""
        if self.dropper is not None:
            self.dropper.close()
        self.set_guide(None)
        self.follow(Policy())
        for page in self.ledger.live():
            if not self.fetch(page) and not (page.pins or page.is_fixed):
                break
