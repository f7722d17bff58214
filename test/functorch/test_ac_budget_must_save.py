# Owner(s): ["module: functorch"]
import unittest

import torch
import torch.distributed as dist
from ac_budget_utils import assert_same_step, mlp, mlp_inputs, saving, train_step
from torch.testing._internal.common_utils import run_tests, TestCase


aten = torch.ops.aten


class TestMustSave(TestCase):
    def test_tagged_matmuls_are_not_redone(self):
        net, inputs = saving(aten.mm.default, mlp()), mlp_inputs()
        want = train_step(mlp(), inputs, None)
        for budget in (0.0, 0.1):
            got = train_step(net, inputs, "aot_eager", budget)
            assert_same_step(got, want)
            # Three weight gradients and two input gradients, and nothing else.
            self.assertEqual(len(got.backward_ops("aten.mm")), 5)

    def test_op_with_several_results_and_no_candidates(self):
        def body(x, w):
            return torch.sort(x * w[0]).values.sin().sum()

        inputs = mlp_inputs(layers=1)
        want = train_step(body, inputs, None)
        for budget in (0.0, 0.1):
            got = train_step(
                saving(aten.sort.default, body), inputs, "aot_eager", budget
            )
            assert_same_step(got, want)
            self.assertEqual(got.backward_ops("aten.sort"), [])

    @torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
    def test_data_dependent_shape_is_found_once(self):
        def net(x, w):
            rows = (x[:, 0] > 0).nonzero()[:, 0]
            return (x @ w)[rows].sin().sum()

        inputs = mlp_inputs(layers=1)
        got = train_step(net, inputs, "aot_eager", 0.0)
        assert_same_step(got, train_step(net, inputs, None))
        self.assertEqual(got.backward_ops("nonzero"), [])

    def test_collective_of_another_namespace(self):
        @torch.library.custom_op("ac_must_save::all_to_all", mutates_args=())
        def exchange(x: torch.Tensor, group_name: str) -> torch.Tensor:
            return x.flip(0)

        exchange.register_fake(lambda x, group_name: torch.empty_like(x))
        net = mlp(lambda h: h * exchange(h.detach(), "world"))
        for budget in (0.0, 0.2):
            got = train_step(net, mlp_inputs(), "aot_eager", budget)
            self.assertEqual(got.backward_ops("all_to_all"), [])

    @unittest.skipUnless(dist.is_available(), "needs torch.distributed")
    def test_collective_is_not_repeated(self):
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        self.addCleanup(dist.destroy_process_group)
        group, ops = dist.group.WORLD.group_name, torch.ops._c10d_functional

        def net(x, *weights):
            # The backward needs the first result, and has no use for the second.
            total = ops.wait_tensor(ops.all_reduce(x.cos(), "sum", group))
            offset = ops.wait_tensor(ops.all_reduce(x.sum(), "sum", group))
            return mlp()(total, *weights) + offset

        want = train_step(net, mlp_inputs(), "aot_eager")
        for budget in (0.0, 0.2):
            got = train_step(net, mlp_inputs(), "aot_eager", budget)
            assert_same_step(got, want)
            self.assertEqual(got.backward_ops("all_reduce"), [])


if __name__ == "__main__":
    run_tests()
