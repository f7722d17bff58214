"""Rewrites that the planner may apply to a graph, beside choosing what to save."""

from .base import Rewrite
from .slicing.variants import sliced_variants


REWRITES: list[Rewrite] = [
    sliced_variants,
    # The planner tries their variants in this order.
]
