# Owner(s): ["module: functorch"]
import torch
from ac_budget_utils import (
    BACKENDS,
    mlp,
    mlp_inputs,
    record_graphs,
    saving,
    step_with_edits,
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
