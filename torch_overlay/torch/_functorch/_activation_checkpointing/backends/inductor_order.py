"""Keep Inductor's fusions from undoing the order that a plan was made for."""

from typing import Any

import torch
from torch._inductor.virtualized import V

from ..settings import Settings


def _pulls_extern_kernel_ahead(scheduler: Any, a: Any, b: Any) -> bool:
    first, second = sorted((a, b), key=lambda node: node.min_order)
    needed = map(scheduler.name_to_node.get, second.ancestors - first.ancestors)
    return any(
        node is not None and node.is_extern() and node.min_order > first.min_order
        for node in needed
    )


class _OrderKeepingChoices:
    """Inductor's choices, less the fusions that would pull a matmul ahead.

    Two layers' recomputation often reads one tensor, such as a rotary table. Fusing
    those two kernels drags the second layer's matmuls ahead of the first layer's
    backward, and then both layers are alive at once.
    """

    def __init__(self, choices: Any) -> None:
        self._choices = choices

    def __getattr__(self, name: str) -> Any:
        return getattr(self._choices, name)

    def can_fuse_horizontal(self, scheduler: Any, a: Any, b: Any, *args: Any) -> bool:
        allowed = self._choices.can_fuse_horizontal(scheduler, a, b, *args)
        return allowed and not _pulls_extern_kernel_ahead(scheduler, a, b)

    def can_fuse_vertical(self, scheduler: Any, a: Any, b: Any, *args: Any) -> bool:
        allowed = self._choices.can_fuse_vertical(scheduler, a, b, *args)
        return allowed and not _pulls_extern_kernel_ahead(scheduler, a, b)


def keeping_planned_order(bw_compiler: Any) -> Any:
    """``bw_compiler``, made to keep to the plan's order if the peak planner is on."""
    if bw_compiler is None or not Settings.read().plans_for_peak:
        return bw_compiler

    def compile_backward(*args: Any, **kwargs: Any) -> Any:
        # Other choices give other code, so they must not share a cache entry.
        tag = f"{torch.compiler.config.cache_key_tag} in planned order"
        with (
            torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
            V.set_choices_handler(_OrderKeepingChoices(V.choices)),
        ):
            return bw_compiler(*args, **kwargs)

    return compile_backward
