# Owner(s): ["module: functorch"]
import itertools
import random

from torch._functorch._activation_checkpointing.memory_model.plan import Footprint, Plan
from torch._functorch._activation_checkpointing.plan.measured import Moment, Outside
from torch._functorch._activation_checkpointing.plan.sharing import Share, Sharing
from torch.testing._internal.common_utils import run_tests, TestCase


def choice(held, time, transient=10):
    footprint = Footprint(held + transient, held, held + transient)
    return Share(Plan(frozenset(), footprint, time))


def in_a_row(graphs, base=100):
    """The moments of a forward through ``graphs``, and of the backward."""
    moments = {}
    for index, graph in enumerate(graphs):
        waiting = tuple(
            (g, graphs[:index].count(g)) for g in dict.fromkeys(graphs[:index])
        )
        for in_backward in (False, True):
            moments[Moment(waiting, graph, in_backward)] = Outside(base)
    return moments


def solve(graphs, options, limit):
    sharing = Sharing(in_a_row(graphs), {g: o[-1] for g, o in options.items()}, limit)
    sharing.lower(options)
    sharing.spend(options, {graph: graphs.count(graph) for graph in options})
    return sharing


class TestSharing(TestCase):
    def test_a_graph_counts_once_for_each_live_call(self):
        options = {"block": [choice(0, 9), choice(5, 6), choice(20, 1)]}
        for limit, held, peak in (
            (129, 0, 110),
            (130, 5, 130),
            (189, 5, 130),
            (190, 20, 190),
        ):
            sharing = solve(["block"] * 4, options, limit)
            self.assertEqual(
                (sharing.shares["block"].plan.footprint.held, sharing.peak()),
                (held, peak),
            )
        self.assertEqual(sharing.other_calls("block"), 3)

    def test_some_calls_take_a_plan_that_is_too_large_for_all(self):
        lean, rich = choice(0, 9), choice(20, 1)
        sharing = solve(["block"] * 4, {"block": [lean, rich]}, 175)
        sharing.mix("block", [lean.plan, rich.plan], lean.plan)
        chosen = sharing.shares["block"]
        self.assertEqual((chosen.mix.calls, chosen.time, sharing.peak()), (3, 3, 170))

    def test_the_room_goes_where_it_spares_most(self):
        options = {
            "a": [choice(0, 9), choice(50, 8)],
            "b": [choice(0, 9), choice(50, 1)],
        }
        chosen = solve(["a", "b"], options, 170).shares
        self.assertEqual([chosen[graph].time for graph in "ab"], [9, 1])

    def test_graphs_that_are_never_alive_together_do_not_compete(self):
        options = {graph: [choice(0, 9), choice(50, 1)] for graph in "ab"}
        moments = {**in_a_row(["a"]), **in_a_row(["b"])}
        sharing = Sharing(moments, {graph: options[graph][0] for graph in "ab"}, 160)
        sharing.spend(options, {"a": 1, "b": 1})
        self.assertEqual([c.time for c in sharing.shares.values()], [1, 1])

    def test_it_always_fits_and_comes_near_the_optimum(self):
        rng, gaps = random.Random(0), []
        for _ in range(60):
            options = {}
            for graph in "abc":
                helds = sorted(rng.sample(range(1, 40), 4))
                times = sorted(rng.sample(range(10, 100), 5), reverse=True)
                options[graph] = list(map(choice, [0, *helds], times))
            graphs = [*"abc", *rng.choices("abc", k=3)]
            limit, moments = rng.randint(110, 250), in_a_row(graphs)

            def time(chosen, graphs=graphs):
                return sum(chosen[graph].time for graph in graphs)

            every = (dict(zip("abc", c)) for c in itertools.product(*options.values()))
            best = min(time(c) for c in every if Sharing(moments, c, 0).peak() <= limit)
            sharing = solve(graphs, options, limit)
            self.assertLessEqual(sharing.peak(), limit)
            gaps.append(time(sharing.shares) / best - 1)
        self.assertLess(sum(gaps) / len(gaps), 0.05)


if __name__ == "__main__":
    run_tests()
