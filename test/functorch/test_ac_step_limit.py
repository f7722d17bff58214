# Owner(s): ["module: functorch"]
import gc
import pickle
import subprocess
import sys
import unittest
import weakref
from unittest import mock

import torch
import torch.nn.functional as F
from ac_budget_utils import measured_peak
from ac_planner_utils import planner_warnings
from torch import nn
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._functorch._activation_checkpointing import step_limit
from torch._functorch._activation_checkpointing.peak_planner import PeakLimitError
from torch._functorch._activation_checkpointing.step import controller
from torch._functorch._activation_checkpointing.step.census import take_census
from torch._functorch._activation_checkpointing.step.meters import (
    AcceleratorMeter,
    CpuMeter,
)
from torch._functorch._activation_checkpointing.step.offload import CAN_OFFLOAD
from torch._functorch._activation_checkpointing.step.planning import StepPlans
from torch._functorch._activation_checkpointing.step_planner import StepPlanner
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)
from torch.utils.checkpoint import checkpoint


MIB = 2**20


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 128), nn.Linear(128, 32)

    def forward(self, x):
        return x + F.dropout(self.down(F.gelu(self.up(F.layer_norm(x, (32,))))), 0.1)


def one_by_one(compile, blocks):
    block = compile(lambda block, x: block(x))

    def loss(x):
        for module in blocks:
            x = block(module, x)
        return x.square().mean()

    return loss


def whole(compile, blocks):
    return compile(lambda x: blocks(x).square().mean())


def with_a_break(compile, blocks):
    def loss(x):
        x = blocks[:3](x)
        torch._dynamo.graph_break()
        return blocks[3:](x).square().mean()

    return compile(loss)


def called_twice(compile, blocks):
    tower = whole(compile, blocks[:3])
    return lambda x: tower(x) + tower(-x)


def with_checkpoints(compile, blocks):
    first, rest = compile(lambda x: blocks[0](x)), whole(compile, blocks[1:])
    return lambda x: rest(checkpoint(first, x, use_reentrant=False))


def with_regions(compile, blocks):
    region = torch.compiler.nested_compile_region(
        lambda b, x: x + b.down(b.up(x).sin())
    )

    def loss(x):
        for module in blocks:
            x = region(module, x)
        return x.square().mean()

    return compile(loss)


def with_eager_blocks(compile, blocks):
    norm = compile(lambda x: F.layer_norm(x, (32,)))

    def loss(x):
        for module in blocks:
            x = module(norm(x))
        return x.square().mean()

    return loss


LAYOUTS = (
    one_by_one,
    whole,
    with_a_break,
    called_twice,
    with_checkpoints,
    with_regions,
)


class Training:
    def __init__(self, layout=one_by_one, backend="aot_eager", micro_batches=1):
        torch._dynamo.reset()
        counters.clear()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(*(Block() for _ in range(6)))
        halves = self.blocks[:3], self.blocks[3:]
        self.optimizers = [torch.optim.Adam(half.parameters()) for half in halves]
        self.loss = layout(lambda fn: torch.compile(fn, backend=backend), self.blocks)
        self.micro_batches, self.losses = micro_batches, []

    def update(self):
        nn.utils.clip_grad_norm_(self.blocks.parameters(), 1.0)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def step(self, rows=1024):
        for _ in range(self.micro_batches):
            loss = self.loss(torch.randn(rows, 32, requires_grad=True))
            loss.backward()
            self.losses.append(loss.item())
        self.update()

    def steps(self, count):
        for _ in range(count):
            self.step()
        return self

    def peak(self, rows=1024):
        """Of all tensors. The profiler sees only those of the step itself."""
        return resident() + measured_peak(lambda: self.step(rows))


def resident():
    gc.collect()
    return take_census("cpu").total


def compiles():
    return counters["aot_autograd"]["total"]


class StandInAllocator:
    """An accelerator's statistics, of the CPU's tensors."""

    def __init__(self):
        self.meter, self.resets = CpuMeter(), 0

    def reset_peak_memory_stats(self, index=None):
        self.resets += 1
        self.peak = self.memory_allocated()

    def memory_allocated(self, index=None):
        return self.meter.level() + self.hidden

    def max_memory_allocated(self, index=None):
        return max(self.peak, self.memory_allocated())

    hidden = peak = 0


@instantiate_parametrized_tests
class TestStepLimit(TestCase):
    def limited(self, room, **settings):
        """The limit: what other tests have left behind, and ``room``."""
        self.warnings = self.enterContext(planner_warnings())
        torch._dynamo.reset()
        limit = resident() + room
        self.enterContext(config.patch(step_memory_limit=limit, **settings))
        self.addCleanup(self.forget_the_step)
        return limit

    def forget_the_step(self):
        if step_limit._controller is not None:
            step_limit._controller.stop_watching()
        step_limit._controller = None

    def enterContext(self, context):  # unittest has it from Python 3.11
        self.addCleanup(context.__exit__, None, None, None)
        return context.__enter__()

    @parametrize("layout", LAYOUTS, lambda layout: layout.__name__)
    def test_the_step_fits_and_trains_as_with_no_limit(self, layout):
        free = Training(layout, micro_batches=2).steps(4)
        graphs, used = compiles(), measured_peak(free.step)
        want = free.losses, [p.tolist() for p in free.blocks.parameters()]
        del free
        torch._dynamo.reset()
        room = MIB + used // 2
        limit = self.limited(room, step_memory_reserve=0)
        training = Training(layout, micro_batches=2).steps(4)
        # A region is redone whole or not at all, and the calls of one block save
        # the same tensors unless a mix is faster. Both make for coarser steps.
        unused = room * {with_regions: 0.35, one_by_one: 0.25}.get(layout, 0.15)
        self.assertTrue(limit - unused <= training.peak() <= limit)
        got = training.losses, [p.tolist() for p in training.blocks.parameters()]
        self.assertEqual(got[0], want[0], atol=0, rtol=1e-5)
        self.assertEqual(
            torch.tensor(got[1][0]), torch.tensor(want[1][0]), atol=1e-5, rtol=0
        )
        self.assertLessEqual(compiles(), 2 * graphs)
        (line,) = self.warnings
        self.assertRegex(line, r"planned a peak of .* limit of .*, redoing \d+%")

    def test_under_inductor(self):
        limit = self.limited(6 * MIB, step_memory_reserve=0)
        self.assertTrue(
            limit - MIB <= Training(backend="inductor").steps(3).peak() <= limit
        )

    @unittest.skipUnless(CAN_OFFLOAD, "needs SavedTensor.unpack_hook")
    def test_what_eager_code_saves_is_moved_only_as_a_last_resort(self):
        free = Training(with_eager_blocks).steps(3)
        used, want = measured_peak(free.step), free.losses
        del free
        limit = self.limited(MIB + used // 2, step_memory_reserve=0)
        training = Training(with_eager_blocks).steps(3)
        self.assertTrue(limit - MIB <= training.peak() <= limit)
        self.assertEqual(training.losses, want, atol=0, rtol=1e-6)
        (line,) = self.warnings
        self.assertIn("off the device", line)
        del training
        self.limited(MIB + 2 * used)
        Training(with_eager_blocks).steps(3)
        self.assertRegex(self.warnings[0], r"redoing 0% of the forward's FLOPs.$")
        self.limited(MIB + used // 2, step_memory_offload=False)
        with self.assertRaisesRegex(PeakLimitError, "eager code"):
            Training(with_eager_blocks).steps(3)

    def test_a_generous_limit_ends_at_the_default_plan(self):
        used = measured_peak(Training().steps(2).step)
        self.limited(100 * MIB)
        training = Training().steps(3)
        self.assertEqual(measured_peak(training.step), used, rtol=0.03, atol=0)
        self.assertIn("redoing 0%", self.warnings[0])

    def test_batches_that_change_size_and_evaluation_between_steps(self):
        limit, training = self.limited(8 * MIB), Training()
        for rows in (300, 700, 500, 700, 600, 2000, 400, 1900, 2000, 2000, 2000):
            training.step(rows)
            with torch.no_grad():
                training.loss(torch.randn(100, 32))
        self.assertTrue(limit - 1.5 * MIB <= training.peak(2000) <= limit)
        self.assertLessEqual(training.peak(2500), limit)
        self.assertEqual([w for w in self.warnings if "planned a peak" not in w], [])

    def test_it_plans_again_before_a_step_that_has_less_room(self):
        limit = self.limited(8 * MIB, step_memory_reserve=0)
        with mock.patch.object(CpuMeter, "_STEPS_PER_CENSUS", 1):
            training = Training().steps(4)
            extra = torch.ones(3 * MIB, dtype=torch.uint8)
            training.steps(1)
        self.assertTrue(limit - extra.nbytes < training.peak() <= limit)
        self.assertEqual([("planned a peak" in w) for w in self.warnings], [True, True])

    def test_a_loop_with_no_optimizer(self):
        limit, training = self.limited(6 * MIB, step_memory_reserve=0), Training()
        training.optimizers.clear()
        for _ in range(3):
            training.step()
            step_limit.end_step()
        self.assertTrue(limit - MIB <= training.peak() <= limit)

    def test_a_call_that_outlives_an_optimizers_step(self):
        limit = self.limited(6 * MIB, step_memory_reserve=0)
        training = Training(lambda compile, blocks: compile(lambda b, x: b(x)))
        generator, critic = training.blocks[:3], training.blocks[3:]

        def step():
            fake = training.loss(generator, torch.randn(1024, 32))
            for given, optimizer in zip(
                (fake.detach(), fake), training.optimizers[::-1]
            ):
                training.loss(critic, given).square().mean().backward()
                optimizer.step()
                training.blocks.zero_grad()

        for _ in range(4):
            step()
        self.assertTrue(limit - 1.5 * MIB <= resident() + measured_peak(step) <= limit)

    def test_a_limit_that_cannot_be_met_names_one_that_can(self):
        base = self.limited(MIB // 2) - MIB // 2
        with self.assertRaises(PeakLimitError) as caught:
            Training().steps(3)
        error = pickle.loads(pickle.dumps(caught.exception))
        self.assertIn("cannot be met", self.warnings[0])
        for part in (
            "parameters",
            "gradients",
            "optimizer state",
            "other tensors",
            "activations",
        ):
            self.assertRegex(str(error), rf"\n  {part} +[\d.]+\w*B")
        del caught
        torch._dynamo.reset()
        limit = self.limited(error.lowest - base)
        self.assertTrue(limit - MIB // 2 <= Training().steps(4).peak() <= limit)
        self.assertEqual([w for w in self.warnings if "planned a peak" not in w], [])

    def test_what_a_later_optimizer_takes_counts_too(self):
        self.limited(6 * MIB)
        training = Training()
        late = mock.Mock(step=lambda: torch.ones(2 * MIB).sum())
        training.optimizers.append(late)
        with self.assertRaises(PeakLimitError) as caught:
            training.steps(3)
        self.assertGreater(caught.exception.lowest, 8 * MIB)

    def test_steps_end_though_a_call_is_always_waiting(self):
        self.limited(12 * MIB)
        training = Training(whole)
        for _ in range(6):
            loss = training.loss(torch.randn(1024, 32))
            loss.backward(retain_graph=True)
            training.update()
        self.assertIn("planned a peak", self.warnings[-1])

    def test_more_live_calls_than_were_planned_for(self):
        limit, training = self.limited(6 * MIB), Training(whole).steps(4)
        once = training.loss
        training.loss = lambda x: once(x) + once(x)
        training.steps(2)
        self.assertIn("over the step_memory_limit", self.warnings[1])
        self.assertTrue(limit - MIB <= training.peak() <= limit)

    def test_gradient_accumulation_that_starts_late(self):
        limit = self.limited(6 * MIB, step_memory_reserve=0)
        training = Training(whole).steps(4)
        training.micro_batches = 2
        self.assertLessEqual(training.steps(2).peak(), limit)

    def test_a_constant_that_changes_makes_another_graph(self):
        def repeating(compile, blocks):
            blocks.copies = 2
            return compile(lambda x: blocks(x.repeat(blocks.copies, 1)).square().mean())

        self.limited(8 * MIB)
        training = Training(repeating).steps(4)
        training.blocks.copies = 16
        with self.assertRaises(PeakLimitError):
            training.steps(3)

    @parametrize("backend", ["aot_eager", "inductor"])
    def test_a_graph_that_is_retained_now_and_then(self, backend):
        self.limited(100 * MIB)
        training = Training(lambda compile, b: whole(compile, b[:1]), backend)
        weight = training.blocks[0].up.weight
        for step in range(6):
            loss = training.loss(torch.randn(256, 32))
            if step % 5 == 0:
                (first,) = torch.autograd.grad(loss, weight, retain_graph=True)
            loss.backward()
            last = weight.grad.clone()
            training.update()
        self.assertEqual(first, last)

    def test_a_graph_that_is_first_retained_late_is_warned_of(self):
        self.limited(6 * MIB)
        loss = Training(whole).steps(4).loss(torch.randn(1024, 32, requires_grad=True))
        with config.patch(donated_buffer=False):
            loss.backward(retain_graph=True)
        self.assertIn("retain_graph=True", self.warnings[-1])

    def test_an_evaluation_that_passes_the_limit_is_reported(self):
        self.limited(6 * MIB)
        training = Training(whole).steps(4)
        with torch.no_grad():
            for rows in (100, 200, 400):
                training.loss(torch.randn(rows, 32))
            self.assertEqual(len(self.warnings), 1)
            for _ in range(2):
                training.loss(torch.randn(8000, 32))
        self.assertEqual(len(self.warnings), 2)
        self.assertIn("with no backward peaked at", self.warnings[1])

    def test_a_step_that_fits_is_not_refused_on_an_estimate(self):
        choice = StepPlanner._choice

        def overstated(*args):
            true = choice(*args)
            footprint = true.footprint._replace(
                backward=true.footprint.backward + 9 * MIB
            )
            return true._replace(footprint=footprint, is_exact=False)

        limit = self.limited(6 * MIB)
        with mock.patch.object(StepPlanner, "_choice", overstated):
            self.assertLessEqual(Training(whole).steps(4).peak(), limit)

    def test_the_garbage_of_a_compile_is_not_held_through_the_backward(self):
        self.limited(6 * MIB)
        gc.disable()
        self.addCleanup(gc.enable)
        loss = Training(whole).loss(torch.randn(64, 32))
        cycle = [torch.ones(MIB)]
        cycle.append(cycle)
        garbage = weakref.ref(cycle[0])
        del cycle
        loss.backward()
        self.assertIsNone(garbage())

    def test_a_first_graph_holds_little_while_the_step_is_measured(self):
        def with_a_wide_head(compile, blocks):
            body = compile(lambda x: blocks(x.detach()).repeat(1, 64))
            head = compile(lambda y: y.sin().square().mean())
            return lambda x: head(body(x))

        self.limited(MIB)
        with self.assertRaisesRegex(PeakLimitError, "graph_breaks") as caught:
            Training(with_a_wide_head).steps(3)
        plans = StepPlans(step_limit._controller.timelines, 0)
        self.assertLess(caught.exception.lowest, 1.05 * plans.lowest().peak())

    def test_a_batch_that_cannot_fit_is_refused_at_once(self):
        self.limited(6 * MIB)
        training = Training()
        for rows in (300, 400, 400, 400, 400):
            training.step(rows)
        with self.assertRaises(PeakLimitError):
            for _ in range(2):
                training.step(8000)

    def test_a_step_that_ends_late_keeps_its_plans_for_a_checkpoint(self):
        self.limited(12 * MIB)
        training = Training(whole)
        for _ in range(5):
            x = torch.randn(1024, 32, requires_grad=True)
            checkpoint(training.loss, x, use_reentrant=False).backward()
            metric = training.loss(x)
            training.update()
            del metric
        self.assertIn("planned a peak", self.warnings[-1])

    def test_a_limit_that_is_changed_later(self):
        limit, training = self.limited(100 * MIB) - 95 * MIB, Training().steps(3)
        with config.patch(step_memory_limit=limit):
            self.assertLessEqual(training.steps(3).peak(), limit)

    def test_both_limits(self):
        self.limited(8 * MIB, activation_memory_peak_limit="1KiB")
        Training().step()
        self.assertIn("activation_memory_peak_limit is ignored", self.warnings[0])

    def test_on_an_accelerators_statistics(self):
        allocator = StandInAllocator()
        allocator.hidden = 20 * MIB  # which no census would find
        limit = self.limited(28 * MIB, step_memory_reserve=0.05)
        with mock.patch.object(
            controller, "meter_for", lambda _: AcceleratorMeter(allocator)
        ):
            training = Training(whole).steps(3)
        resets, usable = allocator.resets, 0.95 * limit - allocator.hidden
        self.assertTrue(usable - MIB <= training.peak() <= usable + 0.3 * MIB)
        self.assertEqual(allocator.resets, resets)
        allocator.peak = 2 * limit
        training.step()
        self.assertIn("over the step_memory_limit", self.warnings[-1])

    def test_a_limit_that_had_no_effect(self):
        start = (
            "import torch, torch._functorch.config as c; c.step_memory_limit = '1GB';"
        )
        call = (
            "torch.compile(torch.nn.Linear(2, 2), backend='aot_eager')(torch.ones(2))"
        )
        for rest, remedy in (("", "torch.compile"), (call, "end_step")):
            command = [sys.executable, "-c", start + rest]
            result = subprocess.run(command, capture_output=True, text=True, check=True)
            self.assertRegex(result.stderr, f"had no effect.*{remedy}")


if __name__ == "__main__":
    run_tests()
