# Owner(s): ["module: functorch"]
from unittest import mock

import torch
import torch.nn.functional as F
from torch._functorch._activation_checkpointing.graphs.sizes import Sizes
from torch._functorch._activation_checkpointing.kernels.calls import KernelCall
from torch._functorch._activation_checkpointing.kernels.costs import (
    call_flops,
    call_seconds,
    op_flops,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.utils.flop_counter import flop_registry


def flops(fn, *inputs):
    return sum(map(op_flops, make_fx(fn, tracing_mode="fake")(*inputs).graph.nodes))


class TestOpCosts(TestCase):
    def test_matmul(self):
        self.assertEqual(flops(torch.mm, torch.ones(3, 5), torch.ones(5, 7)), 210)

    def test_attention_is_priced_on_the_cpu(self):
        q = torch.ones(4, 1, 256, 32)
        got = flops(lambda q: F.scaled_dot_product_attention(q, q, q), q)
        self.assertEqual(got, 2 * 2 * 4 * 256 * 256 * 32)

    def test_an_op_whose_formula_refuses_its_arguments(self):
        a, b = torch.ones(2, 3, 5), torch.ones(2, 5, 7)
        refuse = mock.Mock(side_effect=TypeError)
        call_flops.cache_clear()
        with mock.patch.dict(flop_registry, {torch.ops.aten.bmm: refuse}):
            self.assertEqual(flops(torch.bmm, a, b), 420)
        refuse.assert_called_once()

    def test_slow_arithmetic_costs_more_than_its_traffic(self):
        def seconds(fn, fused):
            graph = make_fx(fn, tracing_mode="fake")(torch.ones(256, 256)).graph
            call = KernelCall.of_node(Sizes(graph), graph.output_node().args[0])
            return call_seconds(call, 0, fused)

        def double(x):
            return x * 2

        self.assertLess(10 * seconds(double, True), seconds(lambda x: x.exp(), True))
        draw = seconds(lambda x: torch.rand_like(x), False)
        self.assertLess(10 * seconds(double, False), draw)

    def test_an_integer_matmul(self):
        a, b = (torch.ones(s, dtype=torch.int8) for s in ((32, 16), (16, 8)))
        self.assertEqual(flops(torch._int_mm, a, b), 2 * 32 * 16 * 8)

    def test_an_opaque_op_is_not_cheap(self):
        @torch.library.custom_op("ac_costs::_flash_attn_forward", mutates_args=())
        def attention(
            q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
        ) -> torch.Tensor:
            return q.clone()

        @torch.library.custom_op("ac_costs::kernel", mutates_args=())
        def kernel(x: torch.Tensor) -> torch.Tensor:
            return x.clone()

        attention.register_fake(lambda q, k, v: torch.empty_like(q))
        kernel.register_fake(torch.empty_like)
        q, x = torch.ones(2, 256, 4, 32), torch.ones(256, 64)
        heads = q.transpose(1, 2)
        want = flops(lambda q: F.scaled_dot_product_attention(q, q, q), heads)
        self.assertEqual(flops(lambda q: attention(q, q, q), q), want)
        self.assertGreater(flops(kernel, x), flops(torch.mm, x, x[:64]))


if __name__ == "__main__":
    run_tests()
