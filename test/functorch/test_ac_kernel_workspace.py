# Owner(s): ["module: functorch"]
import weakref
from unittest import mock

import torch
from ac_budget_utils import measured_peak
from torch._functorch._activation_checkpointing.graphs.sizes import Sizes, TensorSpec
from torch._functorch._activation_checkpointing.kernels import workspace
from torch._functorch._activation_checkpointing.kernels.calls import KernelCall
from torch._functorch._activation_checkpointing.kernels.probe import (
    can_probe,
    probe_memory,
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

    def probed(self, op, *args, room):
        """The workspace, and the calls that were run to find it."""
        with mock.patch.object(workspace, "probe_memory", wraps=probe_memory) as spy:
            usage = self.usage(op, *args, room=room)
        return usage, [call.args[0] for call in spy.call_args_list]

    def test_a_call_with_no_room_is_measured_smaller(self):
        x = torch.empty(64, 4096).t()  # which softmax copies
        # The second has room for the operand and the result, but not for the copy.
        for room in (x.nbytes, 2.5 * x.nbytes):
            usage, calls = self.probed(aten._softmax, x, 1, False, room=room)
            self.assertEqual(usage, x.nbytes, atol=0, rtol=0.02)
            self.assertLessEqual(max(call.traffic() for call in calls), x.nbytes)

    def test_a_slice_takes_the_room_of_its_strides(self):
        x = torch.empty(4096, 64)
        calls = self.probed(aten.sin, x[:, :2], room=x.nbytes / 2)[1]
        self.assertNotIn(call_of(aten.sin, x[:, :2]), calls)

    def test_a_custom_op_is_never_resized(self):
        x = torch.empty(4096, 64)
        self.assertEqual(self.probed(hungry, x, room=x.nbytes), (x.nbytes, []))
        with mock.patch.object(workspace, "_CPU_BYTES", 1024):
            usage, calls = self.probed(hungry, x, room=8 * x.nbytes)
        self.assertEqual((usage, calls), (5 * x.nbytes, [call_of(hungry, x)]))

    def test_the_generator_and_the_users_profiler_are_left_alone(self):
        x = torch.empty(64, 64)
        call, state = call_of(hungry, x), torch.get_rng_state()
        workspace._measured.clear()
        self.assertLess(measured_peak(lambda: workspace.kernel_usage(call)), x.nbytes)
        self.assertEqual(torch.get_rng_state(), state)

    def test_describing_a_call_keeps_no_tensor_alive(self):
        """A dry run counts a tensor until it is freed, and cannot wait for the GC."""
        x, op = torch.empty(4), torch.ops.ac_workspace.hungry.default
        KernelCall.of(Sizes(torch.fx.Graph()), op, (x,), {}, x)
        alive = weakref.ref(x)
        del x
        self.assertIsNone(alive())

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

    def test_an_accelerator_runs_only_kernels_that_take_made_up_operands(self):
        def is_probed(op, *args):
            def on_cuda(value):
                is_tensor = isinstance(value, TensorSpec)
                return (
                    value._replace(device=torch.device("cuda")) if is_tensor else value
                )

            with mock.patch.object(torch.cuda, "is_available", lambda: True):
                return can_probe(call_of(op, *args).map(on_cuda))

        x = torch.empty(2, 2, 64, 64)
        for op in aten.sin, aten.bmm, aten._softmax, aten.logsumexp:
            args = {aten.bmm: (x[0], x[0]), aten._softmax: (x, 1, False)}
            self.assertTrue(
                is_probed(op, *args.get(op, (x, 1)[: 1 + (op is aten.logsumexp)]))
            )
        # The real backward reads its seed on the host. The fake one is on the device.
        seed, backward = (
            torch.zeros((), dtype=torch.long),
            aten._scaled_dot_product_efficient_attention_backward,
        )
        args = (
            x,
            x,
            x,
            x,
            None,
            x,
            x[..., 0],
            seed,
            seed,
            0.1,
            [True, True, True, False],
        )
        self.assertFalse(is_probed(backward, *args))
        self.assertFalse(is_probed(hungry, x))

    def test_an_embedding_is_timed_on_valid_indices(self):
        call = call_of(
            aten.embedding, torch.empty(3, 8), torch.zeros(4096, dtype=torch.long)
        )
        self.assertIsInstance(probe_seconds(call), float)


if __name__ == "__main__":
    run_tests()
