# Owner(s): ["module: functorch"]
import itertools
import random
from unittest import mock

from ac_memory_utils import chain
from torch._functorch._activation_checkpointing.memory_model.simulator import Simulator
from torch._functorch._activation_checkpointing.search import frontier
from torch._functorch._activation_checkpointing.search.cuts import CutPoints
from torch._functorch._activation_checkpointing.search.fill import (
    accept_candidates,
    CandidateFinder,
)
from torch._functorch._activation_checkpointing.search.frontier import PeakSearch
from torch._functorch._activation_checkpointing.search.known import KnownPlans
from torch.testing._internal.common_utils import run_tests, TestCase


def search_of(graph):
    return PeakSearch(graph, graph.savable, lambda: graph.savable)


class TestPlanSearch(TestCase):
    def test_cuts_fall_on_the_narrow_layers(self):
        graph, layers = chain([100, 10] * 6)
        cuts = CutPoints(Simulator(graph))
        plan = cuts.plan(cuts.lowest_peak)
        self.assertTrue(plan and plan <= set(layers[1::2]), plan)
        self.assertIsNone(cuts.plan(99))

    def test_the_room_goes_to_the_costliest_op(self):
        graph, layers = chain([10, 1, 10, 1, 50], [5, 1, 9, 1, 1])
        estimate = Simulator(graph)(frozenset(layers[1::2]))
        candidates = CandidateFinder(graph)(estimate, flops_only=True)
        taken = accept_candidates(candidates, estimate, estimate.peak + 10)
        self.assertEqual({b for c in taken for b in c.buffers}, {layers[2], layers[4]})

    def test_the_frontier_trades_peak_for_cost(self):
        search = search_of(chain([100, 10] * 12)[0])
        peaks, costs = zip(*((plan.peak, plan.time) for plan in search.frontier()))
        self.assertEqual(list(peaks), sorted(set(peaks)))
        self.assertEqual(list(costs), sorted(costs, reverse=True))
        self.assertLess(peaks[0], peaks[-1] / 4)
        self.assertIsNone(search.best_under(peaks[0] - 1))
        self.assertIs(search.best_under(peaks[-1]), search.default)

    def test_a_like_graph_is_not_searched_again(self):
        known, min_cut = KnownPlans(), mock.Mock(return_value=frozenset())

        def times(sizes, other_calls=0):
            graph = chain(sizes)[0]
            search = PeakSearch(graph, graph.savable, min_cut, other_calls, known=known)
            return [plan.time for plan in search.frontier()]

        self.assertEqual(times([100, 10] * 6), times([150, 15] * 6))
        self.assertEqual(min_cut.call_count, 1)
        for unlike in ([10, 100] * 6,), ([100, 10] * 7,), ([100, 10] * 6, 3):
            min_cut.reset_mock()
            times(*unlike)
            min_cut.assert_called_once()

    def test_bisection_alone_serves_a_large_graph(self):
        rng = random.Random(0)
        costs = [rng.randint(1, 50) for _ in range(120)]
        graph = chain([100, 300, 10] * 40, costs)[0]
        thorough, min_cut = search_of(graph), mock.Mock(return_value=graph.savable)
        with mock.patch.object(frontier, "_LARGE_GRAPH", 0):
            search = PeakSearch(graph, graph.savable, min_cut)
        limits = range(search.low().peak, search.default.peak, 307)
        plans = [search.best_under(limit) for limit in limits]
        self.assertEqual([p.peak for p in plans], sorted(p.peak for p in plans))
        for limit, plan in zip(limits, plans):
            self.assertLessEqual(plan.peak, limit)
            best = thorough.best_under(limit)
            self.assertLessEqual(plan.time, best.time + 0.03 * sum(costs))
        min_cut.assert_not_called()
        # No limit is refused before every source has been tried.
        floor = thorough.frontier()[0].peak
        self.assertIsNone(search.best_under(floor - 1))
        min_cut.assert_called_once()
        self.assertEqual(search.best_under(floor).peak, floor)

    def test_small_chains_reach_the_lowest_peak_of_all_plans(self):
        rng = random.Random(0)
        for _ in range(20):
            sizes, costs = ([rng.randint(1, 50) for _ in range(8)] for _ in range(2))
            graph, layers = chain(sizes, costs)
            search = search_of(graph)
            masks = itertools.product((0, 1), repeat=len(layers))
            plans = (frozenset(itertools.compress(layers, mask)) for mask in masks)
            lowest = min(search.estimate(plan).peak for plan in plans)
            self.assertEqual(search.frontier()[0].peak, lowest)


if __name__ == "__main__":
    run_tests()
