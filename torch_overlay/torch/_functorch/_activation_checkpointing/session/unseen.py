"""Tell the pagers of what passes no dispatch mode: allocations, and addresses."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.dlpack
from torch import Tensor, UntypedStorage

from ..memory.addresses import leases, pinning_address
from ..memory.allocator import ordinary_segments
from ..memory.errors import is_out_of_memory
from ..memory.ledger import storage_of
from ..memory.mode import CPU, Pagers, PagingMode
from ..memory.pager import Pager, this_thread
from ..memory.pages import Page, Place, plainly
from ..memory.swap import is_resizable
from .extensions import with_pins
from .wrapping import replaced, wrapped, wrapped_setter


# Code that takes an address only to launch a kernel with it at once.
_LAUNCHERS = ("torch._inductor", "triton.")
_MOST_OPERANDS = 256
# Each gives a storage's address to something that keeps it.
_EXPORTS = (
    (Tensor, ("numpy",)),
    (torch._C, ("_to_dlpack", "_to_dlpack_versioned")),
    (torch.utils.dlpack, ("to_dlpack",)),
    (torch, ("to_dlpack",)),
)
# With this table of C functions, a library takes addresses with no call into Python.
# Without it, the library falls back on the exports above.
_EXCHANGE_API = "__dlpack_c_exchange_api__"


def _serializer(frame: Any) -> str | None:
    """The name of the function of ``torch.save`` or ``load`` that has made a call."""
    while frame.f_globals.get("__name__") == "torch.storage":
        frame = frame.f_back
    is_theirs = frame.f_globals.get("__name__") == "torch.serialization"
    return frame.f_code.co_name if is_theirs else None


@contextlib.contextmanager
def _in_a_pool(
    original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Iterator[Any]:
    with ordinary_segments(), original(*args, **kwargs) as result:
        yield result


def _storage_of(owner: Any) -> UntypedStorage | None:
    with torch._C.DisableTorchFunction():
        return owner if isinstance(owner, UntypedStorage) else storage_of(owner)


def _swap_tensors(original: Callable[..., None], t1: Tensor, t2: Tensor) -> None:
    """Wraps ``swap_tensors``, which refuses a tensor with a tape's weak reference."""
    if this_thread.tape is not None:
        this_thread.tape.forget(t1, t2)
    original(t1, t2)


class Unseen:
    def __init__(self, pagers: Pagers, mode: PagingMode) -> None:
        self._pagers, self._mode = pagers, mode

    def install(self, undo: contextlib.ExitStack) -> None:
        rows: list[tuple[Any, str, Callable[..., Any]]] = [
            (Tensor, "data_ptr", self._address),
            (Tensor, "const_data_ptr", self._address),
            # These write through addresses, in a loop that calls the script.
            *((Tensor, name, with_pins) for name in ("apply_", "map_", "map2_")),
            (torch.utils, "swap_tensors", _swap_tensors),
            (UntypedStorage, "data_ptr", self._address),
            *(
                (owner, name, self._export)
                for owner, names in _EXPORTS
                for name in names
            ),
            (UntypedStorage, "__new__", self._new_storage),
            (
                UntypedStorage,
                "new",
                lambda _, storage: UntypedStorage(device=storage.device),
            ),
            (UntypedStorage, "resize_", self._resize),
            (UntypedStorage, "resizable", self._is_resizable),
            (UntypedStorage, "_share_cuda_", self._share_with_a_process),
            (torch.cuda, "use_mem_pool", _in_a_pool),
            (torch.cuda.memory, "use_mem_pool", _in_a_pool),
            (UntypedStorage, "_share_fd_cpu_", self._share),
            (UntypedStorage, "_share_filename_cpu_", self._share),
            (torch._C.PyTorchFileReader, "get_storage_from_record", self._load),
        ]
        for owner, name, wrapper in rows:
            if hasattr(owner, name):
                undo.enter_context(wrapped(owner, name, wrapper))
        interface = Tensor.__cuda_array_interface__.fget  # type: ignore[attr-defined]
        export = property(functools.partial(self._export, interface))
        undo.enter_context(replaced(Tensor, "__cuda_array_interface__", export))
        undo.enter_context(wrapped_setter(Tensor, "data", self._set_data))
        if _EXCHANGE_API in vars(Tensor):
            undo.callback(setattr, Tensor, _EXCHANGE_API, vars(Tensor)[_EXCHANGE_API])
            delattr(Tensor, _EXCHANGE_API)
        undo.enter_context(self._in_new_threads())

    def _set_data(self, original: Callable[..., None], tensor: Any, new: Any) -> None:
        for pager in self._pagers:
            page = pager.ledger.pages.get(id(_storage_of(tensor)))
            for watcher in (page and page.watchers) or ():
                if tell := getattr(watcher(), "before_set_data", None):
                    tell(tensor)
        original(tensor, new)

    def _in_new_threads(self) -> contextlib.AbstractContextManager[None]:
        start = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

        def start_under_the_mode(thread: threading.Thread) -> None:
            with self._mode.in_this_thread():
                start(thread)

        return replaced(threading.Thread, "_bootstrap_inner", start_under_the_mode)

    def _find(self, owner: Any, is_exported: bool = False) -> tuple[Pager, Page] | None:
        """The page of a tensor or of a storage, if some pager has a say in it."""
        storage = _storage_of(owner)
        if (
            storage is None
            or (pager := self._pagers.by_device.get(storage.device)) is None
        ):
            return None
        if (page := pager.page_of(storage)).place is Place.FOREIGN:
            page.before_write()
            page.is_fixed |= is_exported
            return None
        return pager, page

    def _address(self, original: Callable[..., int], owner: Any) -> int:
        if (found := self._find(owner)) is None:
            return original(owner)
        # Making a copy runs ops, which must not end the pins of the same launch.
        (pager, page), launching = found, leases.launching
        pager.before_unseen_use(page)
        leases.launching = launching
        with pager.lock:
            if pager.link.note_stream():  # a CUDA graph keeps it
                pager.fix(page)
            elif page.place is Place.EVICTED and not pager.works_in_place:
                pager.fetch(page, must=True)
            caller = sys._getframe(2)
            module = caller.f_globals.get("__name__")
            if module is None or module.startswith(_LAUNCHERS):
                launching.append(pinning_address(0, page))
                del launching[:-_MOST_OPERANDS]
                return original(owner)
            # ``torch.load`` only compares an address with 0. ``torch.save`` needs it
            # until it returns, but may then leave the number in a cycle of garbage, so
            # the number itself must not pin the page.
            if (serializer := _serializer(caller)) in (None, "persistent_id"):
                leases.take(page, caller)
            address = original(owner)
            return address if serializer else pinning_address(address, page)

    def _export(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        owner = args[0] if args else kwargs.get("data")
        if (found := self._find(owner, is_exported=True)) is None:
            return original(*args, **kwargs)
        pager, page = found
        # ``numpy`` copies a tensor that is on an accelerator, or else raises.
        is_numpy = original.__name__ == "numpy"
        if is_numpy and pager.device.type != "cpu":
            return original(*args, **kwargs)
        pager.before_unseen_use(page)
        with pager.lock:
            if pager.device.type != "cpu":
                pager.fetch(page, must=True)
                pager.ledger.change(page, is_fixed=True)
                return original(*args, **kwargs)
            # A CPU's page may as well stay in its file, which frees the room for good.
            result = original(*args, **kwargs)
            pager.ledger.change(page, is_fixed=True)
            return result

    def _share_with_a_process(
        self, original: Callable[..., Any], storage: UntypedStorage
    ) -> Any:
        """Move it out of an expandable segment, which another process may not open."""
        if (found := self._find(storage)) is not None:
            pager, page = found
            pager.before_unseen_use(page)
            with pager.lock, plainly(), ordinary_segments() as were_expandable:
                if were_expandable and page.place is Place.RESIDENT:
                    pager.relocate(page)
                pager.fetch(page, must=True)
        return self._export(original, storage)

    def _allocating(self, pager: Pager, size: int, allocate: Callable[[], Any]) -> Any:
        """What ``allocate`` returns, or None if the device has no room for it."""
        with pager.lock:
            pager.need_at_once(size)
            if not pager.reserve(size) and pager.may_move and pager.works_in_place:
                return None
            for extra in pager.extra_sizes(size):
                try:
                    return allocate()
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    if not pager.recover(extra):
                        if pager.may_move and pager.works_in_place:
                            return None
                        raise

    def _new_storage(
        self, original: Callable[..., Any], kind: type, *args: Any, **kwargs: Any
    ) -> Any:
        """Wraps ``UntypedStorage(size)``, as ``deepcopy`` and ``load`` call it."""
        allocate = functools.partial(original, kind, *args, **kwargs)
        is_sized = len(args) == 1 and type(args[0]) is int and args[0] > 0
        if not (is_sized and kind is UntypedStorage and kwargs.keys() <= {"device"}):
            return allocate()
        device = CPU if kwargs.get("device") is None else torch.device(kwargs["device"])
        if (pager := self._pagers.of(device)) is None:
            return allocate()
        if (storage := self._allocating(pager, args[0], allocate)) is None:
            return pager.new_on_host(args[0])
        pager.add(storage)
        pager.note_peak()
        return storage

    def _resize(self, original: Callable[..., Any], storage: Any, size: int) -> Any:
        """Wraps ``resize_``, by which FSDP frees and allocates its parameters."""
        found = self._find(storage)
        if found is None or not self._is_resizable(None, storage):
            return original(storage, size)
        pager, page = found
        pager.before_unseen_use(page)
        with pager.lock:
            if page.place is Place.EVICTED and not size:
                pager.discard(page)
                return storage
            page.pins += 1
            try:
                pager.fetch(page, own_pins=page.pins)
                resize = functools.partial(original, storage, size)
                if (
                    page.place is Place.EVICTED
                    or self._allocating(pager, size, resize) is None
                ):
                    pager.grow_on_host(page, size)
                else:
                    pager.ledger.update_size(page, storage)
            finally:
                page.pins -= 1
            pager.note_peak()
        return storage

    def _is_resizable(self, _: object, storage: UntypedStorage) -> bool:
        pager = self._pagers.by_device.get(storage.device)
        page = pager and pager.ledger.find(storage)
        if page and page.place is Place.EVICTED and not page.is_fixed:
            return page.was_resizable
        return is_resizable(storage)

    def _share(self, original: Callable[..., Any], storage: Any, *args: Any) -> Any:
        """Wraps a move to shared memory, after which the page is foreign."""
        if (found := self._find(storage)) is None:
            return original(storage, *args)
        pager, page = found
        pager.before_unseen_use(page)
        with pager.lock, plainly():
            result = original(storage, *args)
            if page.block is not None:
                pager.link.host.free(page.block)
            pager.ledger.change(page, place=Place.FOREIGN, block=None, is_fixed=True)
        return result

    def _load(
        self,
        original: Callable[..., Any],
        reader: Any,
        name: str,
        count: int,
        kind: Any,
    ) -> Tensor:
        """Wraps the reader of ``torch.load``, which allocates on the CPU."""
        read = functools.partial(original, reader, name, count, kind)
        if (pager := self._pagers.of(CPU)) is None:
            return read()
        size = count * getattr(kind, "itemsize", 1)
        with plainly():
            if (tensor := self._allocating(pager, size, read)) is None:
                pager.evict(size)
                tensor = read()
            pager.add(tensor.untyped_storage(), is_owned=True)
        pager.note_peak()
        return tensor
