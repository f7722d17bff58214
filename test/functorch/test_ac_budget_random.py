# Owner(s): ["module: functorch"]
import torch
import torch.nn.functional as F
from ac_budget_utils import assert_same_step, BACKENDS, mlp, mlp_inputs, train_step
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)
from torch.utils.checkpoint import checkpoint


aten = torch.ops.aten
NOISES = {
    "dropout": lambda h: F.dropout(h, 0.5),
    "randn": lambda h: h + torch.randn(h.shape),
    "bernoulli": lambda h: h * torch.empty_like(h).bernoulli_(0.5),
    "exponential": lambda h: h * torch.empty_like(h).exponential_(),
    "permutation": lambda h: h[:, torch.randperm(h.shape[1])],
    "checkpointed": lambda h: checkpoint(F.dropout, F.dropout(h), use_reentrant=False),
}


@torch.library.custom_op(
    "ac_budget::noise", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def custom_noise(like: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(like)


custom_noise.register_fake(torch.empty_like)


@instantiate_parametrized_tests
class TestRandomOps(TestCase):
    def check(self, net, inputs, backend, budgets):
        want = train_step(net, inputs, backend)
        for budget in budgets:
            got = train_step(net, inputs, backend, budget)
            assert_same_step(got, want)
        return got

    @parametrize("noise", list(NOISES))
    @parametrize("batch", [32, 256])  # results smaller, and larger, than an RNG state
    def test_aot_eager(self, noise, batch):
        inputs = mlp_inputs(batch=batch)
        self.check(mlp(NOISES[noise]), inputs, "aot_eager", (0.0, 0.1, 0.5, 0.9))

    @parametrize("noise", ["dropout", "randn", "bernoulli", "checkpointed"])
    def test_inductor(self, noise):
        budgets = {"dropout": (0.0, 0.1), "randn": (0.9,)}.get(noise, (0.0,))
        # A budget between 0 and 1 needs more layers to choose among.
        inputs = mlp_inputs(layers=3 if any(budgets) else 2)
        got = self.check(mlp(NOISES[noise]), inputs, "inductor", budgets)
        self.assertEqual(got.backward_ops("inductor_seed"), [])

    @torch._inductor.config.patch(fallback_random=True)
    def test_inductor_with_eager_random_ops(self):
        def net(x, w):
            for _ in range(2):
                x = F.dropout(F.conv2d(x, w, padding=1).tanh(), 0.5)
            return x.square().mean()

        w = (torch.randn(16, 16, 3, 3) / 12).requires_grad_()
        self.check(net, [torch.randn(4, 16, 8, 8), w], "inductor", (0.0,))

    @parametrize("backend", BACKENDS)
    def test_budget_zero_saves_no_mask(self, backend):
        inputs = mlp_inputs()
        got = train_step(mlp(NOISES["dropout"]), inputs, backend, 0.0)
        self.assertLessEqual(got.extra_bytes(), 3 * torch.get_rng_state().numel())

    def test_replay_leaves_the_generator_where_it_was(self):
        states = []
        for budget in (0.0, 1.0):
            train_step(mlp(NOISES["dropout"]), mlp_inputs(), "aot_eager", budget)
            states.append(torch.get_rng_state())
        self.assertEqual(*states)

    def test_tagged_custom_op_is_saved(self):
        net = mlp(lambda h: h * custom_noise(h.detach()))
        got = self.check(net, mlp_inputs(), "aot_eager", (0.3, 0.0))
        self.assertEqual(got.backward_ops("noise.default"), [])

    def test_custom_op_with_a_dropout_rate_and_no_tag(self):
        @torch.library.custom_op("ac_budget::mask_of", mutates_args=())
        def mask_of(like: torch.Tensor, dropout_p: float) -> torch.Tensor:
            return F.dropout(torch.ones_like(like), dropout_p)

        mask_of.register_fake(lambda like, dropout_p: torch.empty_like(like))
        for rate, redone in ((0.5, 0), (0.0, 3)):
            net = mlp(lambda h, rate=rate: h * mask_of(h.detach(), rate))
            got = self.check(net, mlp_inputs(), "aot_eager", (0.3, 0.0))
            self.assertEqual(len(got.backward_ops("mask_of")), redone)

    def test_checkpointed_custom_op_keeps_its_default_plan(self):
        def noisy(h):
            return checkpoint(
                lambda h: h * custom_noise(h.detach()), h, use_reentrant=False
            )

        got = self.check(mlp(noisy), mlp_inputs(), "aot_eager", (0.0, 1.0))
        self.assertEqual(len(got.backward_ops("run_with_rng_state")), 3)

    def test_random_op_that_only_the_backward_reads_stays_in_its_pass(self):
        class Noisy(torch.autograd.Function):
            @staticmethod
            def forward(ctx, h):
                ctx.save_for_backward(torch.bernoulli(h.sigmoid()).mean(0))
                return h * 1.5

            @staticmethod
            def backward(ctx, grad):
                return grad * ctx.saved_tensors[0] * torch.rand_like(grad)

        net = mlp(lambda h: F.dropout(Noisy.apply(h)))
        self.check(net, mlp_inputs(), "aot_eager", (0.0, 0.3, 0.8))

    def test_random_op_inside_a_subgraph(self):
        def noise(h):
            x = h.detach()
            return h * torch.cond(x.sum() > 0, torch.rand_like, torch.randn_like, (x,))

        self.check(mlp(noise), mlp_inputs(), "aot_eager", (0.0, 0.3))

    def test_what_counts_as_random(self):
        from torch._functorch._activation_checkpointing.constraints.random_ops import (
            is_random,
            replay_state_bytes,
        )

        graph = torch.fx.Graph()
        q = graph.placeholder("q")
        attention = aten._scaled_dot_product_flash_attention_for_cpu.default
        self.assertFalse(is_random(graph.call_function(attention, (q, q, q))))
        self.assertTrue(is_random(graph.call_function(attention, (q, q, q, 0.1))))
        # A replay restores the default generator, and this op draws from another.
        node = graph.call_function(aten.bernoulli.p, (q, 0.5))
        node.meta["val"] = torch.empty(10_000)
        self.assertEqual(replay_state_bytes(node, False), torch.get_rng_state().numel())
        node.kwargs = {"generator": graph.placeholder("generator")}
        self.assertIsNone(replay_state_bytes(node, False))


if __name__ == "__main__":
    run_tests()
