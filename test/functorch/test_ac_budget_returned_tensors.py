# Owner(s): ["module: functorch"]
import torch
import torch.nn.functional as F
from ac_budget_utils import (
    assert_same_step,
    BACKENDS,
    mlp,
    mlp_inputs,
    record_graphs,
    saving,
    train_step,
)
from torch._functorch import config
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)


RESULTS = {
    "itself": lambda h: [h],
    "a_view": lambda h: [h.view(4, -1, 32)],
    "several_views": lambda h: [*h.chunk(2), h.t()[1:], h],
}
marked_mm = saving(torch.ops.aten.mm.default, lambda x, w: x @ w)


def step_with_edits(net, backend, budget=0.0):
    """The results, and the gradients after the caller has overwritten the results."""
    x, *weights = mlp_inputs(layers=4)
    torch._dynamo.reset()
    torch.manual_seed(0)
    with config.patch(activation_memory_budget=budget, enable_autograd_cache=False):
        compiled = torch.compile(net, backend=backend) if backend else net
        loss, results = compiled(x, *weights)
    before = [(result.detach().clone(), result.stride()) for result in results]
    for result in results:
        result.detach().add_(1)
    after = [result.detach() for result in results]
    return before, after, torch.autograd.grad(loss, weights)


@instantiate_parametrized_tests
class TestReturnedTensors(TestCase):
    @parametrize("name", list(RESULTS))
    @parametrize("backend", BACKENDS)
    def test_the_caller_may_edit_a_result(self, name, backend):
        def net(x, first, *weights):
            # The default plan saves the ReLU, but budget 0 stops at the marked matmul.
            h = marked_mm(x, first) if torch.compiler.is_compiling() else x @ first
            return mlp()(h.relu(), *weights), RESULTS[name](h)

        self.assertEqual(step_with_edits(net, backend), step_with_edits(net, None))

    def test_result_that_feeds_a_replayed_op(self):
        def net(x, first, second, *weights):
            h = (x @ first).sin().view(4, -1, 32) @ second
            return mlp()(F.dropout(h), *weights), [h]

        want = step_with_edits(net, None)
        for budget in (0.2, 0.4, 0.6, 0.8):
            self.assertEqual(step_with_edits(net, "aot_eager", budget), want)

    def test_beside_an_updated_buffer(self):
        def net(center, x, first, *weights):
            loss = mlp()((x @ first - center).sin(), *weights)
            center.add_(1)
            return loss.exp()  # a result that the backward reads

        inputs = [torch.ones(32), *mlp_inputs()]
        want = train_step(net, inputs, None)
        assert_same_step(train_step(net, inputs, "aot_eager", 0.99), want)

    def test_what_the_default_plan_saves_is_not_copied(self):
        def net(x, first, *weights):
            h = marked_mm(x, first)
            return mlp()(h, *weights), h

        with (
            config.patch(activation_memory_budget=0.0, enable_autograd_cache=False),
            record_graphs() as graphs,
        ):
            torch.compile(net, backend="aot_eager")(*mlp_inputs())
        self.assertNotIn("aten.copy", str(graphs[0]))


if __name__ == "__main__":
    run_tests()
