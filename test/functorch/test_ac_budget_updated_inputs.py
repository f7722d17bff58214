# Owner(s): ["module: functorch"]
from unittest import mock

import torch
import torch.nn.functional as F
from ac_budget_utils import (
    assert_same_step,
    BACKENDS,
    CAN_UPDATE_TWICE,
    CountBackwards,
    mlp,
    mlp_inputs,
    train_step,
)
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


RULE = "torch._functorch._activation_checkpointing.constraints.UpdatedInputs"
READS = {
    "matmul": lambda x, w, state: x @ state @ w,
    "pointwise": lambda x, w, state: (
        (x @ w).view(-1, 32, 32).mul(state.exp()).flatten(0, 1)
    ),
    "clone": lambda x, w, state: x @ w @ state.clone().t(),
    "broadcast": lambda x, w, state: x @ w + state[1],
}


def reads_then_updates(read):
    def net(state, x, first, *weights):
        x = read(x, first, state).sin()
        with torch.no_grad():
            state.mul_(0.5).add_(x[: len(state)].abs())
        return mlp()(x, *weights)

    return net


@instantiate_parametrized_tests
class TestUpdatedInputs(TestCase):
    @parametrize("read", list(READS))
    @parametrize("backend", BACKENDS)
    def test_gradients_match_eager(self, read, backend):
        net, inputs = reads_then_updates(READS[read]), [torch.eye(32), *mlp_inputs()]
        want = train_step(net, inputs, None)
        for budget in (0.0, 0.5, 1.0) if backend == "aot_eager" else (0.0, 1.0):
            assert_same_step(train_step(net, inputs, backend, budget), want)

    @parametrize("backend", BACKENDS)
    def test_batch_norm_and_its_statistics(self, backend):
        def net(mean, var, x, *weights):
            x = x @ weights[0] - mean
            x = F.batch_norm(x, mean, var, training=True, momentum=0.5) * var.clone()
            return mlp()(x, *weights)

        inputs = [torch.full((32,), 0.3), torch.ones(32), *mlp_inputs()]
        want = train_step(net, inputs, None)
        assert_same_step(train_step(net, inputs, backend, 0.0), want)

    @parametrize("backend", BACKENDS)
    def test_assignment_to_data(self, backend):
        def net(center, x, first, *weights):
            x = x @ first
            loss = mlp()((x - center).tanh(), *weights)
            center.data = center / 2 + x.detach().abs().mean(0)
            return loss

        inputs = [torch.ones(32), *mlp_inputs()]
        want = train_step(net, inputs, None)
        assert_same_step(train_step(net, inputs, backend, 0.0), want)

    @torch._dynamo.config.patch(capture_scalar_outputs=True)
    def test_counter_read_with_item(self):
        def net(count, x, *weights):
            for weight in weights:
                count += 1
                x = (x @ weight * count.item()).sin()
            return x.square().mean()

        inputs = [torch.tensor(0), *mlp_inputs(layers=2)]
        want = train_step(net, inputs, None)
        assert_same_step(train_step(net, inputs, "aot_eager", 0.0), want)

    def test_input_that_needs_a_gradient(self):
        def update(h, w):
            out = (h.exp() @ w).sin()
            h.mul_(2)
            return out

        def grads(fn):
            x, w = mlp_inputs(layers=1)
            h = x @ w
            return torch.autograd.grad(fn(h, w).sum() + h.sum(), w)

        with torch._functorch.config.patch(activation_memory_budget=0.0):
            got = grads(torch.compile(update, backend="aot_eager"))
        self.assertEqual(got, grads(update), atol=1e-3, rtol=1e-4)

    @parametrize("backend", BACKENDS)
    def test_buffer_that_the_backward_updates(self, backend):
        def net(x, w, state):
            for _ in range(3):
                x = F.gelu(x @ w + state)
            return CountBackwards.apply(x, state).square().mean()

        def two_forwards(fn):
            (x, w), state = mlp_inputs(layers=1), torch.zeros(32)
            if not CAN_UPDATE_TWICE:
                return [torch.autograd.grad(fn(h, w, state), w) for h in (x, -x)], state
            return torch.autograd.grad(fn(x, w, state) + fn(-x, w, state), w), state

        for budget in (0.0, 0.4, 1.0) if backend == "aot_eager" else (1.0,):
            torch._dynamo.reset()
            with torch._functorch.config.patch(activation_memory_budget=budget):
                got = two_forwards(torch.compile(net, backend=backend, fullgraph=True))
            self.assertEqual(got, two_forwards(net))

    def test_input_made_in_inference_mode(self):
        def net(features, x, first, *weights):
            return mlp()(x @ first + features, *weights)

        with torch.inference_mode():
            features = torch.randn(256, 32)
        inputs = mlp_inputs()
        want = torch.autograd.grad(net(features, *inputs), inputs[1:])
        with torch._functorch.config.patch(activation_memory_budget=0.0):
            loss = torch.compile(net, backend="aot_eager")(features, *inputs)
        self.assertEqual(torch.autograd.grad(loss, inputs[1:]), want)

    def test_view_by_storage_offset(self):
        def net(state, x):
            loss = (x * state.as_strided((4, 4), (1, 1), 8).clone()).sin().sum()
            state.add_(1)
            return loss

        def grad(fn):
            x = torch.ones(4, 4, requires_grad=True)
            return torch.autograd.grad(fn(torch.arange(32.0)[8:16], x), x)

        with torch._functorch.config.patch(activation_memory_budget=0.0):
            self.assertEqual(grad(torch.compile(net, backend="aot_eager")), grad(net))

    def test_a_small_read_does_not_copy_a_large_buffer(self):
        def net(bank, x, w):
            loss = ((x @ w) * bank[0].exp()).sin().sum()
            bank.add_(1)
            return loss

        inputs = [torch.zeros(4096, 32), *mlp_inputs(layers=1)]
        got = train_step(net, inputs, "aot_eager", 0.0)
        assert_same_step(got, train_step(net, inputs, None))
        self.assertLess(max(n.meta["val"].numel() for n in got.saved()), 4096 * 32)

    def test_the_default_plan_is_untouched_unless_it_reads_the_buffer(self):
        def batch_norm(mean, var, x, *weights):
            x = F.batch_norm(x @ weights[0], mean, var, training=True)
            return mlp(F.dropout)(x, *weights)

        def stock_step(net, inputs):
            with mock.patch(f"{RULE}.repair"):
                return train_step(net, inputs, "aot_eager_decomp_partition")

        for net, buffers in (
            (batch_norm, [torch.zeros(32), torch.ones(32)]),
            (reads_then_updates(READS["matmul"]), [torch.eye(32)]),
        ):
            inputs = [*buffers, *mlp_inputs()]
            got = train_step(net, inputs, "aot_eager_decomp_partition")
            self.assertEqual(str(got.backward), str(stock_step(net, inputs).backward))

        net, inputs = (
            reads_then_updates(READS["pointwise"]),
            [torch.eye(32), *mlp_inputs()],
        )
        with self.assertRaisesRegex(Exception, "relative error|modified by an inplace"):
            assert_same_step(stock_step(net, inputs), train_step(net, inputs, None))


if __name__ == "__main__":
    run_tests()
