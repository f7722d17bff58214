"""Keep Inductor's benchmarks from passing a memory limit, or waiting for other ranks.

A benchmark allocates an op's operands at full size, beside whatever is already held.
"""

import contextlib
import logging
from collections.abc import Iterator

import torch
from torch._functorch import config
from torch._inductor import config as inductor_config, config_comms
from torch._logging import warning_once


log = logging.getLogger(__name__)

_AUTOTUNING = "max_autotune max_autotune_gemm benchmark_fusion benchmark_combo_kernel"
# With these, lowering a graph runs collectives.
_ACROSS_RANKS = """distributed_max_autotune_gemm
    aten_distributed_optimizations.enable_overlap_scheduling
    aten_distributed_optimizations.spmd_check
    runtime_estimations_align_across_all_distributed_ranks
    runtime_estimations_use_nccl_lib_estimations"""
# The user's own passes may too, as those do that schedule FSDP's overlap.
_CUSTOM_PASSES = """post_grad_custom_pre_pass post_grad_custom_post_pass
    _pre_fusion_custom_pass _post_fusion_custom_pass"""


def has_limit() -> bool:
    names = "activation_memory_peak_limit", "step_memory_limit"
    return any(getattr(config, name, None) is not None for name in names)


def should_pad_untimed(graph: torch.fx.Graph, dtype: torch.dtype, *sizes: int) -> bool:
    """Whether to pad a compute-bound matmul, given the ``sizes`` that are misaligned.

    Padding gains most in 16 bits. Only a weight's sizes, such as a vocabulary, are
    padded: a batch's tokens could not be sliced by sequence once they were.
    """
    inputs = (node.meta.get("val") for node in graph.find_nodes(op="placeholder"))
    matrices = (
        x
        for x in inputs
        if torch.is_tensor(x) and x.dim() == 2 and x.is_floating_point()
    )
    known = {size for x in matrices for size in x.shape if isinstance(size, int)}
    return dtype.itemsize == 2 and known.issuperset(sizes)


@contextlib.contextmanager
def _turned_off(names: str, off: bool | None = False) -> Iterator[list[str]]:
    """Turn those options of Inductor's off, and yield the ones that were on."""
    found = []
    with contextlib.ExitStack() as stack:
        for module in (inductor_config, config_comms):
            on = [name for name in names.split() if getattr(module, name, None)]
            stack.enter_context(module.patch(dict.fromkeys(on, off)))
            found += on
        yield found


@contextlib.contextmanager
def without_autotuning() -> Iterator[None]:
    with _turned_off(_AUTOTUNING) as names:
        if names:
            warning_once(
                log,
                f"Inductor's {names[0]} is turned off under a memory limit, since its "
                "benchmarks allocate copies of each op's operands.",
            )
        yield


@contextlib.contextmanager
def without_collectives() -> Iterator[None]:
    """Turn off the passes with collectives, since ranks differ in their trials."""
    with _turned_off(_ACROSS_RANKS), _turned_off(_CUSTOM_PASSES, None):
        yield
