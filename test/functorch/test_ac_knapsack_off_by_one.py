# Owner(s): ["module: functorch"]
from torch._functorch._activation_checkpointing import knapsack
from torch.testing._internal.common_utils import run_tests, TestCase


# The next patch puts another solver under the public name, and keeps this one.
NAMES = "_dp_knapsack_sliding_hirschberg_reference", "dp_knapsack_sliding_hirschberg"
solve = next(getattr(knapsack, name) for name in NAMES if hasattr(knapsack, name))


class TestHirschbergBudget(TestCase):
    def test_no_split_hands_out_more_than_it_has(self):
        total, saved, _ = solve([1e-4] * 1024, [1] * 1024, 0.0256)
        self.assertEqual((total, len(saved)), (256, 256))


if __name__ == "__main__":
    run_tests()
