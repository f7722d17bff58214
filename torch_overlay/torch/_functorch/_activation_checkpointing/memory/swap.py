"""Exchange the memory of two storages, so that every tensor on either one follows."""

import ctypes
import functools
from typing import Any

import torch
from torch import UntypedStorage


# A ``StorageImpl`` starts with its pointer, that pointer's deleter and context, its
# device and its size, after a header of a few words.
_FIELDS, _MOST_HEADER = 5, 6


# The session wraps these methods of a storage. The pager needs them as they are.
address_of = vars(torch._C.StorageBase)["data_ptr"]
is_resizable = vars(torch._C.StorageBase)["resizable"]


def storage_at(address: int, device: torch.device, size: int) -> UntypedStorage:
    """A storage of ``device`` on memory that it does not own."""
    return torch._C._construct_storage_from_data_pointer(address, device, size)  # type: ignore[return-value]


@functools.cache
def _header_bytes() -> int | None:
    """Find the fields in a storage whose values are known."""
    address, size = 0x7E57_0000, 0x7E57
    storage = storage_at(address, torch.device("cpu"), size)
    words = (ctypes.c_size_t * (_MOST_HEADER + _FIELDS)).from_address(storage._cdata)
    for start in range(_MOST_HEADER):
        if (words[start], words[start + _FIELDS - 1]) == (address, size):
            return start * ctypes.sizeof(ctypes.c_size_t)
    return None


def _fields_of(storage: UntypedStorage) -> Any:
    if (header := _header_bytes()) is None:
        raise RuntimeError(
            f"step_memory_limit cannot move tensors with torch {torch.__version__}, "
            "whose storages it does not know. Use torch 2.12 or later."
        )
    return (ctypes.c_size_t * _FIELDS).from_address(storage._cdata + header)


def deleter_of(storage: UntypedStorage) -> int:
    return _fields_of(storage)[1]


def make_sealable(storage: UntypedStorage) -> None:
    """Let a storage from ``storage_at`` enter the copy-on-write state.

    That state needs the pointer's context to be the pointer itself.
    """
    if _header_bytes() is not None and not (fields := _fields_of(storage))[2]:
        fields[2] = fields[0]


def _swap_fields(one: UntypedStorage, other: UntypedStorage) -> None:
    """What ``_swap_data_ptr_`` does, for the releases before 2.12, which lack it.

    Setting each tensor's ``.data`` instead would miss those that only C++ holds, such
    as the ones that autograd has saved, and would give the storage another identity.
    """
    first, second = _fields_of(one), _fields_of(other)
    # No call comes between the two stores, so no other thread and no Ctrl-C does.
    first[:], second[:] = second[:], first[:]


def swap(one: UntypedStorage, other: UntypedStorage) -> None:
    """Exchange two storages' memory. They have the same size, or one is empty."""
    if getattr(one, "_swap_data_ptr_", None) is not None:
        one._swap_data_ptr_(other)  # type: ignore[attr-defined]
    else:
        address_of(one)  # this ends any copy-on-write, whose flag would stay behind
        _swap_fields(one, other)
