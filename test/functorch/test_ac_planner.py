# Owner(s): ["module: functorch"]
from unittest import mock

from ac_budget_utils import assert_same_step, mlp, mlp_inputs, train_step
from torch._functorch import partitioners
from torch._functorch._activation_checkpointing import constraints
from torch._functorch._activation_checkpointing.constraints.base import Constraint
from torch.testing._internal.common_utils import run_tests, TestCase


class KeepMatmuls(Constraint):
    def repair(self, joint, saved):
        def reason(node):
            is_mm = node.name.startswith("mm") and joint.node_info.is_required_fw(node)
            return "a matmul" if is_mm else None

        saved.pin(joint, reason)
        self.repairs = saved.repairs


class TestPlanner(TestCase):
    def test_a_constraint_repairs_the_plan_on_every_route(self):
        want, rule = train_step(mlp(), mlp_inputs(), None), KeepMatmuls()
        for budget in (1.0, 0.4, 0.0):
            with mock.patch.object(constraints, "CONSTRAINTS", (rule,)):
                got = train_step(mlp(), mlp_inputs(), "aot_eager", budget)
            assert_same_step(got, want)
            self.assertEqual(len(got.backward_ops("aten.mm")), 5)
        self.assertEqual(list(rule.repairs.values()), ["a matmul"] * 3)

    def test_the_default_plan_is_cut_once(self):
        class AsksTwice(Constraint):
            def prepare(self, joint):
                joint.default_plan()
                partitioners.choose_saved_values_set(joint.graph, joint.node_info)

        cut = mock.Mock(wraps=partitioners.solve_min_cut)
        with (
            mock.patch.object(constraints, "CONSTRAINTS", (AsksTwice(),)),
            mock.patch.object(partitioners, "solve_min_cut", cut),
        ):
            train_step(mlp(), mlp_inputs(), "aot_eager", 0.4)
        options = [call.args[2] for call in cut.call_args_list]
        self.assertEqual(sum(o.ban_if_used_far_apart for o in options), 1)


if __name__ == "__main__":
    run_tests()
