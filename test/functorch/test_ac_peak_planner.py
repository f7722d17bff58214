# Owner(s): ["module: functorch"]
import contextlib
import itertools
import random
import re
import unittest
from unittest import mock

import torch
import torch.nn.functional as F
from ac_budget_utils import assert_same_step, measured_peak, mlp, mlp_inputs, train_step
from ac_planner_utils import planner_warnings, refusal, UNSLICED
from torch._functorch import config, partitioners
from torch._functorch._activation_checkpointing.inductor import order
from torch._functorch._activation_checkpointing.peak.space import PlanSpace
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)
from torch.utils.checkpoint import (
    checkpoint,
    CheckpointPolicy,
    create_selective_checkpoint_contexts,
)


def block(x, up, down, table):
    return x + F.dropout(F.gelu(F.layer_norm(x, (32,)) @ up * table) @ down, 0.1)


def residual(x, *weights, wrap=lambda fn, *args: fn(*args)):
    table = x[:, :1].cos()  # live throughout, like a rotary table
    for up, down in zip(weights[::2], weights[1::2]):
        x = wrap(block, x, up, down, table)
    return x.square().mean()


def attention(x, *weights):
    x = x.view(4, 1, -1, 32)
    memory = (x @ weights[0]).tanh()  # an encoder's output
    for weight in weights[1:]:
        x = x + F.scaled_dot_product_attention(x @ weight, memory, memory)
    return x.square().mean()


def unet(x, *weights):
    x, skips = x.view(4, 16, 16, 32).permute(0, 3, 1, 2).contiguous(), []
    for weight in weights[:3]:
        skips.append(x := F.conv2d(x, weight[..., None, None]).relu())
    for weight in weights[3:6]:
        x = F.conv2d(F.group_norm(x + skips.pop(), 4), weight[..., None, None]).tanh()
    return x.square().mean()


NETS = {"residual": residual, "attention": attention, "unet": unet}
INPUTS = mlp_inputs(layers=12, batch=1024)


def planned(net, inputs=INPUTS, budget=0.0, backend="aot_eager", **settings):
    """An unsliced step under the planner, with its search and the plan it picked."""
    found, decide = [], PlanSpace.decide

    def spy(space, plan):
        search = space.search(plan.variant)
        is_default = plan == space.default
        found[:] = search, search.default if is_default else search.score(plan.saved)
        return decide(space, plan)

    with mock.patch.object(PlanSpace, "decide", spy):
        step = train_step(net, inputs, backend, budget, "peak", **settings)
    return step, *found


@config.patch(UNSLICED)
@instantiate_parametrized_tests
class TestPeakPlanner(TestCase):
    @parametrize("name", list(NETS))
    def test_the_estimate_is_the_measured_peak(self, name):
        want = train_step(NETS[name], INPUTS, "aot_eager")
        peaks = [measured_peak(want.run)]
        for budget in (0.5, 0.0):
            step, _, plan = planned(NETS[name], budget=budget)
            assert_same_step(step, want)
            peaks.append(measured_peak(step.run))
            self.assertLessEqual(peaks[-1], 1.02 * plan.peak)
            self.assertGreaterEqual(peaks[-1], 0.9 * plan.peak)
        self.assertTrue(peaks[0] > peaks[1] > peaks[2], peaks)

    def test_limit_holds_under_inductor(self):
        inputs = mlp_inputs(layers=6, batch=1024)
        want = train_step(residual, inputs, "inductor")
        limit = int(0.7 * measured_peak(want.run))
        step, *_ = planned(
            residual, inputs, backend="inductor", activation_memory_peak_limit=limit
        )
        assert_same_step(step, want)
        self.assertLessEqual(measured_peak(step.run), 1.02 * limit)

    def test_beats_checkpointing_every_block_and_the_knapsack(self):
        def by_hand(*args):
            return residual(*args, wrap=lambda *a: checkpoint(*a, use_reentrant=False))

        lowest = measured_peak(planned(residual)[0].run)
        self.assertLessEqual(
            lowest, 1.05 * measured_peak(train_step(by_hand, INPUTS, None).run)
        )
        for budget in (0.0, 0.1, 0.3):
            stock = train_step(residual, INPUTS, "aot_eager", budget)
            limit = measured_peak(stock.run)
            self.assertLess(lowest, limit)
            ours = planned(residual, activation_memory_peak_limit=limit)[0]
            self.assertLess(len(ours.backward_ops("mm")), len(stock.backward_ops("mm")))

    def check_floor(self, block, inputs, backend):
        def net(x, *weights, wrap=lambda fn, *args: fn(*args)):
            for weight in weights:
                x = wrap(block, x, weight)
            return x.square().mean()

        def by_hand(*args):
            return net(*args, wrap=lambda *a: checkpoint(*a, use_reentrant=False))

        lowest = refusal(lambda: train_step(net, inputs, backend)).lowest
        self.assertLess(
            lowest, 1.05 * measured_peak(train_step(by_hand, inputs, None).run)
        )

    def test_a_constant_is_not_held_through_the_backward(self):
        def block(x, weight):  # the gradient of cumprod starts from zeros
            h = x @ weight
            return x + (h + 5).sigmoid().cumprod(0) * h.tanh().cumsum(0) / 16

        self.check_floor(block, mlp_inputs(layers=5, batch=2048), "aot_eager")

    def test_inductor_holds_one_gradient_of_a_residual_stream(self):
        weights = [torch.randn(64, 32, 3, requires_grad=True) for _ in range(7)]
        self.check_floor(
            lambda x, weight: x + F.glu(F.conv1d(x, weight, padding=2, dilation=2), 1),
            [torch.randn(4, 32, 2048), *weights],
            "inductor",
        )

    def test_a_lower_limit_never_gives_a_higher_peak(self):
        _, search, lowest = planned(residual)
        span = search.default.peak - lowest.peak
        limits = [lowest.peak + span * i // 60 for i in range(61)]
        peaks = [search.best_under(limit).peak for limit in limits]
        self.assertEqual(peaks, sorted(peaks))
        self.assertTrue(all(peak <= limit for peak, limit in zip(peaks, limits)))
        self.assertGreater(len(set(peaks)), 8)

    def test_default_plan_stands_at_budget_one_and_when_it_fits(self):
        want = str(train_step(residual, INPUTS, "aot_eager").backward)
        self.assertEqual(str(planned(residual, budget=1.0)[0].backward), want)
        # The limit selects the planner, and overrides the fraction.
        got = train_step(
            residual, INPUTS, "aot_eager", 0.0, activation_memory_peak_limit="1GB"
        )
        self.assertEqual(str(got.backward), want)

    def test_error_names_a_limit_that_works(self):
        with self.assertRaisesRegex(
            RuntimeError, "lowest peak that the planner"
        ) as caught:
            train_step(
                residual, INPUTS, "aot_eager", activation_memory_peak_limit="1KiB"
            )
        advice = re.search(r"limit to '(.*?)'", str(caught.exception))[1]
        step = train_step(
            residual, INPUTS, "aot_eager", activation_memory_peak_limit=advice
        )
        lowest = caught.exception.inner_exception.lowest
        self.assertEqual(measured_peak(step.run), lowest, rtol=0.01, atol=0)

    def test_user_checkpoints_and_policies_are_honoured(self):
        def policy(ctx, op, *args, **kwargs):
            if op is torch.ops.aten.mm.default:
                return CheckpointPolicy.MUST_SAVE
            return CheckpointPolicy.MUST_RECOMPUTE

        def context():
            return create_selective_checkpoint_contexts(policy)

        def net(x, *weights):
            def region(h):
                return (h @ weights[0]).erf().sinh()

            x = checkpoint(region, x, use_reentrant=False, context_fn=context)
            return residual(x, *weights)

        want = train_step(net, INPUTS, "aot_eager")
        for budget in (0.0, 0.9):
            step = planned(net, budget=budget)[0]
            assert_same_step(step, want)
            saved = {node.name for node in step.saved()}
            self.assertEqual(saved & {"mm", "erf", "sinh"}, {"mm"})

    def test_dynamic_shapes_plan_for_the_hint_and_add_no_guard(self):
        step, _, plan = planned(mlp(), dynamic=True)
        self.assertLessEqual(measured_peak(step.run), 1.02 * plan.peak)
        larger = mlp_inputs(layers=12, batch=1500)
        with torch.compiler.set_stance("fail_on_recompile"):
            got = step.run(larger)
        self.assertEqual(got[1], train_step(mlp(), larger, None).grads)

    def test_convolution_whose_padding_is_symbolic(self):
        def net(x, w):
            return F.conv2d(x.sin(), w, padding=x.size(2) - x.size(3)).square().mean()

        inputs = [torch.randn(2, 4, 12, 9), torch.randn(5, 4, 3, 3, requires_grad=True)]
        step = planned(net, inputs, dynamic=True)[0]
        assert_same_step(step, train_step(net, inputs, None))

    def test_forward_that_allocates_nothing(self):
        class Reverse(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.view_as(x))
            backward = staticmethod(lambda ctx, grad: -grad)

        step, search, plan = planned(
            Reverse.apply, [torch.ones((), requires_grad=True)]
        )
        self.assertEqual((step.grads[0].item(), plan is search.default), (-1, True))

    def test_backward_that_holds_only_views(self):
        inputs = [torch.ones(4, 4, requires_grad=True)] * 2
        for net in (lambda a, b: (a + b).sum(), lambda a, b: torch.cat([a, b]).sum()):
            assert_same_step(planned(net, inputs)[0], train_step(net, inputs, None))

    def test_custom_op_named_like_attention(self):
        @torch.library.custom_op("ac_peak::flash_attention", mutates_args=())
        def packed(qkv: torch.Tensor) -> torch.Tensor:
            return qkv.cos()

        packed.register_fake(torch.empty_like)
        net = mlp(lambda h: h * packed(h.detach()))
        assert_same_step(planned(net)[0], train_step(net, INPUTS, None))

    def test_estimator_is_honoured(self):
        def redone_when_costly(costly):
            def estimate(node):
                return 1000 if costly in str(node.target) else 1

            with mock.patch.object(partitioners, "estimate_runtime", estimate):
                settings = {"activation_memory_budget_runtime_estimator": "testing"}
                step = planned(residual, budget=0.3, **settings)[0]
            return len(step.backward_ops("gelu.default")), len(step.backward_ops("mm"))

        gelu, mm = redone_when_costly("gelu"), redone_when_costly("mm")
        self.assertTrue(gelu[0] < mm[0] and gelu[1] > mm[1], (gelu, mm))

    def test_inductor_keeps_the_planned_order(self):
        def net(x, *weights):
            table = x.cos()  # two layers' kernels that read it would be fused
            for a, b in zip(weights[::2], weights[1::2]):
                x = x + ((x @ a) * table @ b).sin() @ b
            return x.square().mean()

        inputs = mlp_inputs(layers=8, batch=2048)
        kept = measured_peak(planned(net, inputs, backend="inductor")[0].run)
        with mock.patch.object(order, "planned_order", contextlib.nullcontext):
            free = measured_peak(planned(net, inputs, backend="inductor")[0].run)
        self.assertLess(kept, free)

    def blocks_one_by_one(self, **settings):
        torch._dynamo.reset()
        compiled = torch.compile(block, backend="aot_eager")

        def step():
            x = INPUTS[0].clone().requires_grad_()
            for up, down in zip(INPUTS[1::2], INPUTS[2::2]):
                x = compiled(x, up, down, INPUTS[0][:, :1])
            torch.autograd.grad(x.sum(), INPUTS[1:])

        with config.patch(settings), planner_warnings() as warnings:
            step()
            return measured_peak(step), warnings

    def test_blocks_compiled_one_by_one(self):
        stock, warnings = self.blocks_one_by_one(activation_memory_budget=0.0)
        self.assertEqual(warnings, [])
        ours, (warning,) = self.blocks_one_by_one(
            activation_memory_budget=0.0, activation_memory_budget_solver="peak"
        )
        self.assertLessEqual(ours, stock)
        self.assertIn("step_memory_limit", warning)

    def test_saved_tensor_hooks_are_warned_of(self):
        step = planned(mlp(), mlp_inputs(), activation_memory_peak_limit="1GiB")[0]
        hooks = torch.Tensor.bfloat16, torch.Tensor.float
        with planner_warnings() as warnings:
            step.run()
            self.assertEqual(warnings, [])
            with torch.autograd.graph.saved_tensors_hooks(*hooks):
                step.run()
        self.assertIn("Saved-tensor hooks", warnings[0])

    def test_a_retained_graph_is_warned_of(self):
        x = torch.randn(64, 64, requires_grad=True)
        with (
            config.patch(activation_memory_peak_limit="1GiB"),
            planner_warnings() as got,
        ):
            loss = torch.compile(lambda x: (x @ x).sin().sum(), backend="aot_eager")(x)
            loss.backward(retain_graph=True)
        self.assertRegex(got[0], "retain_graph=True.*can be passed")

    def test_a_refusal_names_what_sets_the_floor(self):
        def net(x, w):
            logits = x @ w.repeat(1, 16)
            return logits.square().mean(), logits

        text = str(
            refusal(lambda: torch.compile(net, backend="aot_eager")(*INPUTS[:2]))
        )
        self.assertRegex(text, r"Input shapes: .*\[1024, 32\]")
        self.assertRegex(text, r"2.00MiB: 1 x \[1024, 512\] \w+ \(")
        self.assertIn("The caller is assumed to keep", text)

    @unittest.skipUnless(
        hasattr(torch.autograd.graph, "region_activation_memory_budget"),
        "needs regions",
    )
    def test_a_regions_budget_stands_under_a_generous_limit(self):
        def net(*args):
            with torch.autograd.graph.region_activation_memory_budget(0.0):
                return mlp()(*args)

        step = train_step(net, INPUTS, "aot_eager", activation_memory_peak_limit="1GiB")
        self.assertEqual(step.extra_bytes(), 0)

    def test_random_draws_keep_their_order_under_inductor(self):
        @torch.library.custom_op(
            "ac_peak::noise", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
        )
        def noise(like: torch.Tensor) -> torch.Tensor:
            return torch.rand_like(like)

        noise.register_fake(torch.empty_like)

        def net(state, x, *weights):
            early = noise(x)
            h = F.rrelu(x @ weights[0], training=True)
            state.normal_()
            return mlp()((h @ weights[1]).sin() + state, *weights) * (early * h).mean()

        inputs = [torch.zeros(256, 32), *mlp_inputs(layers=2)]
        want = train_step(net, inputs, "inductor")
        assert_same_step(planned(net, inputs, backend="inductor")[0], want)

    def test_gap_to_the_optimum_over_every_plan(self):
        worst_peak = worst_cost = 0
        for seed in range(12):
            rng = random.Random(seed)
            widths = [rng.choice([16, 32, 64, 128]) for _ in range(7)]
            skips = [rng.random() < 0.3 for _ in widths]
            inputs = [torch.randn(512, widths[0])]
            inputs += [
                torch.randn(s, requires_grad=True) for s in itertools.pairwise(widths)
            ]

            def net(x, *weights, skips=skips):
                earlier = {}
                for weight, skip in zip(weights, skips):
                    x = x @ weight
                    x = x * earlier.get(x.shape[1], x) if skip else x.sin()
                    earlier[x.shape[1]] = x
                return x.sum()

            _, search, lowest = planned(net, inputs)
            choices = sorted(search.graph.savable - search.graph.results)
            every_plan = sorted(
                (estimate.peak, estimate.cost)
                for count in range(len(choices) + 1)
                for saved in itertools.combinations(choices, count)
                for estimate in [search.estimate(frozenset(saved))]
            )
            worst_peak = max(worst_peak, lowest.peak / every_plan[0][0] - 1)
            forward, optimum = search.estimate(frozenset()).cost, float("inf")
            for peak, cost in every_plan:
                if cost < optimum and lowest.peak <= peak < search.default.peak:
                    optimum = cost
                    gap = (
                        search.estimate(search.best_under(peak).saved).cost - optimum
                    ) / forward
                    worst_cost = max(worst_cost, gap)
        self.assertLessEqual(worst_peak, 0.001)
        self.assertLessEqual(worst_cost, 0.001)


if __name__ == "__main__":
    run_tests()
