# Owner(s): ["module: functorch"]
"""The controller on a made-up device, with made-up graphs. Nothing is compiled."""

from unittest import mock

import torch
from ac_planner_utils import planner_warnings
from torch._functorch._activation_checkpointing.memory_model.plan import Footprint, Plan
from torch._functorch._activation_checkpointing.step import observer
from torch._functorch._activation_checkpointing.step.controller import Controller
from torch._functorch._activation_checkpointing.step.errors import StepLimitError
from torch._functorch._activation_checkpointing.step.graphs import (
    Call,
    Compile,
    StepGraph,
)
from torch._functorch._activation_checkpointing.step.meters import Reading
from torch._functorch._activation_checkpointing.step.states import State
from torch.testing._internal.common_utils import run_tests, TestCase


MB = 10**6
# A block that holds 0, 5 or 20 MB, and takes 10 more while it runs.
PLANS = [
    Plan(
        frozenset([held]),
        Footprint(*(MB * n for n in (held + 10, held, held + 10))),
        time,
    )
    for held, time in ((0, 9), (5, 6), (20, 1))
]


class Meter:
    cached = 0

    def __init__(self):
        self.level, self.peak, self.highest, self.readings = 0, 0, 0, []

    def change(self, *sizes):
        for size in sizes:
            self.level += size
            self.peak = max(self.peak, self.level)
            self.highest = max(self.highest, self.level)

    def start_from(self, census):
        pass

    def mark(self):
        self.readings.append(Reading(self.level, self.peak))
        self.peak = self.level

    def read(self):
        self.mark()
        readings, self.readings = self.readings, []
        return readings

    def recount(self):
        return 0


class Loop:
    """Does what the hooks and Dynamo do, for four calls of one block."""

    def __init__(self, limit):
        self.meter, self.graph = Meter(), StepGraph("block", plans=PLANS, can_mix=False)
        self.meter.change(100 * MB)
        settings = {
            "step_memory_limit": limit * MB,
            "step_memory_reserve": 0,
            "step_memory_offload": False,
        }
        with mock.patch.object(observer, "meter_for", lambda _: self.meter):
            self.controller = Controller(torch.device("cpu"), settings, lambda *_: None)
        self.controller.graphs["hash"] = self.graph

    def pick_a_compile(self):
        self.controller.before_guards(is_hooked=False)
        if not any(compile.is_current for compile in self.graph.compiles):
            plan, has_share = PLANS[0], self.graph.runs_share
            if has_share:
                plan = self.controller.plans.current.shares["block"].plan
            self.controller.compiled(Compile(self.graph, plan, {}, has_share))
        (compile,) = (compile for compile in self.graph.compiles if compile.is_current)
        return compile

    def step(self, calls=4, between=0):
        """What each call held, in MB. Eager code takes ``between`` in the middle."""
        controller, meter, waiting = self.controller, self.meter, []
        for _ in range(calls):
            waiting.append(call := Call(self.pick_a_compile(), {}, node=lambda: None))
            controller.before_forward(call, ())
            meter.change(call.footprint.forward, -10 * MB)
            controller.mark("returned", call)
        meter.change(between * MB, -between * MB)
        for call in reversed(waiting):
            controller.mark("backward", call)
            meter.change(10 * MB, -call.footprint.backward)
            controller.mark("done", call)
        controller.end_step(None)
        return [call.footprint.held // MB for call in waiting]

    def settle(self):
        for _ in range(3):
            self.step()
        return self


class TestController(TestCase):
    def setUp(self):
        super().setUp()
        warnings = planner_warnings()
        self.messages = warnings.__enter__()
        self.addCleanup(warnings.__exit__, None, None, None)

    def test_two_lean_steps_and_then_the_plan(self):
        loop = Loop(limit=200)
        got = [(loop.step(), loop.controller.state) for _ in range(3)]
        want = [
            ([0] * 4, State.LEAN),
            ([0] * 4, State.WATCHING),
            ([20] * 4, State.SETTLED),
        ]
        self.assertEqual(got, want)
        self.assertEqual(loop.meter.highest, 190 * MB)
        self.assertEqual(sum("planned a peak" in line for line in self.messages), 1)

    def test_a_guard_only_reads(self):
        loop = Loop(limit=200).settle()
        loop.meter.change(90 * MB)
        answers = [[c.is_current for c in loop.graph.compiles] for _ in range(2)]
        self.assertEqual(answers, [[False, True]] * 2)
        self.assertEqual(loop.controller.state, State.SETTLED)

    def test_one_fuller_step_runs_lean_and_changes_nothing(self):
        loop = Loop(limit=200).settle()
        loop.meter.change(50 * MB)
        self.assertEqual(
            (loop.step(), loop.controller.state), ([0] * 4, State.WATCHING)
        )
        loop.meter.change(-50 * MB)
        self.assertEqual({tuple(loop.step()) for _ in range(40)}, {(20,) * 4})
        self.assertEqual(
            (loop.controller.state, len(loop.graph.compiles)), (State.SETTLED, 2)
        )
        self.assertLessEqual(loop.meter.highest, 200 * MB)

    def test_calls_beyond_those_planned_run_lean(self):
        self.assertEqual(Loop(limit=200).settle().step(calls=6), [20] * 4 + [0] * 2)

    def test_a_change_that_stays_gets_a_plan_and_so_does_its_end(self):
        loop = Loop(limit=200).settle()
        loop.meter.change(50 * MB)
        self.assertEqual([loop.step()[0] for _ in range(5)], [0, 0, 0, 5, 5])
        loop.meter.change(-50 * MB)
        self.assertEqual([loop.step()[0] for _ in range(9)], [5] * 8 + [20])
        self.assertLessEqual(loop.meter.highest, 200 * MB)

    def test_steady_growth_costs_few_plans(self):
        loop = Loop(limit=200)
        for _ in range(400):
            loop.meter.change(MB // 5)
            loop.step()
        self.assertLessEqual(loop.controller.plans.history.plans, 9)
        self.assertLessEqual(loop.meter.highest, 200 * MB)

    def test_a_peak_that_no_call_foretold_is_warned_of_once_and_planned_for(self):
        loop = Loop(limit=200).settle()
        self.assertEqual([loop.step(between=60)[0] for _ in range(4)], [20, 20, 5, 5])
        self.assertEqual(sum("over the step" in line for line in self.messages), 1)

    def test_only_the_first_steps_are_refused(self):
        loop = Loop(limit=200)
        with self.assertRaises(StepLimitError) as caught:
            for _ in range(2):
                loop.step(between=150)
        self.assertEqual(caught.exception.lowest, 250 * MB)
        self.assertEqual(loop.settle().step(), [20] * 4)  # the next try starts clean
        self.assertEqual([loop.step(between=150)[0] for _ in range(9)][-1], 0)


if __name__ == "__main__":
    run_tests()
