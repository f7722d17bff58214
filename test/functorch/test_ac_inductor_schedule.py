# Owner(s): ["module: functorch"]
import math

import torch
import torch.nn.functional as F
from ac_budget_utils import measured_peak, mlp, mlp_inputs, train_step
from ac_planner_utils import inspect_joint
from torch._functorch._activation_checkpointing.graphs.sizes import Sizes
from torch._functorch._activation_checkpointing.inductor.schedule import (
    InductorSchedule,
)
from torch._functorch._activation_checkpointing.peak.graph_model import GraphModel
from torch.testing._internal.common_utils import (
    run_tests,
    TestCase,
)


def convolutions(x, w):
    for _ in range(2):
        x = F.conv2d(x, w, padding=1).relu()
    return x.square().mean()


def scheduled_peak(joint):
    model = GraphModel(joint, Sizes(joint.graph), math.inf, True)
    schedule = InductorSchedule(joint, joint.default_plan())
    return schedule.footprint(model.graph, model.sizes, math.inf).peak()


class TestInductorSchedule(TestCase):
    def check(self, net, inputs, dynamic=False):
        want = measured_peak(train_step(net, inputs, "inductor", dynamic=dynamic).run)
        got = inspect_joint(net, inputs, scheduled_peak, "inductor", dynamic)
        self.assertEqual(got, want, rtol=0.002, atol=0)

    def test_fused_loops_and_random_numbers(self):
        self.check(mlp(F.dropout), mlp_inputs(layers=2))

    def test_symbolic_sizes(self):
        self.check(mlp(), mlp_inputs(layers=2, batch=300), dynamic=True)

    def test_a_changed_layout(self):
        weight = torch.randn(80, 80, 3, 3, requires_grad=True)
        self.check(convolutions, [torch.randn(4, 80, 16, 16), weight])


if __name__ == "__main__":
    run_tests()
