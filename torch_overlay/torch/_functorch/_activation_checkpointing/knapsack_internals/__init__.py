"""Support for the solver in ``knapsack_hirschberg``."""
