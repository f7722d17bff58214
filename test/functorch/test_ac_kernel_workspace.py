# Owner(s): ["module: functorch"]
from unittest import mock

import torch
from ac_budget_utils import measured_peak
from torch._functorch._activation_checkpointing.graphs.sizes import Sizes
from torch._functorch._activation_checkpointing.kernels import workspace
from torch._functorch._activation_checkpointing.kernels.calls import KernelCall
from torch._functorch._activation_checkpointing.kernels.probe import (
    can_probe,
    probe_seconds,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_utils import (
    run_tests,
    TestCase,
)


aten = torch.ops.aten


def call_of(op, *args):
    graph = make_fx(op, tracing_mode="fake")(*args).graph
    (node,) = (n for n in graph.nodes if isinstance(n.target, torch._ops.OpOverload))
    return KernelCall.of_node(Sizes(graph), node)


@torch.library.custom_op("ac_workspace::hungry", mutates_args=())
def hungry(x: torch.Tensor) -> torch.Tensor:
    return torch.rand(5, *x.shape).sum(0)


hungry.register_fake(torch.empty_like)


class TestKernelWorkspace(TestCase):
    def usage(self, op, *args, **options):
        workspace._measured.clear()
        return workspace.kernel_usage(call_of(op, *args), **options).workspace

    def test_it_is_what_the_kernel_takes(self):
        x = torch.randn(256, 64)
        for op, args in (
            (aten.gelu_backward, (torch.ones(()).expand(256, 64), x)),
            (aten._softmax, (x.t(), 1, False)),
            (aten.add, (x, x.bfloat16())),
            (aten.index_select, (x, 0, torch.arange(256))),
            (hungry, (x,)),
        ):
            want = measured_peak(lambda op=op, args=args: op(*args)) - x.nbytes
            self.assertEqual(self.usage(op, *args), want, atol=16, rtol=0)
        self.assertEqual(want, 5 * x.nbytes)

    def test_a_call_with_no_room_is_measured_smaller(self):
        x, sizes, probe = torch.empty(4096, 64), [], workspace.probe_memory

        def spy(call):
            sizes.append(call.traffic())
            return probe(call)

        with mock.patch.object(workspace, "probe_memory", spy):
            self.assertEqual(self.usage(hungry, x, room=x.nbytes), 5 * x.nbytes)
        self.assertLessEqual(max(sizes), x.nbytes)

    def test_the_generator_and_the_users_profiler_are_left_alone(self):
        x = torch.empty(64, 64)
        call, state = call_of(hungry, x), torch.get_rng_state()
        workspace._measured.clear()
        self.assertLess(measured_peak(lambda: workspace.kernel_usage(call)), x.nbytes)
        self.assertEqual(torch.get_rng_state(), state)

    def test_a_kernel_that_refuses_made_up_operands(self):
        whole = torch.ones(8, dtype=torch.long)
        self.assertEqual(self.usage(aten.remainder, whole, whole), 0)

    def test_a_custom_op_is_not_run_if_there_are_other_ranks(self):
        call = call_of(hungry, torch.empty(64))
        with mock.patch.multiple(
            torch.distributed, is_initialized=lambda: True, get_world_size=lambda: 2
        ):
            self.assertFalse(can_probe(call))
        self.assertTrue(can_probe(call))

    def test_an_embedding_is_timed_on_valid_indices(self):
        call = call_of(
            aten.embedding, torch.empty(3, 8), torch.zeros(4096, dtype=torch.long)
        )
        self.assertIsInstance(probe_seconds(call), float)


if __name__ == "__main__":
    run_tests()
