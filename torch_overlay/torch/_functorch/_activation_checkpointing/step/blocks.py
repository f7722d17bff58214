"""Take over the tensors that autograd has saved, so that their storages can move."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..graphs.autograd_nodes import is_compiled_node
from .census import slot_names
from .link import link_of, Transfer
from .meters import free_storage


# Without this attribute, a tensor cannot be looked at without waking its checkpoint.
CAN_OFFLOAD = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
# A key of an autograd node's metadata: ``new_nodes`` has returned it.
_SEEN = "step_memory_seen"


def _bytes_in(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Block:
    """One storage, and the saved tensors that view it."""

    def __init__(self, storage: torch.UntypedStorage, is_loose: bool = False) -> None:
        self.storage, self.size, self.is_loose = storage, storage.nbytes(), is_loose
        self.views: weakref.WeakSet[Saved] = weakref.WeakSet()
        self.is_movable = self.is_moved = False
        self._link = link_of(storage.device)
        # From ``send`` on, its copy on the host. The transfer may go either way.
        self._host: Tensor | None = None
        self._transfer = Transfer()
        self._fetched: Callable[[], torch.UntypedStorage | None] = lambda: None

    def check_users(self) -> None:
        """Once only saved tensors use it, nothing can read or write it unseen."""
        if self._host is None and not self._transfer.holds_tensors:
            users = torch._C._storage_Use_Count(self.storage._cdata)
            self.is_movable = users == len(self.views) + 1 and self.storage.resizable()

    def send(self) -> None:
        """Start its copy, so that a later ``move`` need not wait."""
        if self._host is None:
            self._transfer.wait()
            host = self._link.allocate(self.size)
            self._transfer = self._link.copy(host, _bytes_in(self.storage))
            self._host = host

    def move(self) -> None:
        self.send()
        self._transfer.wait()
        self.is_moved = True
        free_storage(self.storage)

    def _fetch_into(self, storage: torch.UntypedStorage) -> Transfer:
        return self._link.copy(_bytes_in(storage), self._host)  # type: ignore[arg-type]

    def restore(self) -> None:
        """Start to undo ``move``. If that runs out of room, it can be called again."""
        if self.is_moved:
            self._transfer = self._fetch_into(self.storage.resize_(self.size))
            self.is_moved, self._host = False, None

    def readable(self) -> torch.UntypedStorage:
        """Its own storage; or if it is moved, a copy that dies with its readers."""
        if not self.is_moved:
            self._transfer.wait()
            # The reader may keep it or write to it, so a copy that was sent is no use.
            self._host, self.is_movable = None, False
            return self.storage
        if (storage := self._fetched()) is None:
            storage = torch.UntypedStorage(self.size, device=self.storage.device)
            self._fetch_into(storage).wait()
            self._fetched = weakref.ref(storage)
        return storage


class Saved:
    def __init__(self, block: Block, tensor: Tensor) -> None:
        self.block, self.tensor, self.version = block, tensor.detach(), tensor._version
        block.views.add(self)

    def unpack(self) -> Tensor:
        block, tensor = self.block, self.tensor
        # Autograd leaves this check out for a tensor with hooks.
        if tensor._version != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been "
                f"modified by an inplace operation: a {tensor.dtype} tensor of "
                f"shape {list(tensor.shape)} is at version {tensor._version}; "
                f"expected version {self.version} instead."
            )
        with _disable_current_modes():
            if (storage := block.readable()) is block.storage:
                return tensor
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            return tensor.new_empty(0).set_(storage, *layout)


def hook(slot: Any, block: Block) -> None:
    # The slot keeps its hooks for good, so they must not hold the block.
    given = [block]
    slot.register_hooks(lambda tensor: Saved(given.pop(), tensor), Saved.unpack)


def is_plain(tensor: Any) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())
        and torch._C._has_storage(tensor)
        and not isinstance(tensor._base, torch.nn.Parameter)
    )


def new_nodes(tensors: Iterable[Any]) -> list[Any]:
    """The autograd nodes behind ``tensors`` that were not returned before."""
    stack, found = [getattr(tensor, "grad_fn", None) for tensor in tensors], []
    while stack:
        node = stack.pop()
        if node is not None and node.next_functions and _SEEN not in node.metadata:
            node.metadata[_SEEN] = True
            found.append(node)
            stack += [following for following, _ in node.next_functions]
    return found


def saved_in(node: Any) -> Iterator[tuple[Any, Tensor]]:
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
            # Reading the tensors would run any hooks.
            if not any(slot and slot.unpack_hook for slot in slots):
                values = node.saved_tensors if is_custom else getattr(node, name[4:])
                yield from zip(slots, values if many else (values,))
