"""Where evicted pages live: pinned memory, or for a CPU, mapped temporary files."""

import bisect
import contextlib
import ctypes
import mmap
import os
import re
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import IO, NamedTuple

import torch
from torch import Tensor

from ..peak_limit import format_peak_limit
from ..warn import warn_once
from .errors import HostFullError


# For cgroups v2 and v1: the mount, and the names of the limit and of what is in use.
_CGROUPS = (
    ("sys/fs/cgroup", "memory.max", "memory.current"),
    ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
)
# Kernels are chosen by their operands' alignment, so this is the CUDA allocator's.
ALIGNMENT = 512
_SMALLEST_SLAB = 2**18
# This share of the host's memory or disk is left for data loaders and other ranks.
_MARGIN = 0.1
_LEAST_MEMORY_MARGIN, _MOST_DISK_MARGIN = 2**28, 2**30
_MAP_FIXED = 0x10


def _field(file: Path, name: str) -> int:
    found = re.search(rf"^{name}:? +(\d+)", file.read_text(), re.M)
    return int(found[1]) if found else 0


def free_host_memory(root: Path = Path("/")) -> int | None:
    """What Linux has available, within the limit of each cgroup above this process."""
    if not (meminfo := root / "proc/meminfo").exists():
        return None
    free, groups = 1024 * _field(meminfo, "MemAvailable"), []
    with contextlib.suppress(OSError):
        text = (root / "proc/self/cgroup").read_text()
        groups = list(map(Path, re.findall(r"^\d+:(?:memory)?:/(.*)", text, re.M)))
    for group in {above for own in groups for above in (own, *own.parents)}:
        for mount, *names in _CGROUPS:
            folder = root / mount / group
            # The files may be missing, and a group with no limit says "max".
            with contextlib.suppress(OSError, ValueError):
                limit, used = (int((folder / name).read_text()) for name in names)
                cache = _field(folder / "memory.stat", "(?:total_)?inactive_file")
                free = min(free, limit - used + cache)
    return free


def is_wsl() -> bool:
    return hasattr(os, "uname") and "microsoft" in os.uname().release.lower()


def is_held_in_memory(folder: str, mounts: Path = Path("/proc/self/mounts")) -> bool:
    rows = map(str.split, mounts.read_text().splitlines() if mounts.exists() else ())
    path = Path(folder).resolve()
    kinds = {row[1]: row[2] for row in rows if path.is_relative_to(row[1])}
    return bool(kinds) and kinds[max(kinds, key=len)] in ("tmpfs", "ramfs")


class Block(NamedTuple):
    """A stretch of one slab. Blocks sort by size, so that a search finds a best fit."""

    size: int
    slab: int
    start: int


class HostMemory:
    """Hands out blocks from a few large *slabs*.

    PyTorch rounds each pinned allocation up to a power of two, and a process may have
    only so many files open. So no page gets an allocation of its own.
    """

    # A new slab is at least this share of all the slabs so far.
    _growth: float

    def __init__(self) -> None:
        self._slabs: list[Tensor] = []
        self._free: list[Block] = []
        # The free blocks, by their slab and their start, and by their slab and end.
        self._starts: dict[tuple[int, int], Block] = {}
        self._ends: dict[tuple[int, int], Block] = {}
        self.reserved = 0
        # The slabs from which blocks have been freed since ``take_idle_slabs``.
        self._busy: set[int] = set()

    def _new_slab(self, size: int) -> Tensor:
        raise NotImplementedError

    def _check_memory(self, size: int) -> None:
        """Raise if the host lacks ``size`` bytes, before Linux kills a process."""
        if (free := free_host_memory()) is None:
            return
        margin = max(int(_MARGIN * (free + self.reserved)), _LEAST_MEMORY_MARGIN)
        if size > free - margin:
            raise HostFullError(
                f"the host has no room for another {format_peak_limit(size)}: it has "
                f"{format_peak_limit(max(free, 0))} free, of which "
                f"{format_peak_limit(margin)} is left for data loaders and other ranks"
            )

    def _grow(self, size: int) -> None:
        least = 1 << (max(size, _SMALLEST_SLAB) - 1).bit_length()
        usual = 1 << max(int(self.reserved * self._growth).bit_length() - 1, 0)
        try:
            slab = self._new_slab(max(least, usual))
        except HostFullError:
            if usual <= least:
                raise
            slab = self._new_slab(least)
        self._slabs.append(slab)
        self.reserved += len(slab)
        self._add(Block(len(slab), len(self._slabs) - 1, 0))

    def _add(self, block: Block) -> None:
        bisect.insort(self._free, block)
        self._starts[block.slab, block.start] = block
        self._ends[block.slab, block.start + block.size] = block

    def _remove(self, block: Block) -> None:
        del self._starts[block.slab, block.start]
        del self._ends[block.slab, block.start + block.size]
        del self._free[bisect.bisect_left(self._free, block)]

    def has_room(self, size: int) -> bool:
        return bool(self._free) and self._free[-1].size >= size

    def allocate(self, size: int) -> Block:
        """Raises ``HostFullError``."""
        size += -size % ALIGNMENT
        if not self.has_room(size):
            self._grow(size)
        found = self._free[bisect.bisect_left(self._free, (size,))]
        self._remove(found)
        if found.size > size:
            self._add(Block(found.size - size, found.slab, found.start + size))
        return found._replace(size=size)

    def free(self, block: Block) -> None:
        size, slab, start = block
        self._busy.add(slab)
        if after := self._starts.get((slab, start + size)):
            self._remove(after)
            size += after.size
        if before := self._ends.get((slab, start)):
            self._remove(before)
            size, start = size + before.size, before.start
        self._add(Block(size, slab, start))

    def take_idle_slabs(self) -> list[int]:
        """The slabs that have stayed empty since the last call."""
        busy, self._busy = self._busy, set()
        empty = (b.slab for b in self._free if b.size == len(self._slabs[b.slab]))
        return [slab for slab in empty if slab not in busy]

    def give_back(self, slabs: list[int]) -> None:
        """Free those slabs. They have to be empty, and no kernel may still use them."""
        for slab in slabs:
            self._remove(block := self._starts[slab, 0])
            self._slabs[slab] = torch.empty(0, device="cpu")
            self.reserved -= block.size

    def bytes_of(self, block: Block, size: int) -> Tensor:
        """The block's first ``size`` bytes. The tensor keeps the slab alive."""
        return self._slabs[block.slab][block.start : block.start + size]


class PinnedMemory(HostMemory):
    _growth = 1 / 16

    def _new_slab(self, size: int) -> Tensor:
        self._check_memory(size)
        try:
            with torch.inference_mode(False):
                return torch.empty(
                    size, dtype=torch.uint8, device="cpu", pin_memory=True
                )
        except RuntimeError as error:
            cause = "WSL2 limits pinned memory" if is_wsl() else str(error)
            raise HostFullError(
                f"the host cannot pin another {format_peak_limit(size)}: {cause}"
            ) from error


class MappedFiles(HostMemory):
    """Temporary files, for a CPU. The system writes them to disk when it must.

    A shared mapping would show a forked child what its parent writes later. So before a
    fork both get private mappings of the files, which copy on write. What the parent
    then writes takes memory, until ``after_fork`` has given it new files.
    """

    _growth = 1 / 2

    def __init__(self) -> None:
        super().__init__()
        # By slab: the file that it maps, unless the mapping is private.
        self._files: dict[int, IO[bytes]] = {}
        self._private: list[int] = []

    def _new_file(self, size: int) -> IO[bytes]:
        folder = tempfile.gettempdir()
        try:
            if is_held_in_memory(folder):
                warn_once(
                    f"step_memory_limit moves tensors to {folder}, which is held in "
                    "memory, so that frees none. Set TMPDIR to a folder on a disk."
                )
                self._check_memory(size)
            free = shutil.disk_usage(folder).free
            if size > free - min(_MARGIN * (free + self.reserved), _MOST_DISK_MARGIN):
                raise OSError(0, f"only {format_peak_limit(free)} is free")
            file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, file.close)
            file.truncate(size)
            # A full disk would otherwise be a signal, at some later write.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            raise HostFullError(
                f"{folder} has no room for another {format_peak_limit(size)}: "
                f"{error.strerror}. Set TMPDIR to a folder with room"
            ) from error
        return file

    def _new_slab(self, size: int) -> Tensor:
        file = self._files[len(self._slabs)] = self._new_file(size)
        with torch.inference_mode(False):
            return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)

    def _address(self, slab: int) -> int:
        return torch._C.TensorBase.data_ptr(self._slabs[slab])

    def _remap(self, slab: int, file: IO[bytes], flags: int) -> None:
        """Map ``file`` at the slab's address, so that no pointer changes."""
        call = ctypes.CDLL(None, use_errno=True).mmap
        call.restype = ctypes.c_void_p
        address, size = self._address(slab), len(self._slabs[slab])
        result = call(
            ctypes.c_void_p(address),
            ctypes.c_size_t(size),
            mmap.PROT_READ | mmap.PROT_WRITE,
            flags | _MAP_FIXED,
            file.fileno(),
            ctypes.c_int64(0),
        )
        if result != address:
            raise OSError(ctypes.get_errno(), "cannot map a temporary file again")

    @property
    def has_forked(self) -> bool:
        return bool(self._private)

    def before_fork(self) -> None:
        for slab, file in list(self._files.items()):
            self._remap(slab, file, mmap.MAP_PRIVATE)
            self._private.append(slab)
            self._files.pop(slab).close()

    def in_child(self) -> None:
        """A forked child keeps the private mappings, since it seldom writes."""
        self._private.clear()

    def after_fork(self) -> None:
        """Give each private slab a new file. Nothing may write to one meanwhile."""
        while self._private:
            size = len(self._slabs[slab := self._private[-1]])
            file = self._new_file(size)
            rest = memoryview((ctypes.c_char * size).from_address(self._address(slab)))
            while rest:
                rest = rest[file.write(rest) :]
            self._remap(slab, file, mmap.MAP_SHARED)
            self._files[self._private.pop()] = file
