# Owner(s): ["module: functorch"]
import random
from unittest import mock

from ac_budget_utils import assert_same_step, BACKENDS, mlp, mlp_inputs, train_step
from torch._functorch._activation_checkpointing import knapsack_exact
from torch.testing._internal.common_utils import run_tests, TestCase


def exact(sizes, runtimes, budget, whole):
    return knapsack_exact.exact_knapsack(sizes, runtimes, budget, whole)


class TestExactSolver(TestCase):
    def test_has_none_of_the_grids_faults(self):
        self.assertEqual(exact([4], [1], 0.0, 100_000), (0.0, [], [0]))
        self.assertEqual(exact([14, 14], [1, 1], 2e-4, 100_000), (1.0, [0], [1]))
        self.assertEqual(exact([16, 16], [1, 1], 3.2e-4, 100_000), (2.0, [0, 1], []))

    def test_fits_to_the_byte(self):
        whole = 10**12
        self.assertEqual(exact([3 * whole // 10], [1], 0.3, whole)[1], [0])
        self.assertEqual(exact([3 * whole // 10 + 1], [1], 0.3, whole)[1], [])

    def test_only_empty_tensors(self):
        self.assertEqual(exact([0, 0], [1, 1], 0.5, 100), (2.0, [0, 1], []))

    def test_falls_back_to_a_grid_that_rounds_up(self):
        rng = random.Random(0)
        sizes = [rng.randrange(10**9, 2 * 10**9) for _ in range(60)]
        whole = 2 * (sum(sizes) // 2)
        with (
            mock.patch.object(knapsack_exact, "COMPILE_MEMORY_LIMIT", 2**16),
            self.assertLogs(knapsack_exact.log, "WARNING") as logs,
        ):
            total, saved, _ = exact(sizes, sizes, 0.5, whole)
        self.assertIn("rounded up", logs.output[0])
        self.assertEqual(total, float(sum(sizes[i] for i in saved)), atol=0, rtol=0)
        self.assertTrue(0.499 * whole < total <= whole // 2)

    def test_falls_back_when_its_work_is_spent(self):
        rng = random.Random(0)
        runtimes = [rng.randint(1, 760_000) for _ in range(2000)]
        sizes = [runtime + 76_000 for runtime in runtimes]
        with (
            mock.patch.object(knapsack_exact, "COMPILE_WORK_LIMIT", 2**24),
            self.assertLogs(knapsack_exact.log, "WARNING") as logs,
        ):
            total, saved, _ = exact(sizes, runtimes, 0.5, 760_000_000)
        self.assertIn("too much time", logs.output[0])
        self.assertLessEqual(sum(sizes[i] for i in saved), 380_000_000)
        # No item is worth more per byte than the largest.
        self.assertGreater(total, 0.98 * 380_000_000 * max(runtimes) / max(sizes))

    def test_compile(self):
        net, inputs = mlp(), mlp_inputs(layers=6)
        want = train_step(net, inputs, None)
        for backend in BACKENDS:
            default = train_step(net, inputs, backend).extra_bytes()
            with mock.patch.object(
                knapsack_exact, "solve_in_bytes", wraps=knapsack_exact.solve_in_bytes
            ) as solver:
                got = train_step(net, inputs, backend, 0.5, "exact")
            sizes, _, capacity = solver.call_args.args
            self.assertEqual((set(sizes), capacity), ({256 * 32 * 4}, default // 2))
            self.assertLessEqual(got.extra_bytes(), capacity)
            assert_same_step(got, want)


if __name__ == "__main__":
    run_tests()
