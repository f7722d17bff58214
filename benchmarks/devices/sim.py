"""An accelerator with no hardware, named "sim". It cannot be unloaded.

Like a GPU, it has memory of its own, with statistics and ``OutOfMemoryError``; runs
backwards on a thread of its own; raises on mixed devices and on a freed storage; and
has autocast, flash attention and ``foreach`` optimizers.

It keeps a clock: the cores and each direction of the link work side by side, and a
kernel takes the longer of its FLOPs' time and its bytes'. A kernel can use pinned
memory in place, at the link's speed, and a matmul at a 32nd of that, which is an
estimate. It counts a *race* when memory is used or freed with no wait after another
stream's use of it.

Unlike a GPU, it runs the CPU's kernels and does not count their temporaries, draws from
the CPU's generator, and has no Inductor backend. Its host takes no time.

These variables are read when it is loaded:

SIM_CAP       The size of the device, in bytes.
SIM_SCALE     Keep time as if each side of each matrix were this many times as long.
SIM_TFLOPS    The rate of 16-bit matmuls: 100 by default.
SIM_LINK_GBS  The rate of the link each way: 25 by default, as on PCIe 4.
"""

import contextlib
import ctypes
import functools
import sys
import types
from pathlib import Path
from typing import NamedTuple

import torch

from .building import built


_FROM_ACCELERATOR = (
    *("memory_allocated", "max_memory_allocated", "memory_stats", "empty_cache"),
    *("memory_reserved", "max_memory_reserved", "reset_peak_memory_stats"),
    *("synchronize", "current_stream", "set_stream"),
)


class Counts(NamedTuple):
    peak: int
    bytes_to_host: int
    bytes_to_device: int
    # The times that the host waited for the device.
    waits: int
    races: int
    # All pinned bytes so far, rounded and cached as by PyTorch's host allocator.
    pinned: int
    # How long the work would have taken, and how much of that a kernel was computing.
    seconds: float
    busy: float


def build() -> Path:
    """About 30 seconds, once for each torch."""
    root = (Path(torch.__file__).parent / "lib").resolve().parent
    flags = ["-std=c++20", "-O1", f"-I{root}/include", f"-L{root}/lib"]
    source = Path(__file__).with_suffix(".cpp")
    return built(source, "c++", [*flags, "-lc10", "-ltorch_cpu"])


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(build()))


def load(fragment: int = 0) -> None:
    """Make "sim" the current accelerator. Call it before any backward has run.

    With ``fragment=1024``, blocks are placed as CUDA's caching allocator would place
    them if they were 1024 times as large, so a model of 24 MiB fragments like one of
    24 GiB. Expandable segments then remove all fragmentation, which is kinder than the
    real allocator.
    """
    _library().sim_fragment(ctypes.c_int64(fragment))
    memory_info = torch.accelerator.get_memory_info
    module = types.ModuleType("torch.sim")
    vars(module).update(
        {name: getattr(torch.accelerator, name) for name in _FROM_ACCELERATOR},
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: contextlib.nullcontext(),
        stream=lambda stream: stream,
        Stream=torch.Stream,
        Event=torch.Event,
        mem_get_info=memory_info,
        get_device_properties=lambda device=None: types.SimpleNamespace(
            name="sim", total_memory=memory_info()[1]
        ),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", module)
    sys.modules["torch.sim"] = module


def set_rates(scale: float, tflops: float = 100, link_gbs: float = 25) -> None:
    """In place of SIM_SCALE, SIM_TFLOPS and SIM_LINK_GBS."""
    _library().sim_set_rates(*map(ctypes.c_double, (scale, tflops, link_gbs)))


def resize(cap: int | None) -> None:
    """Set the size of the device."""
    torch.accelerator.empty_cache()  # or cached blocks would be handed out beyond it
    _library().sim_resize(ctypes.c_int64(cap or 2**40))


def take_counts() -> Counts:
    """Since the last call. The program under test cannot reset them."""
    values = (ctypes.c_double * 8)()
    _library().sim_counts(values)
    return Counts._make([*map(int, values[:6]), *values[6:]])


def check_for_races() -> None:
    """Raise if any was counted since the process started."""
    if races := _library().sim_races():
        raise RuntimeError(f"the simulated device counted {races} races; see stderr")


def take_peak() -> int:
    return take_counts().peak
