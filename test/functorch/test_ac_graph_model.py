# Owner(s): ["module: functorch"]
import math

import torch
import torch.nn.functional as F
from ac_budget_utils import measured_peak, mlp, mlp_inputs, train_step
from ac_planner_utils import inspect_joint
from torch._functorch._activation_checkpointing.graphs.sizes import Sizes
from torch._functorch._activation_checkpointing.memory_model.simulator import Simulator
from torch._functorch._activation_checkpointing.peak.graph_model import GraphModel
from torch.testing._internal.common_utils import (
    run_tests,
    TestCase,
)


def model_of(joint):
    return GraphModel(joint, Sizes(joint.graph), math.inf, True)


def branch(h):
    x = h.detach()
    return h * torch.cond(
        x.sum() > 0, lambda x: x.repeat(9, 1).sin()[:256].cos(), torch.cos, (x,)
    )


class TestGraphModel(TestCase):
    def test_the_estimate_is_the_measured_peak(self):
        def estimate(joint):
            model = model_of(joint)
            return Simulator(model.graph)(model.buffers(joint.default_plan())).peak

        for between in (
            F.dropout,
            lambda h: F.gelu(h.unsafe_chunk(2, 1)[0]).repeat(1, 2),
            branch,
        ):
            net, inputs = mlp(between), mlp_inputs()
            peak = measured_peak(train_step(net, inputs, "aot_eager").run)
            self.assertEqual(
                inspect_joint(net, inputs, estimate), peak, rtol=0.01, atol=0
            )

    def test_a_plan_translates_both_ways(self):
        def visit(joint):
            model, plan = model_of(joint), joint.default_plan()
            saved = Simulator(model.graph)(model.buffers(plan)).saved
            return model.buffers(model.saved_values(saved)), model.buffers(plan)

        self.assertEqual(*inspect_joint(mlp(), mlp_inputs(), visit))

    def test_an_op_that_inductor_inlines_costs_less(self):
        def cost(joint):
            model = model_of(joint)
            pairs = zip(model.graph.ops, model.op_nodes)
            return next(op.cost for op, node in pairs if node.name == "relu")

        net = mlp(lambda h: h.relu() + 1)
        eager, fused = (
            inspect_joint(net, mlp_inputs(), cost, b) for b in ("aot_eager", "inductor")
        )
        self.assertLess(fused, eager / 4)


if __name__ == "__main__":
    run_tests()
