"""Deliver the torch-knapsack patch series to a PyTorch install or checkout."""

from .errors import KnapsackError
from .launch import activate


__all__ = ["KnapsackError", "activate"]
