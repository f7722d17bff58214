import torch_knapsack


# Every test imports the patched torch, whatever is installed.
torch_knapsack.activate()
