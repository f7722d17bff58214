"""Run one kernel on the real device, to measure its workspace or its time.

The operands are made up: integers are 0, which is a valid index, and floats are 0.5,
which is a valid probability. The kernel runs in a thread of its own, where none of the
compiler's modes, and no profiler of the user's, is active.
"""

import functools
import logging
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.accelerator._peaks import peak_of
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from ..graphs.nodes import is_collective
from ..graphs.sizes import TensorSpec
from .calls import KernelCall, UNKNOWN
from .cpu_events import cpu_peak_of


log = logging.getLogger(__name__)

# On made-up data, ops with these tags give other shapes or trip a device-side assert.
_DATA_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_SEEDED = torch.Tag.nondeterministic_seeded
_TIMED_RUNS = 5
# These check their operands' shapes, and take any values. The core ATen ops are among
# them, with the backwards and the other forms that go with those.
_TAGS_OF_PLAIN_OPS = {torch.Tag.core, torch.Tag.pointwise}
_PLAIN_OPS = re.compile(
    r"(baddb|addb)mm|(addm|m)v|logsumexp|std(_mean)?|var_mean|linalg_vector_norm|cumprod"
    r"|_(safe|log)_softmax|_(log_)?softmax_backward_data|nll_loss(2d)?_(for|back)ward"
    r"|upsample_\w+|(adaptive_)?(avg|max)_pool\w+|index_(add|copy)|native_batch_norm\w*"
)


class Usage(NamedTuple):
    # The most bytes that a kernel holds at once, beyond its operands and its results.
    workspace: int
    # The bytes by which its results' storages are larger than their shapes need.
    surplus: int = 0


def has_other_ranks() -> bool:
    dist = torch.distributed
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _is_known_to_take_made_up_operands(call: KernelCall) -> bool:
    """Whether the op may be probed on an accelerator, where a wrong operand crashes.

    Fake tensors do not say all that a vendor's kernel expects. Attention reads its
    random seed on the host, though the fake one is on the device, and it pads one
    operand, so that halving the others sends it out of bounds. A custom kernel may
    expect anything.
    """
    if not call.is_builtin():
        return False
    name = call.target.overloadpacket.__name__
    return not _TAGS_OF_PLAIN_OPS.isdisjoint(call.target.tags) or bool(
        _PLAIN_OPS.fullmatch(name)
    )


def can_probe(call: KernelCall) -> bool:
    target, device = call.target, call.device()
    if not isinstance(target, torch._ops.OpOverload) or not call.outputs():
        return False
    if is_collective(target) or not _DATA_TAGS.isdisjoint(target.tags):
        return False
    if any(value is UNKNOWN for value in call.arguments()):
        return False
    if any(len(spec.stride) != len(spec.shape) for spec in call.operands()):
        return False  # sparse
    if not call.is_builtin() and has_other_ranks():
        return False  # a custom op may run a collective, which no other rank joins
    if device.type != "cpu" and not _is_known_to_take_made_up_operands(call):
        return False
    backend = getattr(torch, device.type, None)
    return backend is not None and backend.is_available()


def _made_up(value: Any) -> Any:
    if not isinstance(value, TensorSpec):
        return value
    tensor = value.empty()
    storage = tensor.new_empty(0).set_(tensor.untyped_storage())
    storage.fill_(0.5 if value.dtype.is_floating_point else 0)
    return tensor


@functools.cache
def _thread(process: int) -> ThreadPoolExecutor:
    """The one thread for all probes, since cuDNN's caches belong to a thread."""
    return ThreadPoolExecutor(1, "kernel-probe")


def _isolated(call: KernelCall, measure: Callable[[Callable[[], Any]], Any]) -> Any:
    """Give ``measure`` a function that runs ``call``. Returns None if that fails."""
    device = call.device()

    @_disable_current_modes()
    def run() -> Any:
        if device.type != "cpu":  # a new thread starts on device 0
            torch.get_device_module(device).set_device(device)
        made_up = call._replace(results=()).map(_made_up)
        devices = [] if device.type == "cpu" else [device]
        kind = device.type if devices else "cuda"
        # Setting a generator back would undo other threads' draws too.
        may_draw = not call.is_builtin() or _SEEDED in call.target.tags
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices, may_draw, device_type=kind),
        ):
            return measure(lambda: call.target(*made_up.args, **dict(made_up.kwargs)))

    try:
        return _thread(os.getpid()).submit(run).result()
    except Exception as error:
        log.debug("Cannot probe %s: %s", call.target, error)
        return None


def probe_memory(call: KernelCall) -> Usage | None:
    device = call.device()

    def measure(kernel: Callable[[], Any]) -> Usage:
        if device.type == "cpu":
            results, peak, kept = cpu_peak_of(kernel)
        else:
            kernel()  # a first call may tune the kernel, or keep a workspace
            results, peak, kept = peak_of(kernel, device.index or 0)
        tensors = [t for t in pytree.tree_leaves(results) if torch.is_tensor(t)]
        stored = min(sum(t.untyped_storage().nbytes() for t in tensors), kept)
        expected = sum(spec.nbytes for spec in call.outputs())
        return Usage(peak - max(kept, 0), max(stored - expected, 0))

    return _isolated(call, measure)


def probe_seconds(call: KernelCall) -> float | None:
    backend = torch.get_device_module(call.device())

    def measure(kernel: Callable[[], Any]) -> float:
        times = []
        for _ in range(_TIMED_RUNS):
            backend.synchronize(call.device())
            start = time.perf_counter()
            kernel()
            backend.synchronize(call.device())
            times.append(time.perf_counter() - start)
        return min(times)

    return _isolated(call, measure)
