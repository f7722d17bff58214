import pytest

import make_patches
import torch_knapsack


# The tests run what the mail patches hold, which must be what the sources say.
if make_patches.main(["--check"]):
    pytest.exit("the mail patches are stale: run `make patches`", returncode=1)

# Every test imports the patched torch, whatever is installed.
torch_knapsack.activate()
