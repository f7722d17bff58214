"""Use the AOTAutograd cache under a step limit.

One graph has an entry for each plan that it was compiled with, all under the same key.
Each entry carries its ``CompileRecord``, and only those that suit the step are offered
to the cache. The cache then checks their guards, as ever.
"""

import contextlib
import os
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
from ..units.compiled.request import CompileRecord, current_request, StepRequest
from ..units.compiled.reuse import reuse, suits
from .dynamo import in_compiled_autograd
from .eager_code import make_loadable
from .restart import caches_are_on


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
        list(map(int, torch._C._get_sdp_priority_order())),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
        torch.backends.mkldnn.enabled,
    )


def _is_self_contained(module: GraphModule) -> bool:
    """The key has neither a custom op's backward formula, nor a constant's values."""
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
    """The key has neither a subclass's code, nor which inputs share their memory."""
    tensors = [arg for arg in args if not isinstance(arg, (int, torch.SymInt))]
    if any(type(t) is not FakeTensor or t.layout != torch.strided for t in tensors):
        return False
    storages = {t.untyped_storage()._cdata for t in tensors}  # type: ignore[attr-defined]
    return len(storages) == len(tensors) and any(t.requires_grad for t in tensors)  # type: ignore[attr-defined]


def _has_plain_sizes() -> bool:
    """An entry's guards leave out floats, and could narrow a ``mark_dynamic`` range."""
    env: Any = getattr(detect_fake_mode(), "shape_env", None)
    if env is None:
        return False
    contexts = (tracked.symbolic_context for tracked in env.tracked_fakes or ())
    ranges = (r for c in contexts for r in getattr(c, "constraint_sizes", None) or ())
    return not (
        any(isinstance(r, StrictMinMaxConstraint) for r in ranges)
        or any(not symbol.is_integer for symbol in env.var_to_range)
    )


def is_plain(fake_args: Sequence[object]) -> bool:
    """Whether it is a graph with a backward, whose compile can be used again."""
    dynamo = torch._dynamo.config
    return (
        torch.is_grad_enabled()
        and not (in_backward() or in_compiled_autograd() or dynamo.compiled_autograd)
        and not (config.bundled_autograd_cache or dynamo.caching_precompile)
        and _has_plain_inputs(fake_args)
        and _has_plain_sizes()
    )


def may_use_the_cache(module: object) -> bool:
    """For a graph that ``is_plain``."""
    is_graph = isinstance(module, GraphModule)
    return caches_are_on() and is_graph and _is_self_contained(module)  # type: ignore[arg-type]


def start_record(request: StepRequest, metadata: Any) -> None:
    """The graph has been traced. The cache will pickle ``metadata`` with its code."""
    request.offered = None
    if request.may_use_the_cache:
        request.record = metadata.step_record = CompileRecord(request.environment)


def _tidy(folder: str) -> None:
    """Remove damaged entries, and the oldest. An entry's name is its content's hash."""
    from torch._inductor.codecache import sha256_hash

    with contextlib.suppress(OSError):  # another rank may be doing the same
        files = sorted(Path(folder).glob("[!.]*"), key=os.path.getmtime, reverse=True)
        for number, file in enumerate(files):
            if number >= _MOST_ENTRIES or sha256_hash(file.read_bytes()) != file.name:
                file.unlink()


def suitable_entries(candidates: Iterable[Any], folder: str) -> Iterator[Any]:
    """Each of the cache's ``candidates`` starts with an entry, and then its bytes."""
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
        is_whole = Path(folder, sha256_hash(content)).exists()
        is_ours = record and record.environment == request.environment
        if is_whole and is_ours and record.compile is not None:
            found.append((record, candidate))
    for record, candidate in sorted(found, key=lambda pair: pair[0].compile.plan.time):
        if (controller := request.controller_for(record.facts.device)) is not None:
            graph = request.join(controller, record.facts)
            # Until a backward has run, it is not known whether the graph is retained.
            donates = candidate[0].runtime_metadata.bw_donated_idxs
            if donates and not controller.plans.history.steps:
                continue
            if suits(controller, graph, record.compile):
                request.offered = record
                make_loadable(candidate[0])
                yield candidate


def answer_from_the_cache(request: StepRequest) -> None:
    """If the graph was not traced, its code is from the entry that was offered last."""
    if (record := request.offered) is None or not (record.facts and record.compile):
        return
    if (controller := request.controller_for(record.facts.device)) is not None:
        graph = request.join(controller, record.facts)
        request.answer = controller, reuse(controller, graph, record.compile)
