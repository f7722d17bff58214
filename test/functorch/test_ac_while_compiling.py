# Owner(s): ["module: functorch"]
"""Compiling under a limit neither passes that limit nor waits for other ranks."""

import contextlib
import math
import unittest
from unittest import mock

import torch
import torch.distributed as dist
from ac_budget_utils import mlp, mlp_inputs, train_step
from ac_planner_utils import inspect_joint, planner_warnings, refusal
from torch._functorch import config
from torch._functorch._activation_checkpointing.graphs.sizes import Sizes
from torch._functorch._activation_checkpointing.inductor import order
from torch._functorch._activation_checkpointing.inductor.schedule import (
    InductorSchedule,
)
from torch._functorch._activation_checkpointing.kernels import workspace
from torch._functorch._activation_checkpointing.peak.space import PlanSpace
from torch._inductor import config as inductor_config, config_comms
from torch.testing._internal.common_utils import run_tests, TestCase


SEEN = []


@torch.library.custom_op("ac_compiling::shifted", mutates_args=())
def shifted(x: torch.Tensor, rows: int) -> torch.Tensor:
    SEEN.append((len(x), rows))
    return x.roll(rows, 0)


shifted.register_fake(lambda x, rows: torch.empty_like(x))
shifted.register_autograd(lambda ctx, grad: (grad, None))


@contextlib.contextmanager
def probes():
    """The bytes that each probe takes."""
    taken, probe = [], workspace.probe_memory

    def spy(call):
        usage = probe(call)
        taken.append(call.traffic() + (sum(usage) if usage else 0))
        return usage

    workspace._measured.clear()
    with mock.patch.object(workspace, "probe_memory", spy):
        yield taken


class TestWhileCompiling(TestCase):
    def test_probes_stay_within_a_graphs_limit(self):
        # The weight is not in the peak, but a probe has to make one up.
        x, weight = torch.randn(8, 1024, requires_grad=True), torch.randn(1024, 1024)
        with probes() as taken:
            step = train_step(
                mlp(), [x, weight], "aot_eager", activation_memory_peak_limit="1MiB"
            )
        self.assertEqual(step.grads, train_step(mlp(), [x, weight], None).grads)
        self.assertLessEqual(max(taken), 2**20)

    def test_the_lowest_limit_works_whatever_was_refused(self):
        def step(**settings):
            workspace._measured.clear()
            net = mlp(lambda h: h.t().softmax(1).t())
            return train_step(net, mlp_inputs(), "aot_eager", **settings)

        lowest = refusal(step).lowest
        with self.assertRaisesRegex(Exception, "peak") as caught:
            step(activation_memory_peak_limit=lowest - 1)
        self.assertEqual(caught.exception.inner_exception.lowest, lowest)
        step(activation_memory_peak_limit=lowest)

    def test_a_custom_op_gets_no_invented_integer(self):
        def net(x, weight, rows):
            return shifted(shifted(x @ weight, rows), x.shape[0] - 1).sum()

        def plan_larger(joint):
            sizes = Sizes(joint.graph)
            larger = {s: 2 * n for s, n in sizes.values.items()}
            space = PlanSpace(joint, Sizes(joint.graph, larger), math.inf)
            space.measure(space.default)

        x, weight = mlp_inputs(1, batch=40)
        workspace._measured.clear()
        SEEN.clear()
        rows = 33
        with planner_warnings() as warnings:
            inspect_joint(
                lambda x, w: net(x, w, rows), [x, weight], plan_larger, "inductor", True
            )
        self.assertEqual((warnings, set(SEEN) - {(80, 79)}), ([], set()))

    def test_autotuning_is_off_under_a_limit(self):
        forward, backward = (torch.fx.symbolic_trace(lambda x: x) for _ in range(2))

        def autotunes(module):
            with inductor_config.patch(max_autotune=True), order.planned_order(module):
                return inductor_config.max_autotune

        order.mark_passes(forward, backward, is_planned=True)
        self.assertTrue(autotunes(forward) and autotunes(backward))
        with config.patch(activation_memory_peak_limit="1GiB"):
            order.mark_passes(forward, backward, is_planned=True)
            with planner_warnings() as warnings:
                self.assertFalse(autotunes(forward))
        self.assertFalse(autotunes(backward))  # which is compiled later
        self.assertRegex(warnings[0], "max_autotune is turned off")

    @unittest.skipUnless(dist.is_available(), "needs torch.distributed")
    def test_a_trial_lowering_runs_no_collective(self):
        from torch.distributed._functional_collectives import all_reduce
        from torch.testing._internal.distributed.fake_pg import FakeStore

        def net(x, weight):
            return (all_reduce(x, "sum", dist.group.WORLD) @ weight).sin().sum()

        dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        self.addCleanup(dist.destroy_process_group)
        talk = mock.Mock(side_effect=AssertionError("the other rank is not here"))
        switches = (
            "reorder_for_compute_comm_overlap",
            "runtime_estimations_mms_benchmark",
            "distributed_max_autotune_gemm",
            "aten_distributed_optimizations.enable_overlap_scheduling",
            "aten_distributed_optimizations.spmd_check",
        )
        options = {name: True for name in switches if hasattr(inductor_config, name)}
        options["reorder_for_compute_comm_overlap_passes"] = []

        def lower(joint):
            with (
                inductor_config.patch(**options, post_grad_custom_post_pass=talk),
                config_comms.patch(
                    runtime_estimations_align_across_all_distributed_ranks=True
                ),
                mock.patch.object(dist, "all_gather_object", talk),
            ):
                InductorSchedule(joint, joint.default_plan())

        inspect_joint(net, mlp_inputs(1), lower, "inductor")
        talk.assert_not_called()


if __name__ == "__main__":
    run_tests()
