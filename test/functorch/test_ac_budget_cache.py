# Owner(s): ["module: functorch"]
import torch
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._inductor.utils import fresh_cache
from torch.testing._internal.common_utils import run_tests, TestCase


def net(x, w):
    return (((x @ w) @ w) @ w).sum()


class TestBudgetCacheKey(TestCase):
    def hits_cache(self, **settings):
        torch._dynamo.reset()
        counters.clear()
        x, w = torch.ones(64, 8), torch.ones(8, 8, requires_grad=True)
        with config.patch(settings):
            torch.compile(net)(x, w).backward()
        return counters["aot_autograd"]["autograd_cache_hit"] == 1

    @config.patch(enable_autograd_cache=True, activation_memory_budget=0.5)
    @torch._inductor.config.patch(fx_graph_cache=True)
    def test_a_changed_setting_misses_and_a_repeated_one_hits(self):
        with fresh_cache():
            for settings in (
                {},
                {"activation_memory_budget_solver": "greedy"},
                {"activation_memory_budget_runtime_estimator": "testing"},
            ):
                self.assertFalse(self.hits_cache(**settings), settings)
                self.assertTrue(self.hits_cache(**settings), settings)


if __name__ == "__main__":
    run_tests()
