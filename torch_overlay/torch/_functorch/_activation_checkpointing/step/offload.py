"""Move what eager code has saved for its backward off the device, as a last resort.

No plan can drop these tensors. Running the code again, as a checkpoint does, would
repeat its side effects, and only its author knows that it has none. A copy is exact.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import math
import tempfile
import weakref
from typing import Any, NamedTuple, TYPE_CHECKING

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..graphs.autograd_nodes import is_compiled_node
from ..warn import warn_once


if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator


# Without this attribute, a tensor cannot be looked at without waking its checkpoint.
CAN_OFFLOAD = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
# A smaller tensor is not worth a copy's fixed cost.
_SMALLEST = 2**14
# A key of an autograd node's metadata.
_SEEN = "seen_by_step_memory_limit"


class EagerBytes(NamedTuple):
    """What eager code has saved and nothing else refers to."""

    on_device: int = 0
    moved: int = 0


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

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage, self.size = storage, storage.nbytes()
        self.views: weakref.WeakSet[_Saved] = weakref.WeakSet()
        self.is_movable = False
        # Once it is moved, the function that copies it into another storage.
        self.fetch: Callable[[torch.UntypedStorage], object] | None = None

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
        # Each reader gets a copy, so a backward that retains its graph holds no more.
        with _disable_current_modes():
            storage = torch.UntypedStorage(block.size, device=tensor.device)
            block.fetch(storage)
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            return tensor.new_empty(0).set_(storage, *layout)


def _new_nodes(tensors: Iterable[Any]) -> list[Any]:
    """The autograd nodes behind ``tensors`` that no call has returned yet."""
    stack, found = [getattr(tensor, "grad_fn", None) for tensor in tensors], []
    while stack:
        node = stack.pop()
        if node is not None and node.next_functions and _SEEN not in node.metadata:
            node.metadata[_SEEN] = True
            found.append(node)
            stack += [following for following, _ in node.next_functions]
    return found


@functools.cache
def _slot_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _saved_in(node: Any) -> Iterator[tuple[Any, torch.Tensor]]:
    """Each slot that has no hooks yet, with its tensor.

    A user's Function is left out: it may rely on getting back the very same object.
    """
    kind: type = type(node)
    is_custom = issubclass(kind, torch.autograd.function.BackwardCFunction)
    names = (
        ["_raw_saved_tensors"] * is_compiled_node(node)
        if is_custom
        else _slot_names(kind)
    )
    for name in names:
        # One that was freed or edited raises, as it then will in the backward.
        with contextlib.suppress(RuntimeError):
            slots = getattr(node, name)
            many = isinstance(slots, tuple)
            slots = slots if many else (slots,)
            if all(slot is None or slot.unpack_hook is None for slot in slots):
                values = node.saved_tensors if is_custom else getattr(node, name[4:])
                yield from zip(slots, values if many else (values,))


class Offloader:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # The most bytes that stay on the device, of those that could be moved.
        self.allowance: float = math.inf
        # By storage, the oldest first.
        self._blocks: weakref.WeakValueDictionary[int, _Block]
        self._blocks = weakref.WeakValueDictionary()
        self._file: Callable[[], _File | None] = lambda: None

    def count(self) -> EagerBytes:
        blocks = [block for block in self._blocks.values() if block.is_movable]
        moved = sum(block.size for block in blocks if block.fetch)
        return EagerBytes(sum(block.size for block in blocks) - moved, moved)

    def _is_activation(self, tensor: Any) -> bool:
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

    def _adopt(self, node: Any) -> None:
        """A compiled call's tensors are its plan's, unless eager code has them."""
        for slot, tensor in _saved_in(node):
            if not self._is_activation(tensor):
                continue
            storage = tensor.untyped_storage()
            block = self._blocks.get(storage._cdata)
            if block is None and not is_compiled_node(node):
                block = self._blocks[storage._cdata] = _Block(storage)
            if block is not None:
                # The slot keeps its hooks for good, so they must not hold the block.
                given = [block]
                slot.register_hooks(
                    lambda t, g=given: _Saved(g.pop(), t), _Saved.unpack
                )

    def _move(self, block: _Block, away: int) -> None:
        if self.device.type == "cpu":
            # One block that is never read must not keep a file growing for good.
            if (file := self._file()) is None or file.size > 2 * away:
                file = _File()
                self._file = weakref.ref(file)
            block.fetch = functools.partial(file.read, file.write(block.storage))
        else:
            # Another stream may still be writing it.
            torch.get_device_module(self.device).synchronize(self.device)
            copy = block.storage.cpu()
            block.fetch = lambda storage: storage.copy_(copy)
        block.storage.resize_(0)

    def _move_oldest(self) -> None:
        """The backward needs those last."""
        held, away = self.count()
        for block in list(self._blocks.values()):
            if held > self.allowance and block.is_movable and block.fetch is None:
                self._move(block, away)
                held, away = held - block.size, away + block.size

    def make_room(self, tensors: Iterable[Any]) -> None:
        """Keep the autograd graph behind ``tensors`` within the allowance."""
        if not CAN_OFFLOAD:
            return
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            nodes = _new_nodes(tensors)
            nodes.sort(key=lambda node: (is_compiled_node(node), node._sequence_nr()))
            for node in nodes:
                self._adopt(node)
            for block in list(self._blocks.values()):
                if block.fetch is None:
                    block.check_users()
            try:
                self._move_oldest()
            except OSError as error:
                warn_once(
                    "step_memory_limit can be passed, since saved tensors cannot be "
                    f"written to a temporary file: {error.strerror}. Set TMPDIR to a "
                    "folder with room."
                )
