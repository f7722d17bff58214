# Owner(s): ["module: functorch"]
import torch
import torch.nn.functional as F
from ac_budget_utils import assert_same_step, mlp, mlp_inputs, train_step
from torch.testing._internal.common_utils import run_tests, TestCase


@torch.library.custom_op(
    "ac_budget::mask", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def opaque_mask(like: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(like)


opaque_mask.register_fake(torch.empty_like)


class TestBudgetAccounting(TestCase):
    def check(self, net, inputs, budgets):
        default = train_step(net, inputs, "aot_eager")
        for budget in budgets:
            # greedy has no grid, so any excess is the partitioner's own.
            got = train_step(net, inputs, "aot_eager", budget, "greedy")
            assert_same_step(got, default)
            self.assertLessEqual(got.extra_bytes(), budget * default.extra_bytes())

    def test_generator_states_count(self):
        self.check(mlp(F.dropout), mlp_inputs(layers=6), (0.15, 0.2, 0.3, 0.4, 0.6))

    def test_results_that_must_be_saved_count(self):
        def net(x, *weights):
            return mlp()(x, *weights) + ((x @ weights[0]) * opaque_mask(x)).sum()

        self.check(net, mlp_inputs(layers=8), (0.2, 0.35, 0.5))

    def test_the_last_min_cut_does_not_trade_up(self):
        def net(x, *weights):
            for weight in weights:
                # The matmul is far from the backward, so the min-cut would rather
                # save the float64 at the end of the chain.
                x = (x @ weight).double()
                for _ in range(24):
                    x = x + 0.01
                x = x.sin().float()
            return x.sum()

        self.check(net, mlp_inputs(layers=6), (0.2, 0.3))


if __name__ == "__main__":
    run_tests()
