# Owner(s): ["module: functorch"]
import torch
import torch.nn.functional as F
from torch._functorch._activation_checkpointing.backends.costs import op_flops
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_utils import run_tests, TestCase


def flops(fn, *inputs):
    return sum(map(op_flops, make_fx(fn, tracing_mode="fake")(*inputs).graph.nodes))


class TestOpCosts(TestCase):
    def test_matmul(self):
        self.assertEqual(flops(torch.mm, torch.ones(3, 5), torch.ones(5, 7)), 210)

    def test_attention_is_priced_on_the_cpu(self):
        q = torch.ones(4, 1, 256, 32)
        got = flops(lambda q: F.scaled_dot_product_attention(q, q, q), q)
        self.assertEqual(got, 2 * 2 * 4 * 256 * 256 * 32)


if __name__ == "__main__":
    run_tests()
