# Owner(s): ["module: functorch"]
from unittest import mock

import torch
from ac_budget_utils import assert_same_step, measured_peak, train_step
from torch._functorch._activation_checkpointing import knapsack_ties
from torch.testing._internal.common_utils import run_tests, TestCase


SOLVER = "dp_knapsack_sliding_hirschberg"


def residual_net(x, *weights):
    """Each block has a wide matmul and two narrow ones, of equal FLOPs per byte."""
    for up, down, out in zip(weights[::3], weights[1::3], weights[2::3]):
        x = x + torch.tanh(torch.tanh(x @ up) @ down) @ out
    return x.square().mean()


def residual_inputs():
    generator = torch.Generator().manual_seed(0)
    shapes = [(8, 32), (32, 8), (8, 8)] * 4
    weights = [torch.randn(shape, generator=generator) / 4 for shape in shapes]
    x = torch.randn(1024, 8, generator=generator)
    return [x, *(weight.requires_grad_() for weight in weights)]


class TestTies(TestCase):
    def step(self, solver):
        step = train_step(residual_net, residual_inputs(), "aot_eager", 0.4, solver)
        return step, measured_peak(step.run)

    def test_the_same_value_at_a_lower_peak_than_dp(self):
        with mock.patch.object(
            knapsack_ties, "break_ties", wraps=knapsack_ties.break_ties
        ) as spy:
            (ours, our_peak), (dp, dp_peak) = self.step(SOLVER), self.step("dp")
        self.assertLess(our_peak, 0.9 * dp_peak)
        assert_same_step(ours, dp)

        *_, (memory, runtimes, budget), first = spy.call_args.args
        total, saved, others = knapsack_ties.break_ties(*spy.call_args.args)
        self.assertEqual(total, sum(runtimes[i] for i in first), atol=0, rtol=0)
        self.assertLessEqual(sum(memory[i] for i in saved), budget)
        self.assertEqual(sorted(saved + others), list(range(len(memory))))

        # An answer of less value is refused, however low its peak.
        with (
            mock.patch.object(knapsack_ties, "sliding_hirschberg", return_value=[]),
            mock.patch.object(knapsack_ties, "_backward_peak", lambda *a: len(a[2])),
        ):
            self.assertEqual(knapsack_ties.break_ties(*spy.call_args.args)[1], first)


if __name__ == "__main__":
    run_tests()
