"""Count the storages of one device: which exist, how large they are, and where."""

import gc
import itertools
from collections import Counter, deque, OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .host import ALIGNMENT, HostMemory
from .pages import Kind, Page, Place
from .swap import is_resizable


# Moving a smaller page costs more in fixed overhead than it frees.
_SMALL = 2**12
# PyTorch's own C++ keeps the address of a list of lengths while it calls other ops.
_MOST_LENGTHS_BYTES = 2**20
_PLAIN_DISPATCH, _Parameter = Tensor.__torch_dispatch__, torch.nn.Parameter


def has_plain_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is _PLAIN_DISPATCH


def storage_of(value: Any) -> UntypedStorage | None:
    """None unless ``value`` is a dense tensor with real memory of its own."""
    is_usual = (kind := type(value)) is Tensor or kind is _Parameter
    if not (is_usual or (isinstance(value, Tensor) and has_plain_dispatch(kind))):
        return None
    try:
        return value.untyped_storage() if value.layout is torch.strided else None
    except RuntimeError:  # one of functorch's wrappers
        return None


def is_dense(tensor: Tensor) -> bool:
    """Whether the ordinary kernels of its device take it."""
    is_special = tensor.is_nested or tensor.is_quantized
    return not is_special and storage_of(tensor) is not None


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, type.__subclasses__(kind)))


def existing(kind: type) -> list[Any]:
    """All the instances of ``kind`` that the garbage collector knows of.

    The list of all objects has tuples in it that other threads are still building, and
    they would fail on finding them shared. So it is made, filtered and dropped within
    one call into C, during which no other thread runs.
    """
    objects: list[Any] = []
    # isinstance would ask each object for its class, which wakes lazy modules.
    is_wanted = _subclasses(kind).__contains__
    make = map(objects.extend, itertools.starmap(gc.get_objects, [()]))
    select = itertools.compress(objects, map(is_wanted, map(type, objects)))
    drop = itertools.starmap(objects.clear, [()])
    chained = list(itertools.chain(make, select, drop))
    found: list[Any] = chained[1:-1]  # the two ends are None
    chained.clear()  # it may have found itself, and that cycle would keep all alive
    return found


class Ledger:
    """The pages of one device, and their totals. The caller holds the pager's lock."""

    def __init__(self, device: torch.device, host: HostMemory) -> None:
        self.device, self._host = device, host
        self._rounding = 1 if device.type == "cpu" else ALIGNMENT
        self.pages: dict[int, Page] = {}
        # The resident pages that are not fixed, the least recently used first. The
        # second queue has the small ones.
        self.queues: tuple[OrderedDict[int, Page], ...] = OrderedDict(), OrderedDict()
        self.away: dict[int, Page] = {}
        # Each is called with a page whose storage has been freed.
        self.on_free: list[Callable[[Page], None]] = []
        # A storage may be freed in any thread, at any time. It only leaves a note.
        self._freed: deque[Page] = deque()
        # Totals in bytes. ``queued`` is the part of ``resident`` that is in the first
        # queue.
        self.resident = self.evicted = self.queued = 0
        self.by_kind, self.evicted_by_kind = [0] * len(Kind), [0] * len(Kind)
        # The memory on the device to which evicted pages are being copied.
        self.arriving = 0
        # What an accelerator's allocator holds beside the pages, such as workspaces.
        self.unseen = 0

    def count(self, page: Page, sign: int) -> None:
        """Add a page to the totals, or with -1, take it out while it is changed."""
        size = sign * page.size
        if page.place is Place.FOREIGN:
            return
        self.by_kind[page.kind] += size
        if page.place is Place.EVICTED:
            self.evicted += size
            self.evicted_by_kind[page.kind] += size
            if sign > 0:
                self.away[page.key] = page
            else:
                del self.away[page.key]
            return
        self.resident += size
        if page.size and not page.is_fixed:
            self.queued += 0 if page.is_small else size
            if sign > 0:
                self.queues[page.is_small][page.key] = page
            else:
                self.queues[page.is_small].pop(page.key, None)

    def change(self, page: Page, **fields: object) -> None:
        self.count(page, -1)
        for name, value in fields.items():
            setattr(page, name, value)
        self.count(page, 1)

    def rounded(self, size: int) -> int:
        return size + -size % self._rounding

    def _forget(self, page: Page) -> None:
        if self.pages.get(page.key) is page:
            del self.pages[page.key]
            self.count(page, -1)
            for tell in self.on_free:
                tell(page)
            if page.block is not None:
                self._host.free(page.block)

    def collect(self) -> None:
        """Take out the pages whose storages have been freed."""
        while self._freed:
            self._forget(self._freed.popleft())

    def find(self, storage: UntypedStorage) -> Page | None:
        page = self.pages.get(id(storage))
        return page if page is not None and page() is storage else None

    def add(
        self,
        storage: UntypedStorage,
        kind: Kind,
        tensor: Tensor | None = None,
        is_owned: bool = False,
    ) -> Page:
        """A storage that cannot be resized counts as foreign, unless ``is_owned``."""
        if (stale := self.pages.get(id(storage))) is not None:
            self._forget(stale)
        page = Page(storage, self._freed.append)
        page.key, page.size = id(storage), self.rounded(storage.nbytes())
        page.kind, page.was_resizable = kind, is_resizable(storage)
        page.place = Place.RESIDENT if page.was_resizable or is_owned else Place.FOREIGN
        page.block, page.origin, page.pins, page.is_fixed = None, None, 0, False
        page.is_from_weights = False
        page.watchers = page.copy = page.label = None
        page.chain = page.used_at = page.number = 0
        page.is_small = page.size < _SMALL or (
            tensor is not None
            and tensor.dtype is torch.int64
            and tensor.is_cpu
            and tensor.dim() == 1
            and page.size < _MOST_LENGTHS_BYTES
        )
        self.pages[page.key] = page
        self.count(page, 1)
        return page

    def update_size(self, page: Page, storage: UntypedStorage) -> None:
        if page.size != (size := self.rounded(storage.nbytes())):
            self.change(page, size=size, is_small=size < _SMALL)

    def add_existing(self) -> None:
        """Count the tensors from before the limit was set."""
        for tensor in existing(Tensor):
            if storage_of(tensor) is None or tensor.device != self.device:
                continue
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            parts = (tensor, Kind.PARAMETERS if is_parameter else Kind.OTHER)
            gradient = tensor.grad if is_parameter and tensor.is_leaf else None
            for part, kind in (parts, (gradient, Kind.BACKWARD)):
                storage = storage_of(part)
                if storage is not None and self.find(storage) is None:
                    page = self.add(storage, kind, part)
                    # Something may have the address of a foreign storage from before
                    # the limit was set, so it is fixed.
                    page.is_fixed = page.place is Place.FOREIGN

    def read_allocator(self) -> None:
        """Update ``unseen`` from the allocator's statistics. A CPU's keeps none."""
        if self.device.type != "cpu" and torch._C._accelerator_isAllocatorInitialized():
            self.collect()
            stats = torch._C._accelerator_getDeviceStats(self.device.index)
            allocated = stats["allocated_bytes"]["all"]["current"]
            self.unseen = allocated - self.resident - self.arriving

    def live(self) -> Iterator[Page]:
        pages = list(self.pages.values())
        return (p for p in pages if p.place is not Place.FOREIGN and p() is not None)

    def by_origin(self) -> Counter[tuple[Kind, str | None]]:
        """The bytes that exist now. Parameters and state are each one item."""
        totals: Counter[tuple[Kind, str | None]] = Counter()
        for page in self.live():
            is_whole = page.kind in (Kind.PARAMETERS, Kind.OPTIMIZER_STATE)
            totals[page.kind, None if is_whole else page.origin] += page.size
        return totals
