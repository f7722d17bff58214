"""Note the ops of one tape, and at its end, take over what autograd has saved."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ...memory.autocast import autocasts_inside
from ...memory.errors import is_out_of_memory
from ...memory.ledger import storage_of
from ...memory.link import bytes_in
from ...memory.ops import Facts, tensors_in, written_by
from ...memory.pager import Pager
from ...memory.pages import Page, Place, plainly
from .buffers import Buffer, is_plain, layout_of, SMALL, View
from .notes import mapped, Note, Result, Traits, traits_of
from .saved import holders_of, Saved, Slot, slots_since
from .tapes import Tape, TapeState


# So that a loop over a long sequence does not take the search minutes.
_MOST_NOTES = 2**12
# A checksum splits a storage into this many parts, of whole 8-byte words.
_PARTS = 13
_ROW_BYTES = 8 * _PARTS


class _Unfit(Exception):
    """An operand keeps its op off the tape."""


def _checksum(storage: UntypedStorage) -> int:
    """A hash of sums over parts, so that a reordering shows too. The host waits."""
    with plainly():
        data, end = bytes_in(storage), storage.nbytes() // _ROW_BYTES * _ROW_BYTES
        if not end:
            return hash(tuple(data.tolist()))
        words = data[:end].view(torch.int64)
        sums = words.view(_PARTS, -1).sum(1), words[::3].sum()[None], data[end:]
        return hash(tuple(number for part in sums for number in part.tolist()))


class Recording:
    def __init__(self, tape: Tape, is_checked: bool) -> None:
        """If ``is_checked``, checksums show any write that no mode has seen."""
        self.tape, self.pager, self.is_checked = tape, tape.pager, is_checked
        self.has_unseen_write = False
        self.notes: list[Note] = []
        # The bytes that its notes have allocated.
        self.made = 0
        self._ref = weakref.ref(tape)
        self._first_node = torch._C._autograd._get_sequence_nr()
        self._buffers: list[Buffer] = []
        # The latest buffer of each storage, by the key of its page.
        self._latest: dict[int, Buffer] = {}
        # The results of all its ops.
        self._results: list[weakref.ref[Tensor]] = []
        self._older_pages = tape.pager.pages_made

    # Ops

    def _check(self, buffer: Buffer) -> None:
        """Compare its storage with what that held when the buffer was last checked."""
        page = buffer.page
        if page is None or buffer.is_blank or (storage := page()) is None:
            return
        if page.place is Place.EVICTED and not self.pager.works_in_place:
            return
        try:
            before, buffer.checksum = buffer.checksum, _checksum(storage)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self.tape.state = TapeState.SPENT
            return
        self.has_unseen_write |= before not in (None, buffer.checksum)

    def _new_buffer(self, page: Page, maker: Note | None) -> Buffer:
        buffer = self._latest[page.key] = Buffer(self._ref, page, len(self._buffers))
        buffer.maker, buffer.is_made = maker, maker is not None
        self._buffers.append(buffer)
        return buffer

    def _is_a_large_temporary(self, page: Page) -> bool:
        """For an operand that no note has made, such as a custom function's result."""
        return page.size > SMALL and page.number > self._older_pages

    def _buffer_in(self, storage: UntypedStorage) -> Buffer | None:
        buffer = self._latest.get(id(storage))
        page = None if buffer is None else buffer.page
        return buffer if page is not None and page() is storage else None

    def _view(self, note: Note, overwritten: object, tensor: Tensor) -> Any:
        if (storage := storage_of(tensor)) is None or not is_plain(tensor):
            raise _Unfit
        if tensor.device != self.pager.device:
            # A copy into pinned memory may still be in flight.
            if not tensor.is_cpu or tensor.numel() > 1 or tensor.is_pinned():
                raise _Unfit
            return tensor.detach().clone()
        if (buffer := self._buffer_in(storage)) is None:
            page = self.pager.page_of(storage, tensor)
            if page.can_change_unseen:
                raise _Unfit
            buffer = self._new_buffer(page, None)
            if not self._is_a_large_temporary(page):
                buffer.storage = storage
        is_replaced = tensor is overwritten and tensor.nbytes == storage.nbytes()
        if buffer.is_blank and not is_replaced:
            raise _Unfit
        if self.is_checked:
            self._check(buffer)
        note.operands.append(view := View(buffer, layout_of(tensor)))
        return view

    def _note(
        self, op: Any, facts: Facts, traits: Traits, args: Any, kwargs: dict[str, Any]
    ) -> Note | None:
        note = Note(op, tuple(kwargs), len(self.notes), traits)
        view = functools.partial(self._view, note, traits.overwrites and args[0])
        try:
            note.values = mapped(view, Tensor, (*args, *kwargs.values()))
        except _Unfit:
            return None
        for tensor in written_by(facts, args, kwargs) if facts.written else ():
            buffer = self._buffer_in(tensor.untyped_storage())
            if buffer is None or not (buffer.is_made or buffer.size <= SMALL):
                return None
            if buffer not in note.written:
                note.written.append(buffer)
        note.count_reads()
        if facts.is_seeded:
            note.keep_generator(self.pager.device)
        return note

    def _add_results(
        self, note: Note, traits: Traits, written: list[Page], results: list[Tensor]
    ) -> None:
        made: list[tuple[Page, Any, int | Buffer]] = []
        for page, old in zip(written, note.written):
            if old.is_made:
                layout = next(v.layout for v in note.operands if v.buffer is old)
                made.append((page, layout, old))
        for place, tensor in enumerate(results):
            new = self.pager.ledger.pages.get(id(storage := storage_of(tensor)))
            if storage is None or new is None or not is_plain(tensor):
                continue
            is_a_view = new in written or self._buffer_in(storage) is not None
            if not (is_a_view or any(new is other for other, _, _ in made)):
                made.append((new, layout_of(tensor), place))
                self.made += new.size
        for page, layout, source in made:
            buffer = self._new_buffer(page, note)
            buffer.is_blank = traits.is_blank
            note.results.append(Result(weakref.ref(buffer), layout, source))
            if self.is_checked:
                self._check(buffer)
        if made:
            self.notes.append(note)

    def run(
        self,
        pager: Pager,
        op: Any,
        facts: Facts,
        args: Any,
        kwargs: dict[str, Any],
        call: Callable[[], Any],
    ) -> Any:
        """Run an op through ``call``, and note it if it can be replayed."""
        note, traits = None, traits_of(op, pager.device.type)
        is_wanted = pager is self.pager and len(self.notes) < _MOST_NOTES
        is_wanted &= not autocasts_inside(op)  # a replay has autocast off
        if traits is not None and is_wanted and torch.is_grad_enabled():
            note = self._note(op, facts, traits, args, kwargs)
        written: list[Any] = [buffer.page for buffer in note.written] if note else []
        result = call()
        results = [result] if type(result) is Tensor else tensors_in([result])
        self._results += map(weakref.ref, results)
        if note is not None and traits is not None:
            self._add_results(note, traits, written, results)
        return result

    def forget(self, *tensors: Tensor) -> None:
        """Let go of the weak references to those tensors."""
        ids = set(map(id, tensors))
        self._results = [ref for ref in self._results if id(ref()) not in ids]

    # The end

    def _cut_off_what_is_lost(self, held: set[int]) -> None:
        """Take the notes off the tape whose operands will be gone by the backward.

        ``held`` has the keys of the storages that autograd has saved. A large temporary
        that is not among them is *lost*, since keeping it just for a replay would raise
        the peak. So is all that is made from it, up to the next buffer that is held.
        """
        for buffer in self._buffers:
            if buffer.maker is None and buffer.storage is None and not buffer.is_lost:
                page = buffer.page
                buffer.storage = page() if page and page.key in held else None
                buffer.is_lost = buffer.storage is None
        for note in self.notes:
            if any(view.buffer.is_lost for view in note.operands):
                for buffer in filter(None, (r.buffer() for r in note.results)):
                    page, buffer.maker, buffer.is_made = buffer.page, None, False
                    buffer.storage = page() if page and page.key in held else None
                    buffer.is_lost = buffer.storage is None

    def finish(self) -> list[Buffer]:
        """Hook the saved tensors that notes can rebuild, and return their buffers."""
        for buffer in self._buffers if self.is_checked else ():
            self._check(buffer)
        if self.has_unseen_write or self.tape.state is not TapeState.RECORDING:
            return []
        results = (tensor for ref in self._results if (tensor := ref()) is not None)
        slots: dict[int, list[Slot]] = {}
        pages = (buffer.page for buffer in self._buffers if buffer.page is not None)
        for slot in (*slots_since(self._first_node, results), *holders_of(pages)):
            if (storage := storage_of(slot.tensor)) is not None:
                slots.setdefault(id(storage), []).append(slot)
        self._cut_off_what_is_lost(set(slots))
        saved, empty = [], torch.empty(0, device=self.pager.device)
        for buffer in self._buffers:
            if buffer.maker is None or (page := buffer.page) is None:
                continue
            own = () if page() is None or buffer.is_blank else slots.get(page.key, ())
            if own and all(is_plain(s.tensor) and s.may_be_hooked() for s in own):
                buffer.storage = page()
                for slot in own:
                    Saved(self.tape, buffer, slot, empty)
                saved.append(buffer)
            else:
                buffer.page = (
                    None  # unchecked writes may follow, so a replay rebuilds it
                )
        return saved

    def signature(self, saved: list[Buffer]) -> Hashable:
        """A key that is equal for tapes that can share their prices."""
        size = sum(buffer.size for buffer in saved).bit_length() // 2
        ops = tuple([note.op for note in self.notes])
        return ops, tuple([buffer.number for buffer in saved]), size
