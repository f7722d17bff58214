# Owner(s): ["module: functorch"]
import torch
import torch.nn.functional as F
from ac_planner_utils import inspect_joint
from torch._functorch._activation_checkpointing.graphs.sizes import Sizes
from torch._functorch._activation_checkpointing.rewrites.slicing.builder import Builder
from torch._functorch._activation_checkpointing.rewrites.slicing.normalize import (
    normalize,
)
from torch._functorch._activation_checkpointing.rewrites.slicing.spans import SpanFinder
from torch.testing._internal.common_utils import (
    run_tests,
    TestCase,
)


def spans(net):
    """Each span's length, and whether it computes its gradients in the forward."""

    def visit(joint):
        joint.default_plan()
        normalize(build := Builder(joint))
        joint.reclassify(build.forward)
        found = SpanFinder(Builder(joint), Sizes(joint.graph)).spans()
        return [(span.length, span.loops[0].factor is not None) for span in found]

    x, w = torch.randn(2, 100, 8), torch.randn(8, 256, requires_grad=True)
    return inspect_joint(net, [x.requires_grad_(), w], visit)


def head(x, w):
    return F.cross_entropy((x @ w).flatten(0, 1), x.argmax(-1).flatten())


class TestSpans(TestCase):
    def test_a_head_and_the_mlp_before_it(self):
        def net(x, w):
            x = F.layer_norm(x + (x @ w[:, :64]).relu() @ w[:, 64:128].t(), (8,))
            return head(x, w)

        self.assertEqual(spans(net), [(100, True), (100, False)])

    def test_two_losses_have_no_one_factor(self):
        def net(x, w):
            logits = x @ w
            return logits.logsumexp(-1).mean() * logits.square().mean()

        self.assertEqual(spans(net), [(100, False)])

    def test_one_op_between_two_that_have_no_rule(self):
        self.assertEqual(
            spans(lambda x, w: (x @ w).roll(1, 1).sin().roll(1, 1).roll(1).sum()), []
        )

    def test_rows_that_depend_on_all_the_others(self):
        def net(x, w):
            logits = x @ w
            return (logits / logits.sum()).sin().sum()

        self.assertEqual(spans(net), [])


if __name__ == "__main__":
    run_tests()
