"""Choose which saved tensors leave the device, and when they come back.

No plan can drop what eager code saves. Running that code again, as a checkpoint does,
would repeat its side effects, and only its author knows that it has none. Those tensors
are *loose*, and so are the inputs and results of compiled calls. Loose tensors are kept
within an allowance. What a compiled call holds moves if its graph's share says so, or
if a step turns out fuller than it was planned.
"""

import contextlib
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..graphs.autograd_nodes import is_compiled_node
from .blocks import Block, CAN_OFFLOAD, hook, is_plain, new_nodes, saved_in
from .link import HostFullError, link_of
from .messages import warn_of_a_full_host


# A smaller tensor is not worth a copy's fixed cost.
_SMALLEST = 2**14
# A key of an autograd node's metadata: the blocks of its saved tensors, weakly.
_BLOCKS = "step_memory_blocks"


class Offloaded(NamedTuple):
    """In bytes."""

    # The loose tensors that nothing else refers to.
    loose_on_device: int = 0
    loose_moved: int = 0
    # What was moved of all else: mostly what compiled calls hold.
    held_moved: int = 0


@contextlib.contextmanager
def _moving() -> Iterator[None]:
    """If the host is full, the rest stays on the device. Nothing is lost."""
    try:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            yield
    except HostFullError as error:
        warn_of_a_full_host("saved tensors", error)


class Offloader:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # The most bytes that stay on the device, of the loose ones that could be moved.
        self.allowance: float = math.inf
        # By storage, the oldest first.
        self._blocks: weakref.WeakValueDictionary[int, Block]
        self._blocks = weakref.WeakValueDictionary()
        # The inputs and results of compiled calls.
        self._passed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._aside: list[Block] = []
        # The loose ones that the running backward reads. They stay until it ends.
        self._in_use: weakref.WeakSet[Block] = weakref.WeakSet()
        self._overlaps = link_of(device).rates.overlaps

    def count(self) -> Offloaded:
        sizes = [0, 0, sum(block.size for block in self._aside if block.is_moved)]
        for block in list(self._blocks.values()):
            if block.is_moved:
                sizes[1 if block.is_loose else 2] += block.size
            elif block.is_loose and block.is_movable:
                sizes[0] += block.size
        return Offloaded(*sizes)

    def _storage_of(self, tensor: Any) -> torch.UntypedStorage | None:
        if not is_plain(tensor) or tensor.device != self.device:
            return None
        storage = tensor.untyped_storage()
        return storage if storage.nbytes() >= _SMALLEST else None

    def note_passed(self, tensors: Iterable[object]) -> None:
        """``tensors`` enter or leave a compiled call, so they are loose."""
        with _moving():
            storages = map(self._storage_of, tensors)
            self._passed.update(s for s in storages if s is not None)

    def _adopt(self, node: Any) -> list[Block]:
        """Hook its saved tensors, unless that was done, and return their blocks."""
        if _BLOCKS not in node.metadata:
            found = node.metadata[_BLOCKS] = weakref.WeakSet[Block]()
            for slot, tensor in saved_in(node):
                if (storage := self._storage_of(tensor)) is None:
                    continue
                if (block := self._blocks.get(storage._cdata)) is None:
                    is_loose = not is_compiled_node(node) or storage in self._passed
                    block = self._blocks[storage._cdata] = Block(storage, is_loose)
                hook(slot, block)
                found.add(block)
        return list(node.metadata[_BLOCKS])

    @staticmethod
    def _first(blocks: Iterable[Block], size: float) -> Iterator[Block]:
        """Of those that can be moved, as many as make up ``size`` bytes."""
        for block in blocks:
            if size > 0 and block.is_movable and not block.is_moved:
                size -= block.size
                yield block

    def make_room(
        self, tensors: Iterable[object], calls: Iterable[Any] = (), size: int = 0
    ) -> int:
        """Keep the loose tensors of the graph behind ``tensors`` within the allowance.

        Then go on, until ``size`` bytes are freed, with what the compiled ``calls``
        hold too. The oldest go first, since the backward needs them last. Returns the
        bytes that were freed.
        """
        if not CAN_OFFLOAD:
            return 0
        freed, before = 0, self.count().loose_on_device
        with _moving():
            nodes = sorted(new_nodes(tensors), key=lambda node: node._sequence_nr())
            for node in (*nodes, *calls):
                self._adopt(node)
            blocks = list(self._blocks.values())
            for block in blocks:
                block.check_users()
                block.is_movable &= block not in self._in_use
            loose = [block for block in blocks if block.is_loose]
            on_device = self.count().loose_on_device
            for block in self._first(loose, on_device - self.allowance):
                block.move()
                freed += block.size
            for block in self._first(blocks, size - freed):
                block.move()
                freed += block.size
            if self._overlaps and nodes:
                # The next call will add as much again. What has to go then starts now.
                coming = on_device - freed + max(on_device - before, 0)
                for block in self._first(loose, coming - self.allowance):
                    block.send()
        return freed

    def reserve_for(self, node: Any) -> None:
        """That compiled call's backward is next, or with None, has ended."""
        self._in_use.clear()
        if node is not None:
            with _moving():
                self._in_use.update(b for b in self._adopt(node) if b.is_loose)

    def missing_bytes(self) -> int:
        """Of the loose tensors that the next backward reads, those that are moved."""
        return sum(b.size for b in self._in_use if b.is_moved)

    def fetch_missing(self) -> None:
        for block in list(self._in_use):
            with _moving():
                block.restore()
            block.is_movable = False

    def fetch_ahead(self) -> None:
        """In a backward, fill the allowance with what it needs next."""
        room = self.allowance - self.count().loose_on_device
        with _moving():
            for block in reversed(list(self._blocks.values()) * self._overlaps):
                if block.is_loose and block.is_moved:
                    if (room := room - block.size) < 0:
                        break
                    block.restore()

    def send_held(self, node: Any, waits: bool) -> int:
        """Start to move what a compiled call holds, and if it ``waits``, finish.

        Returns the bytes of its saved tensors that are loose, or are leaving.
        """
        size = 0
        with _moving():
            for block in self._adopt(node):
                block.check_users()
                if block.is_movable and not (block.is_loose or block.is_moved):
                    block.move() if waits else block.send()
                size += block.size * (block.is_movable or block.is_loose)
        return size

    def fetch_held(self, node: Any) -> None:
        with _moving():
            for block in self._adopt(node):
                if not block.is_loose:
                    block.restore()

    def set_aside(self, storages: Iterable[torch.UntypedStorage], size: int) -> None:
        """Move ``size`` bytes of ``storages`` away. Nothing may touch them meanwhile.

        Storages that autograd has saved are skipped: the backward may read them.
        """
        unsaved = (
            s for s in storages if s._cdata not in self._blocks and s.resizable()
        )
        blocks = list(map(Block, unsaved))
        for block in blocks:
            block.is_movable = True
        with _moving():
            for block in self._first(blocks, size):
                block.send()
                self._aside.append(block)
                block.move()

    @contextlib.contextmanager
    def using(self, tensor: torch.Tensor | None) -> Iterator[None]:
        """If ``tensor`` is set aside, it is on the device inside this."""
        storage = tensor.untyped_storage() if is_plain(tensor) else None  # type: ignore[union-attr]
        blocks = [block for block in self._aside if block.storage is storage]
        for block in blocks:
            block.restore()
            block.readable()
        yield
        with _moving():
            for block in blocks:
                block.move()

    def bring_back(self) -> None:
        """Undo ``set_aside``, last first. If that runs out of room, call it again."""
        while self._aside:
            with _disable_current_modes():
                self._aside[-1].restore()
                self._aside[-1].readable()
            self._aside.pop()
