# Owner(s): ["module: functorch"]
import math

import torch
from ac_budget_utils import assert_same_step, mlp, mlp_inputs, train_step, UNSLICED
from torch._functorch import config, partitioners
from torch._functorch._activation_checkpointing.settings import SOLVERS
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

    def test_misspelt_solver_at_every_budget(self):
        for budget in (0.0, 0.5, 1.0):
            message = self.error(
                activation_memory_budget=budget, activation_memory_budget_solver="gredy"
            )
            self.assertIn("config.activation_memory_budget_solver must be", message)
            self.assertIn("got 'gredy'. Did you mean 'greedy'?", message)
            for name in SOLVERS:
                self.assertIn(repr(name), message)

    def test_every_listed_solver_runs(self):
        net, inputs = mlp(), mlp_inputs(layers=6)
        want = train_step(net, inputs, "aot_eager")
        for name in SOLVERS:
            # Every solver saves the inputs. A sliced plan might save gradients instead.
            with config.patch(UNSLICED):
                got = train_step(net, inputs, "aot_eager", 0.5, name)
            assert_same_step(got, want)
            self.assertTrue(0 < got.extra_bytes() < want.extra_bytes(), name)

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
