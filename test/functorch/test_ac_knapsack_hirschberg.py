# Owner(s): ["module: functorch"]
import itertools
import math
import random
from fractions import Fraction
from unittest import mock

import numpy as np
import torch
from ac_knapsack_utils import (
    brute_force,
    irreducible_instance,
    KnapsackTestCase,
    random_instance,
    tensor_peak,
    textbook_dp,
)
from torch._functorch import config, partitioners
from torch._functorch._activation_checkpointing import knapsack
from torch._functorch._activation_checkpointing.knapsack import (
    dp_knapsack,
    dp_knapsack_sliding_hirschberg as hirschberg,
)
from torch._functorch._activation_checkpointing.knapsack_hirschberg import (
    sliding_hirschberg,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.common_utils import run_tests


class TestThePapersMethod(KnapsackTestCase):
    solve = staticmethod(sliding_hirschberg)

    def instances(self, count, most_items):
        rng = random.Random(most_items)
        instances = (random_instance(rng, most_items) for _ in range(count))
        return [i for i in instances if sum(i[1]) < 2**63]  # beyond, sums are floats

    def test_against_brute_force(self):
        for instance in self.instances(300, 9):
            self.assertOptimal(instance, brute_force(*instance))

    def test_against_the_textbook_dp(self):
        for instance in self.instances(200, 60):
            self.assertOptimal(instance, textbook_dp(*instance))

    def test_memory_is_three_rows_for_any_number_of_items(self):
        for count in (20, 200):
            instance = irreducible_instance(count, 100_000)
            peak = tensor_peak(lambda i=instance: sliding_hirschberg(*i))
            self.assertTrue(16 * 100_000 < peak < 25 * 100_000, peak)
        with self.assertRaisesRegex(MemoryError, "memory_limit=2000000 bytes"):
            sliding_hirschberg(*instance, memory_limit=2_000_000)

    def test_ignores_tensor_modes_and_defaults(self):
        memory = torch.tensor([0.5, 0.25])
        self.addCleanup(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float16)
        for context in (FakeTensorMode(), torch.device("meta"), torch.inference_mode()):
            with context:
                self.assertExact(sliding_hirschberg([2, 2], [1e9, 1e9 + 1], 3), [1])
                self.assertExact(hirschberg(memory, [1, 2], 0.5)[1], [1])


class TestHirschberg(KnapsackTestCase):
    def test_agrees_with_the_other_dp_solvers(self):
        references = [dp_knapsack]
        if hasattr(knapsack, "_dp_knapsack_sliding_hirschberg_reference"):
            references.append(knapsack._dp_knapsack_sliding_hirschberg_reference)
        rng = random.Random(5)
        for _ in range(100):
            memory = [rng.uniform(0, 0.02) for _ in range(rng.randint(1, 30))]
            runtime = [rng.randint(1, 1000) for _ in memory]
            budget = rng.uniform(0, sum(memory))
            total, saved, recomputable = hirschberg(memory, runtime, budget)
            rest = [i for i in reversed(range(len(memory))) if i not in saved]
            self.assertExact(recomputable, rest)
            self.assertExact(total, sum(runtime[i] for i in saved))
            for reference in references:
                self.assertExact(total, reference(memory, runtime, budget)[0])

    def test_stays_within_the_budget(self):
        self.assertExact(hirschberg([1e-4, 1e-4], [1, 2], 1e-4), (2, [1], [0]))
        total, saved, _ = hirschberg([1e-4] * 1024, [1] * 1024, 0.0256)
        self.assertExact((total, saved), (256, list(range(256))))

    def test_small_runtimes_count_beside_large_ones(self):
        self.assertExact(hirschberg([0.1, 0.1], [1e12, 1], 1), (1e12 + 1, [0, 1], []))
        for large in (10**15, 10**18):
            got = hirschberg([0.5, 0.3, 0.3], [large, 1, 2], 0.8)
            self.assertExact(got, (large + 2, [0, 2], [1]))

    def test_huge_budgets_and_sizes(self):
        for budget in (1e9, 1e308, 10**400, math.inf):
            self.assertExact(hirschberg([0.1], [1], budget), (1, [0], []))
        self.assertExact(hirschberg([1e308, 0.1], [9, 1], 1), (1, [1], [0]))

    def test_free_and_useless_items(self):
        got = hirschberg([0, 0, 4e-5, 0.1, 0], [1e-30, 0, 2, 5, -1], 0)
        self.assertExact(got, (2, [0, 2], [4, 3, 1]))
        self.assertExact(hirschberg([], [], 0.5), (0, [], []))

    def test_ties(self):
        self.assertExact(hirschberg([0.5, 1.5, 2.0], [1, 2, 3], 2.0), (3, [0, 1], [2]))
        self.assertExact(hirschberg([1, 1, 1], [2, 2, 2], 2), (4, [0, 1], [2]))

    def test_any_sequence_of_numbers(self):
        for convert in (
            tuple,
            iter,
            np.array,
            torch.tensor,
            lambda x: list(np.array(x, dtype=np.float32)),
            lambda x: list(torch.tensor(x)),
            lambda x: list(map(Fraction, x)),
        ):
            got = hirschberg(convert([0.5, 0.25, 0.25]), convert([3, 2, 2]), 0.5)
            self.assertExact(got, (4, [1, 2], [0]))
        self.assertExact(hirschberg([0.5], [1], torch.tensor(0.5))[1], [0])

    def test_error_messages(self):
        messages = []
        for arguments in (
            ([0.4] * 3, [math.nan, 1, 1], 0.5),
            ([0.4] * 2, [1, -math.inf], 0.5),
            ([0.1, math.nan], [1, 1], 0.5),
            ([math.inf], [1], 0.5),
            ([0.1, -0.1], [1, 1], 0.5),
            ([0.1], [1, 2], 0.5),
            ([0.1], [1], math.nan),
            ([0.1], [1], -1),
        ):
            with self.assertRaises(ValueError) as caught:
                hirschberg(*arguments)
            messages.append(str(caught.exception))
        self.assertExpectedInline(
            "\n".join(messages),
            """\
runtime[0] must be finite, got nan
runtime[1] must be finite, got -inf
memory[1] must be finite and at least 0, got nan
memory[0] must be finite and at least 0, got inf
memory[1] must be finite and at least 0, got -0.1
memory and runtime must have the same length, got 1 and 2: runtime[1] is unpaired
max_memory must be at least 0, got nan
max_memory must be at least 0, got -1""",
        )
        with self.assertRaisesRegex(TypeError, r"memory\[0\] must be a real number"):
            hirschberg(["0.1"], [1], 0.5)

    def test_compile_reaches_the_solver_and_matches_eager(self):
        layers = [(torch.nn.Linear(16, 16), torch.nn.Tanh()) for _ in range(6)]
        model, x = torch.nn.Sequential(*itertools.chain(*layers)), torch.randn(256, 16)
        want = torch.autograd.grad(model(x).sum(), model.parameters())
        name = "dp_knapsack_sliding_hirschberg"
        with (
            config.patch(
                activation_memory_budget=0.4,
                activation_memory_budget_solver=name,
                enable_autograd_cache=False,
            ),
            mock.patch.object(partitioners, name, wraps=hirschberg) as solver,
        ):
            loss = torch.compile(lambda x: model(x).sum(), backend="aot_eager")(x)
        solver.assert_called_once()
        self.assertIs(getattr(partitioners, name), hirschberg)
        self.assertEqual(torch.autograd.grad(loss, model.parameters()), want)


if __name__ == "__main__":
    run_tests()
