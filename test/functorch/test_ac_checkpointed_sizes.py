# Owner(s): ["module: functorch"]
import torch
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.utils.checkpoint import checkpoint


class TestCheckpointedSizes(TestCase):
    def test_random_op_with_a_dynamic_shape(self):
        # Inductor replaces randn, and copies its recompute tag to every node that the
        # replacement reads. One of those is the input that holds the batch size.
        def region(x):
            noise = torch.randn(x.shape)
            return x * noise

        def net(x):
            return checkpoint(region, x, use_reentrant=False)

        compiled = torch.compile(net, dynamic=True, fullgraph=True)
        for batch in (24, 40):
            x = torch.ones(batch, 16, requires_grad=True)
            noise = compiled(x)
            noise.sum().backward()
            self.assertEqual(x.grad, noise)


if __name__ == "__main__":
    run_tests()
