"""Rebuild a buffer by running its notes again."""

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor, UntypedStorage
from torch._C import DispatchKeySet

from ...memory.mode import without_the_scripts_modes
from ...memory.ops import tensors_in
from ...memory.pager import Pager, this_thread
from .buffers import Buffer, copy_of, layout_of, View
from .notes import mapped, Note, Result


@functools.cache
def batching_keys() -> DispatchKeySet:
    """The dispatch keys of ``vmap``, which would refuse a replayed random op."""
    return DispatchKeySet(torch._C._dispatch_key_parse("VmapMode"))


@contextlib.contextmanager
def _as_below_autograd() -> Iterator[None]:
    """Run replayed ops so that only the pager sees them, and autograd records none."""
    before = this_thread.tape, this_thread.is_replaying
    this_thread.tape, this_thread.is_replaying = None, True
    try:
        with (
            without_the_scripts_modes(),
            torch.enable_grad(),  # some kernels make a backward's workspace only then
            torch._C._DisableAutocast(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableFuncTorch(),
            torch._C._ExcludeDispatchKeyGuard(batching_keys()),
        ):
            yield
    finally:
        this_thread.tape, this_thread.is_replaying = before


def is_at_hand(buffer: Buffer) -> bool:
    """Whether it has its contents. The script may still hold a dropped buffer's."""
    if buffer.storage is None and buffer.page is not None:
        buffer.storage = buffer.page()
    return buffer.storage is not None


def _missing(buffer: Buffer) -> list[Note]:
    """The notes that have to run, the last first."""
    found, stack = dict[int, Note](), [buffer]
    while stack:
        if not is_at_hand(buffer := stack.pop()) and buffer.maker.number not in found:
            found[buffer.maker.number] = note = buffer.maker
            stack += (view.buffer for view in note.operands)
    return [found[number] for number in sorted(found, reverse=True)]


def _to_write_over(buffer: Buffer) -> UntypedStorage:
    """A copy of its storage, unless it was rebuilt and no other note reads it."""
    storage = storage_of_buffer(buffer)
    if not (buffer.is_made and buffer.readers == 1):
        return copy_of(storage)
    buffer.storage = None
    return storage


def storage_of_buffer(buffer: Buffer) -> UntypedStorage:
    if buffer.storage is None:
        raise AssertionError("a buffer is needed before it has been rebuilt")
    return buffer.storage


def _laid_out(tensor: Tensor, result: Result, size: int) -> UntypedStorage:
    """The storage of ``tensor``, copied if its layout is not that of the first run."""
    if layout_of(tensor) == result.layout:
        return tensor.untyped_storage()
    storage = tensor.new_empty(size, dtype=torch.uint8).untyped_storage()
    result.layout.on(storage).copy_(tensor)
    return storage


def share(pager: Pager, storage: UntypedStorage) -> None:
    """Keep its memory from being reused while any stream may still be reading it."""
    if pager.link.has_several_streams:
        pager.share([storage])


def _run(note: Note, pager: Pager, is_last_time: bool) -> list[Buffer]:
    """Returns the buffers that it has rebuilt."""
    targets = {id(buffer): _to_write_over(buffer) for buffer in note.written}

    def tensor(view: View) -> Tensor:
        if (storage := targets.get(id(view.buffer))) is None:
            storage = storage_of_buffer(view.buffer)
        share(pager, storage)
        return view.layout.on(storage)

    args, kwargs = note.arguments(mapped(tensor, View, note.values))
    with note.as_it_first_ran():
        tensors = tensors_in([note.op(*args, **kwargs)])
    rebuilt = []
    for result in note.results:
        if (buffer := result.buffer()) is None or is_at_hand(buffer):
            continue
        if isinstance(result.source, Buffer):
            storage = targets[id(result.source)]
        else:
            storage = _laid_out(tensors[result.source], result, buffer.size)
        share(pager, storage)
        buffer.storage = storage
        if buffer.saves:  # the backward may write to it
            buffer.watch(page := pager.page_of(storage))
            # With the original's label, this use is on the guide's timeline. A later
            # step that evicts the original instead can then fetch it in time.
            page.label = buffer.label
        if is_last_time:
            buffer.maker = None
        rebuilt.append(buffer)
    return rebuilt


def rebuild(buffer: Buffer, pager: Pager, is_last_time: bool) -> UntypedStorage:
    """Run the notes that ``buffer`` needs, and return its storage.

    If ``is_last_time``, each note is freed with its operands once it has run. Otherwise
    the notes stay for another backward, and only saved buffers stay rebuilt.
    """
    notes = _missing(buffer)
    with pager.lock:
        pager.link.join()  # an operand may have been written on another stream
    last_use = {}
    for note in () if is_last_time else reversed(notes):
        last_use.update({id(view.buffer): note.number for view in note.operands})
    with (
        _as_below_autograd(),
        torch.profiler.record_function("step_memory_limit::replay"),
        pager.link.timed(),
    ):
        while notes:
            rebuilt = _run(note := notes.pop(), pager, is_last_time)
            if not is_last_time:
                for used in (*rebuilt, *(view.buffer for view in note.operands)):
                    is_needed = used.saves or last_use.get(id(used), -1) > note.number
                    if used.maker is not None and not is_needed:
                        used.storage = None
            del note, rebuilt
    if pager.link.has_several_streams:
        with pager.lock:
            pager.link.join()  # a node on another stream may read what was rebuilt
    return storage_of_buffer(buffer)
