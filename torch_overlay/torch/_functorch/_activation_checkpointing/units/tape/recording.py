"""Note the ops of one tape, and at its end, take over what autograd has saved."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ...memory.errors import is_out_of_memory
from ...memory.ledger import storage_of
from ...memory.link import bytes_in
from ...memory.ops import Facts, tensors_in, written_by
from ...memory.pager import Pager
from ...memory.pages import Kind, Page, Place, plainly
from .buffers import Buffer, is_plain, layout_of, SMALL, View
from .notes import mapped, Note, Result, Traits, traits_of
from .saved import holders_of, Saved, Slot, slots_since
from .tapes import Tape, TapeState


# So that a loop over a long sequence does not take the search minutes.
_MOST_NOTES = 2**12


class _Unfit(Exception):
    """An operand keeps its op off the tape."""


def _checksum(storage: UntypedStorage) -> int:
    """The host waits for it."""
    with plainly():
        data, end = bytes_in(storage), storage.nbytes() // 8 * 8
        total = int(data[:end].view(torch.int64).sum()) if end else 0
        return hash((total, *data[end:].tolist())) if end < len(data) else total


def _can_change_unseen(page: Page) -> bool:
    """A parameter in foreign memory is in a checkpoint's mapped file, unless fixed."""
    is_foreign = page.place is Place.FOREIGN and page.kind is not Kind.PARAMETERS
    return is_foreign or page.is_fixed or page.pins > 0


class Recording:
    def __init__(self, tape: Tape, is_checked: bool) -> None:
        """If it ``is_checked``, checksums show any write that the pager missed."""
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
            if _can_change_unseen(page):
                raise _Unfit
            buffer = self._new_buffer(page, None)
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
        """``call`` runs the op."""
        note, traits = None, traits_of(op, pager.device.type)
        is_wanted = pager is self.pager and len(self.notes) < _MOST_NOTES
        if traits is not None and is_wanted and torch.is_grad_enabled():
            note = self._note(op, facts, traits, args, kwargs)
        written: list[Any] = [buffer.page for buffer in note.written] if note else []
        result = call()
        results = [result] if type(result) is Tensor else tensors_in([result])
        self._results += map(weakref.ref, results)
        if note is not None and traits is not None:
            self._add_results(note, traits, written, results)
        return result

    # The end

    def _cut_off_what_is_lost(self, held: set[int]) -> None:
        """Autograd holds those storages. No large one is kept just for a replay.

        A buffer that could only be rebuilt from a lost one is lost too, unless it is
        held anyway. Then it is kept, and later notes start from there.
        """
        for buffer in self._buffers:
            if buffer.maker is None and buffer.page is not None and buffer.size > SMALL:
                is_new = buffer.page.number > self._older_pages
                buffer.is_lost |= is_new and buffer.page.key not in held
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
                buffer.page = None  # what may write to it from now on is not checked
        return saved

    def signature(self, saved: list[Buffer]) -> Hashable:
        """Equal for tapes that can share their prices."""
        size = sum(buffer.size for buffer in saved).bit_length() // 2
        ops = tuple([note.op for note in self.notes])
        return ops, tuple([buffer.number for buffer in saved]), size
