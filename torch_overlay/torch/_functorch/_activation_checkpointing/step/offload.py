"""Move saved tensors off the device, and copy them back when the backward reads them.

No plan can drop what eager code saves. Running that code again, as a checkpoint does,
would repeat its side effects, and only its author knows that it has none. What compiled
calls have saved is moved only when a step turns out fuller than it was planned.
"""

import contextlib
import ctypes
import errno
import functools
import math
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..graphs.autograd_nodes import is_compiled_node
from ..warn import warn_once
from .census import slot_names


# Without this attribute, a tensor cannot be looked at without waking its checkpoint.
CAN_OFFLOAD = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
# A smaller tensor is not worth a copy's fixed cost.
_SMALLEST = 2**14
# Keys of an autograd node's metadata: ``_new_nodes`` has returned it; all of its saved
# tensors have blocks.
_SEEN, _ADOPTED = "step_memory_seen", "step_memory_adopted"


# Copies the contents of a block that was moved into a storage of its size.
_Fetch = Callable[[torch.UntypedStorage], object]


class Offloaded(NamedTuple):
    """In bytes."""

    # What eager code has saved and nothing else refers to.
    eager_on_device: int = 0
    eager_moved: int = 0
    # What was moved though the plans count on its being there.
    compiled_moved: int = 0


class _File:
    """A CPU has no other memory to move to. The file goes with its last user."""

    def __init__(self) -> None:
        # A buffer would keep the tail of a failed write, and fail again in a read.
        self._stream = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._stream.close)
        self.size = 0

    def _copy(self, transfer: Any, offset: int, storage: torch.UntypedStorage) -> None:
        array = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
        rest = memoryview(array)
        self._stream.seek(offset)
        while rest:
            if not (count := transfer(rest)):
                raise OSError(errno.EIO, "the file ends too soon")
            rest = rest[count:]

    def write(self, storage: torch.UntypedStorage) -> int:
        offset = self.size
        self._copy(self._stream.write, offset, storage)
        self.size += storage.nbytes()
        return offset

    def read(self, offset: int, storage: torch.UntypedStorage) -> None:
        self._copy(self._stream.readinto, offset, storage)


class _Block:
    """One storage, and the saved tensors that view it."""

    def __init__(self, storage: torch.UntypedStorage, is_eager: bool = False) -> None:
        self.storage, self.size, self.is_eager = storage, storage.nbytes(), is_eager
        self.views: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self.is_movable = False
        self.fetch: _Fetch | None = None  # until it is moved
        self.copy: Callable[[], torch.UntypedStorage | None] = lambda: None

    def check_users(self) -> None:
        """Once only saved tensors use it, nothing can read or write it unseen."""
        users = torch._C._storage_Use_Count(self.storage._cdata)
        self.is_movable = users == len(self.views) + 1 and self.storage.resizable()


class _Saved:
    def __init__(self, block: _Block, tensor: torch.Tensor) -> None:
        self.block, self.tensor, self.version = block, tensor.detach(), tensor._version
        block.views.add(self)

    def unpack(self) -> torch.Tensor:
        block, tensor = self.block, self.tensor
        # Autograd leaves this check out for a tensor with hooks.
        if tensor._version != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been "
                f"modified by an inplace operation: a {tensor.dtype} tensor of "
                f"shape {list(tensor.shape)} is at version {tensor._version}; "
                f"expected version {self.version} instead."
            )
        if block.fetch is None:
            return tensor
        # The copy dies with its readers, so a retained graph stays off the device.
        with _disable_current_modes():
            if (storage := block.copy()) is None:
                storage = torch.UntypedStorage(block.size, device=tensor.device)
                block.fetch(storage)
                block.copy = weakref.ref(storage)
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            return tensor.new_empty(0).set_(storage, *layout)


def _new_nodes(tensors: Iterable[Any]) -> list[Any]:
    """The autograd nodes behind ``tensors`` that were not returned before."""
    stack, found = [getattr(tensor, "grad_fn", None) for tensor in tensors], []
    while stack:
        node = stack.pop()
        if node is not None and node.next_functions and _SEEN not in node.metadata:
            node.metadata[_SEEN] = True
            found.append(node)
            stack += [following for following, _ in node.next_functions]
    return found


def _saved_in(node: Any) -> Iterator[tuple[Any, torch.Tensor]]:
    """Each slot that has no hooks yet, with its tensor.

    A user's Function may rely on getting back the very same object. So it is left out,
    unless its class sets ``allows_offload``.
    """
    kind: type = type(node)
    is_custom = issubclass(kind, torch.autograd.function.BackwardCFunction)
    allows = getattr(getattr(node, "_forward_cls", None), "allows_offload", False)
    names = (
        ["_raw_saved_tensors"] * (allows or is_compiled_node(node))
        if is_custom
        else slot_names(kind)
    )
    for name in names:
        # One that was freed or edited raises, as it then will in the backward.
        with contextlib.suppress(RuntimeError):
            slots = getattr(node, name)
            many = isinstance(slots, tuple)
            slots = slots if many else (slots,)
            hooks = [slot and slot.unpack_hook for slot in slots]
            # Reading the tensors would run any hooks, so only ours may be there.
            if None in hooks and set(hooks) <= {None, _Saved.unpack}:
                values = node.saved_tensors if is_custom else getattr(node, name[4:])
                rows = zip(slots, values if many else (values,), hooks)
                yield from ((slot, value) for slot, value, hook in rows if not hook)


class Offloader:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # The most bytes that stay on the device, of those that could be moved.
        self.allowance: float = math.inf
        # By storage, the oldest first.
        self._blocks: weakref.WeakValueDictionary[int, _Block]
        self._blocks = weakref.WeakValueDictionary()
        self._file: Callable[[], _File | None] = lambda: None
        self._aside: list[_Block] = []

    def count(self) -> Offloaded:
        sizes = [0, 0, sum(block.size for block in self._aside)]
        for block in list(self._blocks.values()):
            if block.fetch is not None:
                sizes[1 if block.is_eager else 2] += block.size
            elif block.is_eager and block.is_movable:
                sizes[0] += block.size
        return Offloaded(*sizes)

    def _is_plain(self, tensor: Any) -> bool:
        return (
            type(tensor) is torch.Tensor
            and tensor.layout == torch.strided
            and not (tensor.is_nested or tensor.is_quantized)
            and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())
            and tensor.device == self.device
            and torch._C._has_storage(tensor)
            and not isinstance(tensor._base, torch.nn.Parameter)
            and tensor.untyped_storage().nbytes() >= _SMALLEST
        )

    def _adopt(self, node: Any, takes_all: bool) -> None:
        """Hook its saved tensors. Unless ``takes_all``, only those with a block."""
        for slot, tensor in _saved_in(node):
            if not self._is_plain(tensor):
                continue
            storage = tensor.untyped_storage()
            block = self._blocks.get(storage._cdata)
            if block is None and takes_all:
                block = _Block(storage, is_eager=not is_compiled_node(node))
                self._blocks[storage._cdata] = block
            if block is not None:
                # The slot keeps its hooks for good, so they must not hold the block.
                given = [block]
                slot.register_hooks(
                    lambda t, g=given: _Saved(g.pop(), t), _Saved.unpack
                )

    def _move(self, blocks: Iterable[_Block], size: float) -> int:
        """Move ``blocks`` in order until ``size`` is freed. Returns the bytes freed."""
        freed, away = 0, sum(self.count()[1:])
        for block in blocks:
            if freed >= size:
                break
            if not block.is_movable or block.fetch is not None:
                continue
            try:
                block.fetch = self._copy_out(block.storage, away + freed)
            except OSError as error:
                warn_once(
                    "step_memory_limit can be passed, since saved tensors cannot be "
                    f"written to a temporary file: {error.strerror}. Set TMPDIR to a "
                    "folder with room."
                )
                break
            block.storage.resize_(0)
            freed += block.size
        return freed

    def _copy_out(self, storage: torch.UntypedStorage, away: int) -> _Fetch:
        if self.device.type == "cpu":
            # One block that is never read must not keep a file growing for good.
            if (file := self._file()) is None or file.size > 2 * away:
                file = _File()
                self._file = weakref.ref(file)
            return functools.partial(file.read, file.write(storage))
        # Another stream may still be writing it.
        torch.get_device_module(self.device).synchronize(self.device)
        copy = storage.cpu()
        return lambda target: target.copy_(copy)

    def make_room(
        self, tensors: Iterable[object], calls: Iterable[Any] = (), size: int = 0
    ) -> int:
        """Keep eager code's part of the graph behind ``tensors`` within the allowance.

        Then go on, until ``size`` bytes are freed, with the tensors of the compiled
        ``calls`` too. The oldest go first, since the backward needs them last.
        """
        if not CAN_OFFLOAD:
            return 0
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            nodes = _new_nodes(tensors)
            nodes.sort(key=lambda node: (is_compiled_node(node), node._sequence_nr()))
            for node in nodes:
                self._adopt(node, takes_all=not is_compiled_node(node))
            for node in calls if size > 0 else ():
                if _ADOPTED not in node.metadata:
                    node.metadata[_ADOPTED] = True
                    self._adopt(node, takes_all=True)
            blocks = list(self._blocks.values())
            for block in blocks:
                if block.fetch is None:
                    block.check_users()
            excess = self.count().eager_on_device - self.allowance
            freed = self._move((block for block in blocks if block.is_eager), excess)
            return freed + self._move(blocks, size - freed)

    def set_aside(self, storages: Iterable[torch.UntypedStorage], size: int) -> None:
        """Move ``size`` bytes of ``storages`` away. Nothing may touch them meanwhile.

        Storages that autograd has saved are skipped: the backward may read them.
        """
        unsaved = (
            s for s in storages if s._cdata not in self._blocks and s.resizable()
        )
        blocks = list(map(_Block, unsaved))
        for block in blocks:
            block.is_movable = True
        try:
            with _disable_current_modes():
                self._move(blocks, size)
        finally:
            self._aside += [block for block in blocks if block.fetch is not None]

    def bring_back(self) -> None:
        """Undo ``set_aside``, last first. If that runs out of room, call it again."""
        while self._aside:
            block = self._aside[-1]
            with _disable_current_modes():
                block.fetch(block.storage.resize_(block.size))  # type: ignore[misc]
            self._aside.pop()
