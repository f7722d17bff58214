"""The parts of ``knapsack_hirschberg``. Start reading at ``core``."""
