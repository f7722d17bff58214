# Owner(s): ["module: functorch"]
"""Memory that no tensor of the joint graph stands for still has to fit the limit."""

import torch
import torch.nn.functional as F
from ac_budget_utils import measured_peak, mlp
from ac_planner_utils import refusal, UNSLICED
from torch._functorch import config
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)
from torch.utils.checkpoint import checkpoint


def convolutions(op, image, dtype=torch.float32, **options):
    def net(x, *weights):
        for weight in weights:
            x = op(x, weight, **options).relu()
        return x.sum()

    weight = (image[1], image[1] // options.get("groups", 1), *[3] * (len(image) - 2))
    return net, [image, weight, weight], dtype


def loss(op):
    return lambda x, w: op(x.t() @ w, x.t() @ x), [(8, 256), (8, 256)], torch.float32


def recurrent(x, inner, hidden):
    state = x[0]
    for row in x:
        state = torch.gru_cell(row, state, inner, hidden)
    return state.square().mean()


def decoder(x, *weights):
    for weight in weights:
        x = F.conv_transpose2d(x, weight, stride=2, padding=1).relu()
    return x.square().mean()


# The net, the shapes of its input and its weights, and their dtype.
CASES = {
    "conv2d_of_one_image": convolutions(F.conv2d, (1, 16, 32, 32)),
    "conv3d_of_one_volume": convolutions(F.conv3d, (1, 4, 16, 16, 16)),
    "conv1d_in_float64": convolutions(F.conv1d, (4, 16, 512), torch.float64),
    "dilated": convolutions(F.conv2d, (4, 8, 32, 32), torch.float64, dilation=2),
    "grouped": convolutions(F.conv2d, (4, 8, 32, 32), torch.float64, groups=2),
    "transposed": convolutions(F.conv_transpose2d, (4, 8, 32, 32), torch.float64),
    "bfloat16": convolutions(F.conv2d, (4, 16, 32, 32), torch.bfloat16),
    "decoder": (
        decoder,
        [(16, 64, 4, 4), (64, 16, 4, 4), (16, 3, 4, 4)],
        torch.float32,
    ),
    "recurrent": (recurrent, [(8, 256, 32), (96, 32), (96, 32)], torch.float32),
    "broadcast_gradient": (lambda x, w: F.gelu(w * 2).sum(), [(1,), (1024, 128)], None),
    "fft": (
        lambda x, w: torch.fft.rfft2(x * w).abs().sum(),
        [(8, 64, 64), (64,)],
        None,
    ),
    "binary_cross_entropy": loss(F.binary_cross_entropy_with_logits),
    "smooth_l1": loss(F.smooth_l1_loss),
    "sum_of_a_mask": loss(lambda a, b: a.sum() / (b > 0).sum()),
    "one_gradient_for_several_inputs": (
        lambda x, *weights: (x @ sum(weights)).tanh().mean(),
        [(8, 256), *[(256, 256)] * 4],
        torch.float32,
    ),
    "gradients_with_other_strides": (
        lambda x, a, b: (x @ torch.cat([a, b], 1)).tanh().mean(),
        [(8, 256), (256, 256), (256, 256)],
        torch.float32,
    ),
}


@config.patch(UNSLICED)
@instantiate_parametrized_tests
class TestPeakEstimate(TestCase):
    def at_the_lowest_limit(self, net, shapes, dtype, backend):
        """The measured peak over the limit, the gradients, and eager's gradients."""
        x, *weights = (torch.randn(shape, dtype=dtype) / 8 for shape in shapes)
        for weight in weights:
            weight.requires_grad_()

        def step(fn):
            for weight in weights:
                weight.grad = None
            result = fn(x, *weights)
            if isinstance(result, tuple):
                result, features = result
                features.detach().add_(1)
            result.backward()
            return [weight.grad for weight in weights]

        def compile_for(limit):
            torch._dynamo.reset()
            compiled = torch.compile(net, backend=backend, fullgraph=True)
            with config.patch(
                activation_memory_peak_limit=limit, enable_autograd_cache=False
            ):
                step(compiled)
            return compiled

        limit = self.limit = refusal(
            lambda: torch.compile(net, backend=backend)(x, *weights)
        ).lowest
        compiled = compile_for(limit)
        grads = step(compiled)  # held, or their release would lower the measurement
        return measured_peak(lambda: step(compiled)) / limit, grads, step(net)

    @parametrize("name", list(CASES))
    def test_temporaries(self, name):
        ratio, *_ = self.at_the_lowest_limit(*CASES[name], "aot_eager")
        self.assertTrue(0.95 <= ratio <= 1.01, ratio)

    def test_copy_of_a_result_that_is_saved(self):
        def net(x, first, *weights):
            features = x @ first
            return mlp()(features.relu(), *weights), features

        shapes = [(4, 256, 32), (32, 32), (32, 128), (128, 32)]
        ratio, got, want = self.at_the_lowest_limit(net, shapes, None, "aot_eager")
        self.assertEqual(got, want)
        self.assertTrue(0.9 <= ratio <= 1.02, ratio)

    def test_weights_used_twice_under_inductor(self):
        def net(x, *weights):
            def block(h, up, down):
                return h + F.gelu(h @ up) @ down

            def tower(h):
                for pair in zip(weights[::2], weights[1::2]):
                    h = checkpoint(block, h, *pair, use_reentrant=False)
                return h.square().mean()

            return tower(x[0]) + tower(x[1])

        shapes = [(2, 1024, 32), *[(32, 128), (128, 32)] * 3]
        ratio, *_ = self.at_the_lowest_limit(net, shapes, None, "inductor")
        self.assertTrue(0.9 <= ratio <= 1.02, ratio)
        x, *weights = (
            torch.randn(shape, requires_grad=len(shape) == 2) for shape in shapes
        )
        eager = measured_peak(lambda: net(x, *weights).backward())
        self.assertLess(self.limit, 1.25 * eager)

    def test_random_numbers_that_inductor_stores(self):
        def net(x, up, down, last):
            h = F.dropout(F.gelu(x @ up)) @ down
            return (F.layer_norm(h, (32,)) @ last).square().mean()

        shapes = [(1024, 32), (32, 256), (256, 32), (32, 32)]
        ratio, *_ = self.at_the_lowest_limit(net, shapes, None, "inductor")
        self.assertTrue(0.9 <= ratio <= 1.02, ratio)


if __name__ == "__main__":
    run_tests()
