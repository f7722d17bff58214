# Owner(s): ["module: functorch"]
"""Knapsack instances, and slow solvers that are plainly right."""

import itertools
import random

import torch
from torch.testing._internal.common_utils import TestCase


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


def tensor_peak(solve):
    """The most bytes of tensors that ``solve`` holds at once."""
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        solve()
    events = sorted(profiler.kineto_results.events(), key=lambda e: e.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


class KnapsackTestCase(TestCase):
    """A subclass names its solver as ``solve``."""

    def assertExact(self, got, want, msg=None):
        """assertEqual would allow a tolerance."""
        self.assertTrue(got == want, f"{got} != {want}: {msg}")

    def assertOptimal(self, instance, optimum):
        weights, values, capacity = instance
        saved = self.solve(*instance)
        self.assertExact(saved, sorted(set(saved)), instance)
        self.assertLessEqual(sum(weights[i] for i in saved), capacity, instance)
        self.assertExact(sum(values[i] for i in saved), optimum, instance)
        passed_over = set()
        for index, item in enumerate(zip(weights, values)):
            if index in saved:
                self.assertTrue(item[1] > 0 and item not in passed_over, instance)
            else:
                passed_over.add(item)
