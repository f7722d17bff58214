"""The parts that surround the method in ``knapsack_hirschberg``."""
