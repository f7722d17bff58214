# Owner(s): ["module: functorch"]
import contextlib
import itertools
import math
import random
import tracemalloc
from fractions import Fraction
from unittest import mock

import numpy as np
import torch
from ac_budget_utils import measured_peak
from torch._functorch import config, partitioners
from torch._functorch._activation_checkpointing import knapsack
from torch._functorch._activation_checkpointing.knapsack import (
    dp_knapsack,
    dp_knapsack_sliding_hirschberg as hirschberg,
    solve_knapsack,
)
from torch._functorch._activation_checkpointing.knapsack_internals import (
    bits,
    core,
    rows,
    short_row,
    split,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.common_utils import run_tests, TestCase


VALUE_KINDS = {
    "uncorrelated": lambda rng, w, top: rng.randint(-1, top),
    "weakly correlated": lambda rng, w, top: w + rng.randint(-2, 2),
    "strongly correlated": lambda rng, w, top: w + top // 5,
    "inversely correlated": lambda rng, w, top: max(w - top // 5, 1),
    "subset sum": lambda rng, w, top: w,
    "one rate and noise": lambda rng, w, top: w * 4096 + rng.randint(-top, top) * top,
    "flops beside ones": lambda rng, w, top: rng.choice([1, w * 10**12, w * 10**13]),
    "few rates beside ones": lambda rng, w, top: rng.choice([1, 1, w * 512, w * 1408]),
    "beyond int64": lambda rng, w, top: w * 10**20 + rng.randint(0, 5),
}


def random_instance(rng, most_items):
    top, kind = rng.choice([5, 20, 100]), rng.choice(list(VALUE_KINDS.values()))
    weights = [rng.randint(0, top) for _ in range(rng.randint(0, most_items))]
    items = [(w, kind(rng, w, top)) for w in weights]
    if rng.random() < 0.4:  # a few kinds of item, repeated like layers
        items = [rng.choice(items[:4]) for _ in items]
    weights, values = [w for w, _ in items], [v for _, v in items]
    return weights, values, rng.randint(0, sum(weights))


def irreducible_instance(count, capacity):
    """No subset fills the capacity, so no bound is met and no item is fixed."""
    rng = random.Random(count)
    weights = [3 * w for w in rng.sample(range(1, 4 * capacity // 3 // count), count)]
    weights[0] += 1
    values = [4096 * w + rng.randint(0, 1) for w in weights]  # not quite a subset sum
    return weights, values, capacity // 3 * 3 + 2


def brute_force(weights, values, capacity):
    return max(
        sum(itertools.compress(values, mask))
        for mask in itertools.product((0, 1), repeat=len(weights))
        if sum(itertools.compress(weights, mask)) <= capacity
    )


def textbook_dp(weights, values, capacity):
    row = [0] * (capacity + 1)
    for weight, value in zip(weights, values):
        row[weight:] = [max(a, b + value) for a, b in zip(row[weight:], row)]
    return row[-1]


@contextlib.contextmanager
def random_thresholds(rng):
    """Send small inputs down the paths that only large ones would reach."""
    with (
        mock.patch.multiple(
            core,
            _TABLE_BYTES=rng.choice([0, 500, 2**21]),
            _FIRST_CORES=rng.choice([((28, 1), (32, 4)), ((2, 1), (4, 4), (6, 6))]),
            _LONG_LIST=rng.choice([1, 1024]),
            _MANY_PIECES=rng.choice([1, 64]),
            _BITS_PER_CELL=rng.choice([0, 16]),
        ),
        mock.patch.object(split, "_LOOKUPS", rng.choice([7, 2**15])),
        mock.patch.object(bits, "_BLOCKS", rng.choice([2, 3, 16])),
        mock.patch.multiple(
            short_row,
            _LONGEST=rng.choice([0, 2, 8, 400]),
            _MANY_COPIES=rng.choice([0, 16]),
        ),
        mock.patch.object(core._Core, "work", lambda core: 99 ** len(core.pieces)),
        mock.patch.multiple(
            rows,
            _SPARSE_STEP_CELLS=rng.choice([0, 2**16]),
            _CELLS_PER_BREAKPOINT=rng.choice([0, 3, 48]),
            _CHUNK_BYTES=rng.choice([17, 2**16]),
            _LIST_BREAKPOINTS=rng.choice([0, 0, 3, 64]),
            _FEW_BREAKPOINTS=rng.choice([0, 256]),
            _TRIM_BLOCKS=rng.choice([3, 256]),
        ),
    ):
        yield


class KnapsackTestCase(TestCase):
    def assertExact(self, got, want, msg=None):
        """assertEqual would allow a tolerance."""
        self.assertTrue(got == want, f"{got} != {want}: {msg}")

    def assertOptimal(self, instance, optimum):
        weights, values, capacity = instance
        saved = solve_knapsack(*instance)
        self.assertExact(saved, sorted(set(saved)), instance)
        self.assertLessEqual(sum(weights[i] for i in saved), capacity, instance)
        self.assertExact(sum(values[i] for i in saved), optimum, instance)
        passed_over = set()
        for index, item in enumerate(zip(weights, values)):
            if index in saved:
                self.assertTrue(item[1] > 0 and item not in passed_over, instance)
            else:
                passed_over.add(item)


class TestSolveKnapsack(KnapsackTestCase):
    def test_against_brute_force(self):
        rng = random.Random(0)
        for _ in range(300):
            instance = random_instance(rng, 9)
            self.assertOptimal(instance, brute_force(*instance))

    def test_every_path_against_the_textbook_dp(self):
        rng = random.Random(1)
        for _ in range(1500):
            instance = random_instance(rng, 60)
            with random_thresholds(rng):
                self.assertOptimal(instance, textbook_dp(*instance))

    def test_float_values(self):
        rng = random.Random(2)
        for _ in range(200):
            weights, values, capacity = random_instance(rng, 30)
            scale = 10.0 ** rng.randint(-200, 200)
            values = [value * scale * rng.uniform(0.99, 1.01) for value in values]
            with random_thresholds(rng):
                saved = solve_knapsack(weights, values, capacity)
            got = sum(values[i] for i in saved)
            want = textbook_dp(weights, values, capacity)
            self.assertTrue(math.isclose(got, want, rel_tol=1e-14), (got, want))

    def test_weights_beyond_int64(self):
        rng = random.Random(3)
        weights = [rng.randrange(2**70) for _ in range(14)]
        instance = weights, weights, sum(weights) // 2
        with mock.patch.object(short_row, "_LONGEST", 0):
            self.assertOptimal(instance, brute_force(*instance))

    def test_wide_capacity_is_filled_exactly(self):
        rng = random.Random(4)
        weights = [rng.randint(1, 760_000) for _ in range(2000)]
        self.assertOptimal((weights, weights, 380_000_000), 380_000_000)

    def test_memory_does_not_grow_with_the_number_of_items(self):
        def solve(weights, values, capacity):
            # A unit of weight is worth more than all the noise in the values.
            saved = solve_knapsack(weights, values, capacity)
            self.assertExact(sum(weights[i] for i in saved), capacity - 1)

        capacity, peaks = 1_000_000, []
        for count in (100, 400):
            instance = irreducible_instance(count, capacity)
            peaks.append(measured_peak(lambda i=instance: solve(*i)))
        self.assertGreater(min(peaks), capacity)  # the rows were really built
        self.assertLess(max(peaks), 24 * capacity)
        self.assertLess(peaks[1], 1.5 * peaks[0])

    def test_a_subset_sum_takes_no_more_memory_than_it_reserves(self):
        for count in (30, 400):
            weights, _, capacity = irreducible_instance(count, 1_000_000)
            tracemalloc.start()
            self.addCleanup(tracemalloc.stop)
            saved = bits.solve_subset_sum(weights, capacity)
            _, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            self.assertExact(sum(weights[i] for i in saved), capacity - 1)
            self.assertLess(peak, bits.subset_sum_bytes(weights, capacity))

    def test_more_threads_change_neither_the_answer_nor_the_limit(self):
        for count in (50, 60, 70):
            instance, answers = irreducible_instance(count, 1_000_000), []
            for threads in (1, 16):
                with mock.patch.object(torch, "get_num_threads", lambda n=threads: n):
                    peak = measured_peak(
                        lambda i=instance, found=answers: found.append(
                            solve_knapsack(*i, memory_limit=2**22)
                        )
                    )
                self.assertLess(peak, 2**22)
            self.assertExact(*answers)

    def test_memory_limit_is_never_passed(self):
        instance = irreducible_instance(100, 10**8)

        def solve():
            with self.assertRaisesRegex(MemoryError, "memory_limit=2000000 bytes"):
                solve_knapsack(*instance, memory_limit=2_000_000)

        self.assertLess(measured_peak(solve), 2_000_000)
        weights, _, capacity = irreducible_instance(100, 10**7)
        with self.assertRaises(MemoryError):
            solve_knapsack(weights, weights, capacity, memory_limit=2_000_000)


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

    def test_ignores_tensor_modes_and_defaults(self):
        instances = [irreducible_instance(40, c) for c in (10**4, 10**6)]
        want = [solve_knapsack(*instance) for instance in instances]
        memory = torch.tensor([0.5, 0.25])
        self.addCleanup(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float16)
        for context in (FakeTensorMode(), torch.device("meta"), torch.inference_mode()):
            with context:
                self.assertExact([solve_knapsack(*i) for i in instances], want)
                self.assertExact(hirschberg(memory, [1, 2], 0.5)[1], [1])

    def test_error_messages(self):
        messages = []
        for solver, *arguments in (
            (hirschberg, [0.4] * 3, [math.nan, 1, 1], 0.5),
            (hirschberg, [0.4] * 2, [1, -math.inf], 0.5),
            (hirschberg, [0.1, math.nan], [1, 1], 0.5),
            (hirschberg, [math.inf], [1], 0.5),
            (hirschberg, [0.1, -0.1], [1, 1], 0.5),
            (hirschberg, [0.1], [1, 2], 0.5),
            (hirschberg, [0.1], [1], math.nan),
            (hirschberg, [0.1], [1], -1),
            (solve_knapsack, [1, 1.5], [1, 1], 2),
        ):
            with self.assertRaises(ValueError) as caught:
                solver(*arguments)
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
max_memory must be at least 0, got -1
weights[1] must be a whole number, got 1.5""",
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
