# Owner(s): ["module: functorch"]
import contextlib
import math
import random
import tracemalloc
from unittest import mock

import torch
from ac_knapsack_utils import (
    brute_force,
    irreducible_instance,
    KnapsackTestCase,
    random_instance,
    tensor_peak,
    textbook_dp,
)
from torch._functorch._activation_checkpointing.knapsack import solve_knapsack
from torch._functorch._activation_checkpointing.knapsack_internals import (
    bits,
    branching,
    core,
    rows,
    short_row,
    split,
)
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.common_utils import run_tests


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
        mock.patch.object(branching, "_MOST_BRANCHES", rng.choice([0, 0, 3, 800])),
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


class TestSolveKnapsack(KnapsackTestCase):
    solve = staticmethod(solve_knapsack)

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

    def test_repeated_layers_need_no_row(self):
        # Kinds of almost the same efficiency, as when a grid rounds matmuls' sizes,
        # and one huge item like the logits.
        rng = random.Random(5)
        for _ in range(30):
            sizes = [rng.uniform(4, 80) for _ in range(3)]
            sizes = [*sizes * 8, rng.uniform(200, 800)]
            items = [(round(size), round(size * 10**6)) for size in sizes]
            weights, values = map(list, zip(*items))
            instance = weights, values, rng.randint(0, sum(weights))
            with mock.patch.object(core, "search_short_row", side_effect=RuntimeError):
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
            peaks.append(tensor_peak(lambda i=instance: solve(*i)))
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
                    peak = tensor_peak(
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

        self.assertLess(tensor_peak(solve), 2_000_000)
        weights, _, capacity = irreducible_instance(100, 10**7)
        with self.assertRaises(MemoryError):
            solve_knapsack(weights, weights, capacity, memory_limit=2_000_000)

    def test_ignores_tensor_modes_and_defaults(self):
        instances = [irreducible_instance(40, c) for c in (10**4, 10**6)]
        want = [solve_knapsack(*instance) for instance in instances]
        self.addCleanup(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float16)
        for context in (FakeTensorMode(), torch.device("meta"), torch.inference_mode()):
            with context:
                self.assertExact([solve_knapsack(*i) for i in instances], want)

    def test_weights_must_be_whole(self):
        with self.assertRaisesRegex(ValueError, r"weights\[1\] must be a whole number"):
            solve_knapsack([1, 1.5], [1, 1], 2)


if __name__ == "__main__":
    run_tests()
