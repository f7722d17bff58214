# Owner(s): ["module: functorch"]
import importlib.util
import unittest

import torch
from torch._functorch import config
from torch._functorch._activation_checkpointing.knapsack import (
    greedy_knapsack,
    ilp_knapsack,
)
from torch.testing._internal.common_utils import run_tests, TestCase


class TestGreedy(TestCase):
    def test_empty_tensor_is_free(self):
        self.assertEqual(greedy_knapsack([0], [1], 0.5), (1.0, [0], []))
        self.assertEqual(greedy_knapsack([0.6, 0.0], [9, 1], 0.5), (1.0, [1], [0]))

    @config.patch(
        activation_memory_budget=0.3, activation_memory_budget_solver="greedy"
    )
    def test_expert_without_tokens(self):
        def net(x, w):
            for _ in range(3):
                x = (x @ w).sin()
            return x.sum() + (x[:0].cos() @ w).sin().sum()

        x, w = torch.randn(32, 32), (torch.randn(32, 32) / 5).requires_grad_()
        for backend in ("aot_eager", "inductor"):
            torch._dynamo.reset()
            got = torch.autograd.grad(torch.compile(net, backend=backend)(x, w), w)
            want = torch.autograd.grad(net(x, w), w)
            self.assertEqual(got, want, atol=1e-4, rtol=1e-4)


@unittest.skipUnless(importlib.util.find_spec("scipy"), "needs SciPy")
class TestIlp(TestCase):
    def test_saves_what_it_reports(self):
        total, saved, recomputable = ilp_knapsack(
            [0.44, 0.55, 0.05, 0.02, 0.23], [18, 5, 13, 7, 12], 0.5
        )
        self.assertAlmostEqual(total, 32)
        self.assertEqual((saved, recomputable), ([2, 3, 4], [0, 1]))

    def test_no_items(self):
        self.assertEqual(ilp_knapsack([], [], 0.5), (0.0, [], []))


if __name__ == "__main__":
    run_tests()
