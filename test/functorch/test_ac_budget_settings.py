# Owner(s): ["module: functorch"]
import math
import re

import torch
from torch._functorch import config, partitioners
from torch.testing._internal.common_utils import run_tests, TestCase


class TestBudgetSettings(TestCase):
    def compile(self, **settings):
        torch._dynamo.reset()
        w = torch.ones(4, 4, requires_grad=True)
        with config.patch(settings):
            fn = torch.compile(lambda w: (w @ w).sin().sum(), backend="aot_eager")
            fn(w).backward()
        return w.grad

    def error(self, **settings):
        with self.assertRaises(torch._dynamo.exc.BackendCompilerFailed) as caught:
            self.compile(**settings)
        return str(caught.exception.inner_exception)

    def listed_solvers(self):
        message = self.error(activation_memory_budget_solver="?")
        names = re.findall(r"'(\w+)'", message)
        self.assertIn("ilp", names)
        return names

    def test_misspelt_solver_at_every_budget(self):
        for budget in (0.0, 0.5, 1.0):
            message = self.error(
                activation_memory_budget=budget, activation_memory_budget_solver="gredy"
            )
            self.assertIn("config.activation_memory_budget_solver must be", message)
            self.assertIn("got 'gredy'. Did you mean 'greedy'?", message)
            self.assertIn("'dynamic_memory_budget_dp'", message)

    def test_every_listed_solver_runs(self):
        def gradient(fn):
            torch._dynamo.reset()
            torch.manual_seed(0)
            x, w = torch.randn(256, 8), (torch.randn(8, 8) / 3).requires_grad_()
            loss = fn(x, w)
            saved = getattr(loss.grad_fn, "saved_tensors", ())
            return sum(t.nbytes for t in saved), torch.autograd.grad(loss, w)

        def net(x, w):
            for _ in range(6):
                x = (x @ w).tanh()
            return x.square().mean()

        compiled = torch.compile(net, backend="aot_eager")
        default_bytes, want = gradient(compiled)
        for name in self.listed_solvers():
            with config.patch(
                activation_memory_budget=0.5, activation_memory_budget_solver=name
            ):
                saved_bytes, got = gradient(compiled)
            self.assertEqual(got, want)
            self.assertTrue(0 < saved_bytes < default_bytes, name)

    def test_misspelt_estimator(self):
        message = self.error(activation_memory_budget_runtime_estimator="FLOPS")
        custom = " or a CustomRuntimeEstimator"
        self.assertEqual(
            custom in message, hasattr(partitioners, "CustomRuntimeEstimator")
        )
        self.assertExpectedInline(
            message.replace(custom, ""),
            """torch._functorch.config.activation_memory_budget_runtime_estimator must be one of 'flops', 'profile', 'testing', got 'FLOPS'. Did you mean 'flops'?""",  # noqa: E501
        )

    def test_plain_function_as_the_estimator(self):
        message = self.error(activation_memory_budget_runtime_estimator=len)
        self.assertIn("activation_memory_budget_runtime_estimator must be", message)

    def test_profile_estimator_on_cpu(self):
        message = self.error(
            activation_memory_budget=0.5,
            activation_memory_budget_runtime_estimator="profile",
        )
        self.assertIn("this graph runs on the CPU. Use 'flops'", message)

    def test_budget_out_of_range(self):
        for budget in (math.nan, -0.1, None, "0.5"):
            message = self.error(activation_memory_budget=budget)
            self.assertIn("activation_memory_budget must be a number from 0", message)
            self.assertIn(repr(budget), message)

    def test_budget_that_looks_like_a_size(self):
        for budget in (6 * 2**30, 6e9, "6GB"):
            self.assertIn("not a size", self.error(activation_memory_budget=budget))


if __name__ == "__main__":
    run_tests()
