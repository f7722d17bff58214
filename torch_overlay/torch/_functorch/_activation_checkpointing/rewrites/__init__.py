"""Rewrites that the planner may apply to a graph, beside choosing what to save."""

from torch._functorch import config

from .base import Rewrite
from .slicing.variants import sliced_variants


_REWRITES: dict[str, Rewrite] = {
    "activation_memory_slicing": sliced_variants,
    # By the setting that turns each on. The planner tries them in this order.
}


def enabled_rewrites() -> list[Rewrite]:
    for name in _REWRITES:
        if not isinstance(value := getattr(config, name), bool):
            raise RuntimeError(
                f"torch._functorch.config.{name} must be True or False, got {value!r}."
            )
    return [rewrite for name, rewrite in _REWRITES.items() if getattr(config, name)]
