"""Use the AOTAutograd cache under a step limit.

One graph has an entry for each plan that it was compiled with, all under the same key.
Each entry carries its ``CompileRecord``, and only those that suit the step are offered
to the cache. The cache then checks their guards, as ever.
"""

import contextlib
import functools
import os
import stat
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._functorch import config
from torch._guards import detect_fake_mode
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint

from ..graphs.autograd_nodes import in_backward
from ..graphs.joint import compiling_with_inductor
from ..units.compiled.request import current_request, StepRequest
from ..units.compiled.reuse import reuse, suits
from ..warn import warn_once
from .eager_code import make_loadable


_OWN_NAMESPACES = ("aten", "prims", "_c10d_functional", "_c10d_functional_autograd")
_MOST_ENTRIES = 8  # for one graph


def kernel_environment() -> object:
    """What changes a traced graph or its kernels' memory, and may not be in the key."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    accelerator = torch.accelerator.current_accelerator()
    devices = "cpu", *([accelerator.type] if accelerator else [])
    return (
        compiling_with_inductor(),
        torch.get_num_threads(),
        torch.get_default_dtype(),
        [
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
            for device in filter(torch.amp.is_autocast_available, devices)
        ],
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()),
        (cuda.math_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
        (torch.backends.opt_einsum.enabled, torch.backends.opt_einsum.strategy),
        list(map(int, torch._C._get_sdp_priority_order())),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
        torch.backends.mkldnn.enabled,
    )


def _is_self_contained(module: GraphModule) -> bool:
    """False with a custom op or a constant, whose backward or values the key lacks."""
    for part in module.modules():
        if not isinstance(part, GraphModule):
            return False
        for node in part.graph.nodes:
            held = getattr(part, node.target, None) if node.op == "get_attr" else part
            if not isinstance(held, GraphModule):
                return False
            is_op = isinstance(node.target, (OpOverload, OpOverloadPacket))
            if is_op and str(node.target).partition(".")[0] not in _OWN_NAMESPACES:
                return False
    return True


def _has_plain_inputs(args: Sequence[object]) -> bool:
    """False for subclasses and for inputs that share memory, which the key misses."""
    tensors = [arg for arg in args if not isinstance(arg, (int, torch.SymInt))]
    if any(type(t) is not FakeTensor or t.layout != torch.strided for t in tensors):
        return False
    storages = {t.untyped_storage()._cdata for t in tensors}  # type: ignore[attr-defined]
    return len(storages) == len(tensors) and any(t.requires_grad for t in tensors)  # type: ignore[attr-defined]


def _has_plain_sizes() -> bool:
    """False with a symbolic float or a ``mark_dynamic`` range.

    An entry's guards leave out the first, and could narrow the second.
    """
    env: Any = getattr(detect_fake_mode(), "shape_env", None)
    if env is None:
        return False
    contexts = (tracked.symbolic_context for tracked in env.tracked_fakes or ())
    ranges = (r for c in contexts for r in getattr(c, "constraint_sizes", None) or ())
    return not (
        any(isinstance(r, StrictMinMaxConstraint) for r in ranges)
        or any(not symbol.is_integer for symbol in env.var_to_range)
    )


@functools.cache
def _leave_an_unsafe_folder() -> object:
    """Cache in a temporary folder if other users can write to the default one.

    The cache holds pickles and code. Returns the folder, which has to stay alive.
    """
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    if os.name != "posix" or (folder := cache_dir()) != default_cache_dir():
        return None
    found = os.stat(folder)
    if found.st_uid == os.getuid() and not found.st_mode & stat.S_IWOTH:
        return None
    warn_once(
        f"Other users can write to {folder}, so this run caches its compiles in a "
        "temporary folder. Set TORCHINDUCTOR_CACHE_DIR to one of your own."
    )
    own = tempfile.TemporaryDirectory(prefix="torchinductor-")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = own.name
    return own


def may_use_the_cache(module: object, fake_args: Sequence[object]) -> bool:
    """Whether caching is on, and the cache's key says all about this training graph."""
    _leave_an_unsafe_folder()
    dynamo, autograd = torch._dynamo.config, torch._dynamo.compiled_autograd
    return (
        config.enable_autograd_cache
        and not torch.compiler.config.force_disable_caches
        and config.activation_memory_report_dir is None  # a report needs the planner
        and torch.is_grad_enabled()
        and not (in_backward() or dynamo.compiled_autograd)
        and not (
            autograd.compiled_autograd_enabled or autograd.in_compiled_autograd_region
        )
        and not (config.bundled_autograd_cache or dynamo.caching_precompile)
        and _has_plain_inputs(fake_args)
        and _has_plain_sizes()
        and isinstance(module, GraphModule)
        and _is_self_contained(module)
    )


def _tidy(folder: str) -> None:
    """Remove damaged entries, and the oldest. An entry's name is its content's hash."""
    from torch._inductor.codecache import sha256_hash

    with contextlib.suppress(OSError):  # another rank may be doing the same
        files = sorted(Path(folder).glob("[!.]*"), key=os.path.getmtime, reverse=True)
        for number, file in enumerate(files):
            if number >= _MOST_ENTRIES or sha256_hash(file.read_bytes()) != file.name:
                file.unlink()


def suitable_entries(candidates: Iterable[Any], folder: str) -> Iterator[Any]:
    """Yield the ``candidates`` that suit the step. Each is (entry, its bytes, ...)."""
    from torch._inductor.codecache import sha256_hash

    if (request := current_request.get()) is None:
        yield from candidates
        return
    if not request.may_use_the_cache:  # a variable can force the cache on
        return
    _tidy(folder)
    found = []
    for candidate in candidates:
        entry, content, *_ = candidate
        record: Any = getattr(entry.runtime_metadata, "step_record", None)
        file = Path(folder, sha256_hash(content))
        if record and record.compile and record.environment == request.environment:
            with contextlib.suppress(OSError):  # ``_tidy`` has removed it
                found.append((file.stat().st_mtime_ns, record, candidate))
    # The newest first, which for a restart is the share that the last run ended with.
    for _, record, candidate in sorted(found, key=lambda row: row[0], reverse=True):
        if (controller := request.controller_for(record.facts.device)) is not None:
            graph = request.join(controller, record.facts)
            if suits(controller, graph, record.compile):
                request.offered = record
                make_loadable(candidate[0])
                yield candidate


def answer_from_the_cache(request: StepRequest) -> None:
    """Give a compile that came from the cache the answer that its entry has."""
    if (record := request.offered) is None or not (record.facts and record.compile):
        return
    if (controller := request.controller_for(record.facts.device)) is not None:
        graph = request.join(controller, record.facts)
        request.answer = controller, reuse(controller, graph, record.compile)
