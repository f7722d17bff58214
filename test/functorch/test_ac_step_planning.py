# Owner(s): ["module: functorch"]
import pickle
from collections import Counter

from torch._functorch._activation_checkpointing.memory_model.plan import Footprint, Plan
from torch._functorch._activation_checkpointing.plan.choosing import plan_step
from torch._functorch._activation_checkpointing.plan.measured import (
    MeasuredStep,
    Moment,
    Outside,
)
from torch._functorch._activation_checkpointing.plan.planning import (
    Evidence,
    Frontier,
)
from torch._functorch._activation_checkpointing.plan.sharing import Share
from torch.testing._internal.common_utils import run_tests, TestCase


def plan(held, time):
    return Plan(frozenset(), Footprint(held + 10, held, held + 10), time, time - 1)


LEAN, MIDDLE, RICH = plan(0, 9), plan(5, 6), plan(20, 1)
BLOCK = Frontier([LEAN, MIDDLE, RICH], Share(LEAN), forward_flops=8)


def four_blocks(outside=100, frontier=BLOCK, resident=60):
    step = MeasuredStep(resident=60, calls=Counter(block=4))
    for waiting in range(4):
        for in_backward in (False, True):
            moment = Moment((("block", waiting),), "block", in_backward)
            step.moments[moment] = Outside(outside)
    return Evidence([step], {"block": frontier}, resident)


class TestStepPlanning(TestCase):
    def chosen(self, evidence, target):
        found = plan_step(evidence, target)
        return found.shares["block"].plan.footprint.held, found.peak()

    def test_the_fastest_plan_that_fits_or_else_the_lowest(self):
        got = [self.chosen(four_blocks(), target) for target in (50, 129, 130, 190)]
        self.assertEqual(got, [(0, 110), (0, 110), (5, 130), (20, 190)])
        self.assertEqual(
            plan_step(four_blocks(), 130).share_redone({"block": BLOCK}), 5 / 8
        )

    def test_growth_since_the_measurement_takes_room(self):
        self.assertEqual(self.chosen(four_blocks(resident=61), 190), (5, 131))

    def test_the_pager_gets_what_the_lowest_plan_leaves(self):
        evidence = four_blocks()._replace(seconds_per_byte=10)
        self.assertEqual(plan_step(evidence, 110).moved(), 0)
        tight = plan_step(evidence, 90)
        self.assertEqual((tight.moved(), tight.shares["block"].plan), (20, LEAN))

    def test_it_pages_where_that_is_cheaper_than_recomputing(self):
        def chosen(seconds_per_byte):
            evidence = four_blocks()._replace(seconds_per_byte=seconds_per_byte)
            found = plan_step(evidence, 150)
            return found.shares["block"].plan, found.moved()

        self.assertEqual([chosen(1), chosen(0.01)], [(MIDDLE, 0), (RICH, 40)])

    def test_an_optimizer_steps_whole_only_where_there_is_room(self):
        evidence = four_blocks()
        evidence.steps[0].moments[Moment()] = Outside(105, optional=100)
        got = [plan_step(evidence, target) for target in (110, 300)]
        self.assertEqual(
            [(p.peak(), p.freed_by_pieces()) for p in got], [(110, 95), (205, 0)]
        )

    def test_a_recompile_has_to_pay(self):
        frontier = BLOCK._replace(plans=[plan(5, 8.999)])
        self.assertEqual(self.chosen(four_blocks(frontier=frontier), 999)[0], 0)

    def test_all_of_it_can_be_saved(self):
        evidence = four_blocks(frontier=BLOCK._replace(first=LEAN))
        want = plan_step(evidence, 175)
        self.assertEqual(want.shares["block"].mix.calls, 3)
        loaded, saved_plan = pickle.loads(pickle.dumps((evidence, want)))
        self.assertTrue(plan_step(loaded, 175) == saved_plan == want)


if __name__ == "__main__":
    run_tests()
