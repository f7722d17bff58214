# Owner(s): ["module: functorch"]
import random

import torch
import torch.nn.functional as F
from ac_budget_utils import measured_peak, mlp_inputs
from ac_planner_utils import planner_warnings, refusal, UNSLICED
from torch._dynamo.utils import counters
from torch._functorch import config
from torch.testing._internal.common_utils import (
    run_tests,
    TestCase,
)


WEIGHTS = mlp_inputs(layers=8)[1:]


def net(x, layers=8):
    for weight in WEIGHTS[:layers]:
        x = F.gelu(x @ weight)
    return x.square().mean()


def shallow(x):
    return net(x, 4)


@config.patch(enable_autograd_cache=False, **UNSLICED)
class TestPeakSizes(TestCase):
    def peaks(self, limit, batches, fn=net, backend="aot_eager", **options):
        torch._dynamo.reset()
        counters.clear()
        compiled = torch.compile(fn, backend=backend, fullgraph=True, **options)

        def step(x):
            torch.autograd.grad(compiled(x), WEIGHTS, allow_unused=True)

        peaks = []
        with config.patch(activation_memory_peak_limit=limit):
            for batch in batches:
                x = batch if torch.is_tensor(batch) else torch.randn(*batch, 32)
                step(x)
                peaks.append(measured_peak(lambda x=x: step(x)))
        self.assertLessEqual(max(peaks), limit)
        return peaks, counters["aot_autograd"]["total"]

    def lowest(self, *batch, fn=net):
        x = torch.randn(*batch, 32)
        return refusal(lambda: torch.compile(fn, backend="aot_eager")(x)).lowest

    def test_lengths_over_a_range_of_16_fit_in_few_compiles(self):
        limit, rng = int(1.1 * self.lowest(4000)), random.Random(0)
        lengths = [rng.randint(250, 4000) for _ in range(14)]
        for order in (lengths, sorted([250, 300, 600, 4000, *lengths])):
            with planner_warnings() as warnings:
                peaks, compiles = self.peaks(limit, [(length,) for length in order])
            self.assertLessEqual(compiles, 6)
            self.assertGreater(max(peaks), 0.85 * limit)
            self.assertEqual(warnings, [])

    def test_a_longer_batch_under_inductor(self):
        limit = self.lowest(2048, fn=shallow)
        self.peaks(limit, [(1024,), (2048,)], shallow, "inductor", dynamic=True)

    def test_batches_of_equal_size_and_any_shape_share_a_plan(self):
        shapes = [(2**i, 2 ** (11 - i)) for i in range(1, 11)]
        self.assertLessEqual(self.peaks(int(1.1 * self.lowest(2048)), shapes)[1], 2)

    def test_dynamo_does_not_give_up(self):
        with torch._dynamo.config.patch(recompile_limit=2):
            shapes = [(rows,) for rows in (8, 9, 10, 11)]
            self.assertEqual(self.peaks(2**20, shapes, shallow, dynamic=False)[1], 4)

    def test_a_marked_range_is_planned_for_its_end(self):
        batches = [torch.randn(rows, 32) for rows in (100, 3000)]
        torch._dynamo.mark_dynamic(batches[0], 0, min=2, max=3000)
        self.assertEqual(self.peaks(int(1.1 * self.lowest(3000)), batches)[1], 1)

    @torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
    def test_routed_rows_fit_or_are_warned_of(self):
        def routed(x):
            return net(x[(x[:, 0] > -0.5).nonzero()[:, 0]])

        for share, count in ((1.4, 0), (0.95, 1)):
            limit = int(share * self.lowest(8192))
            with planner_warnings() as warnings:
                self.peaks(limit, [(8192,)], routed)
            self.assertEqual(sum("torch._check" in w for w in warnings), count)

    @torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
    def test_rows_that_are_selected_twice_are_not_refused(self):
        def routed(x):
            first, second = ((x[:, 0] > 1.5).nonzero()[:, 0] for _ in range(2))
            return net(x[first]) + net(x[second] + 1)

        with planner_warnings() as warnings:
            self.peaks(self.lowest(8192) // 2, [(8192,)], routed)
        self.assertEqual(sum("torch._check" in w for w in warnings), 1)

    @torch._dynamo.config.patch(capture_scalar_outputs=True)
    def test_a_guessed_size_is_warned_of(self):
        def repeated(x):
            rows = x.sum().long().abs().item()
            torch._check(rows >= 2)
            return net(torch.ones(rows, 32))

        with planner_warnings() as warnings:
            self.peaks(2**24, [torch.ones(40)], repeated)
        self.assertRegex(warnings[0], "4096.*torch._check")


if __name__ == "__main__":
    run_tests()
