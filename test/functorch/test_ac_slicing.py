# Owner(s): ["module: functorch"]
import contextlib
import functools
from unittest import mock

import torch
import torch.nn.functional as F
from ac_budget_utils import assert_same_step, measured_peak, record_graphs, train_step
from torch._functorch import config
from torch._functorch._activation_checkpointing.kernels.costs import op_flops
from torch._functorch._activation_checkpointing.peak import space
from torch._functorch._activation_checkpointing.planner import Planner
from torch._functorch._activation_checkpointing.rewrites.slicing import variants
from torch._inductor.async_compile import AsyncCompile
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)
from torch.utils.checkpoint import checkpoint


WIDTH, VOCABULARY = 16, 512


def inputs(batch=2, length=131, dtype=torch.float32):
    """Hidden states, labels of which some are ignored, and two wide matrices."""
    generator = torch.Generator().manual_seed(0)
    random = functools.partial(torch.randn, generator=generator)
    labels = torch.randint(VOCABULARY, (batch, length), generator=generator)
    labels[:, 5:20] = -100
    x, w, v = random(batch, length, WIDTH), *random(2, VOCABULARY, WIDTH) / 4
    x, w, v = (t.to(dtype).clone().requires_grad_() for t in (x, w, v))
    return [x, labels, w, v]


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), **options)


def head(**options):
    return lambda x, y, w, v: cross_entropy(x.tanh() @ w.t(), y, **options).sum()


def with_z_loss(x, y, w, v):
    logits = F.linear(x, w, v[:, 0])
    return cross_entropy(logits, y) + 0.1 * logits.logsumexp(-1).square().mean()


def distillation(x, y, w, v):
    teacher = F.softmax(x.detach() @ v.detach().t(), -1)
    return F.kl_div(F.log_softmax(x @ w.t(), -1), teacher, reduction="batchmean")


def token_log_probabilities(x, y, w, v):
    chosen = F.log_softmax(x @ w.t(), -1).gather(-1, y.clamp(min=0)[..., None])
    return F.logsigmoid(chosen.sum(1) / 100).mean()


def attention(x, y, w, v):
    q, k = (t.unflatten(-1, (2, -1)).transpose(1, 2) for t in (x @ w[:16], x @ v[:16]))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, k, is_causal=True).sin().mean()


def fused_gated_mlp(x, y, w, v):
    gate, up = (x @ w.t()).chunk(2, -1)
    return (x + (F.silu(gate) * up) @ v[:256]).sin().mean()


def in_float32(x, y, w, v):
    return cross_entropy(x @ w.t(), y)


def under_autocast(x, y, w, v):
    with torch.autocast("cpu", torch.bfloat16):
        return F.cross_entropy(F.linear(x, w).flatten(0, 1), y.flatten())


CLASS_WEIGHTS = torch.linspace(0.5, 2, VOCABULARY)
NETS = {
    "cross_entropy": head(),
    "weights_and_smoothing": head(weight=CLASS_WEIGHTS, label_smoothing=0.1),
    "summed": head(reduction="sum"),
    "unreduced": head(reduction="none"),
    "shifted": lambda x, y, w, v: cross_entropy((x @ w.t())[:, :-1], y[:, 1:]),
    "classes_first": lambda x, y, w, v: F.cross_entropy((x @ w.t()).mT, y),
    "soft_cap": lambda x, y, w, v: cross_entropy(3 * (x @ w.t() / 3).tanh(), y),
    "tied": lambda x, y, w, v: cross_entropy(F.embedding(y.abs(), w).sin() @ w.t(), y),
    "z_loss": with_z_loss,
    "perplexity": lambda x, y, w, v: (cross_entropy(x @ w.t(), y) / 8).exp(),
    "regression": lambda x, y, w, v: F.mse_loss(x @ w.t(), (x @ v.t()).detach()),
    "distillation": distillation,
    "token_log_probabilities": token_log_probabilities,
    "mlp": lambda x, y, w, v: (x + F.gelu(F.linear(x, w, v[:, 0])) @ v).sin().mean(),
    "gated_mlp": lambda x, y, w, v: (
        ((F.silu(x @ w.t()) * (x @ v.t())) @ w).sin().mean()
    ),
    "fused_gated_mlp": fused_gated_mlp,
    "attention": attention,
    "attention_written_out": lambda x, y, w, v: (
        ((x @ x.mT).softmax(-1) @ x).sin().mean()
    ),
}
ENDS_IN_A_SCALAR = "cross_entropy weights_and_smoothing shifted z_loss distillation"


@contextlib.contextmanager
def expect_slicing(expected=True):
    """Collect the spans that compiles slice. There must be some only if expected."""
    spans, finish = [], Planner.finish

    def spy(planner, *args):
        spans.extend(planner.joint.sliced)
        return finish(planner, *args)

    torch._dynamo.reset()
    with (
        mock.patch.object(Planner, "finish", spy),
        # The planner would carry on unsliced after a failure, which has to be seen.
        mock.patch.object(space, "warn_once", side_effect=AssertionError),
        config.patch(enable_autograd_cache=False),
    ):
        yield spans
    if bool(spans) != expected:
        raise AssertionError(f"sliced {spans or 'nothing'}")


def lowest_peak():
    return config.patch(
        activation_memory_budget_solver="peak", activation_memory_budget=0.0
    )


def lowest(net, tensors, backend="aot_eager", dynamic=False, sliced=True, **settings):
    """The step with the lowest peak, and the spans that it slices."""
    with expect_slicing(sliced) as spans:
        step = train_step(net, tensors, backend, 0.0, "peak", dynamic, **settings)
    return step, spans


def at_most(slices):
    """Each slice is another copy of its ops to compile."""
    return mock.patch.object(variants, "MOST_SLICES", slices)


@torch.library.custom_op("ac_slicing::mix_rows", mutates_args=())
def mix_rows(x: torch.Tensor) -> torch.Tensor:
    return x + x.flip(1)


mix_rows.register_fake(torch.empty_like)
mix_rows.register_autograd(lambda ctx, grad: mix_rows(grad))


@instantiate_parametrized_tests
class TestSlicing(TestCase):
    def check(self, net, tensors, backend="aot_eager", dynamic=False, gain=3):
        # A tangent of 1 would hide a backward that ignores it.
        want = train_step(net, tensors, None, tangent=0.5)
        got, _ = lowest(net, tensors, backend, dynamic, tangent=0.5)
        assert_same_step(got, want, tolerance=1e-5)
        self.assertLess(measured_peak(got.run), measured_peak(want.run) / gain)
        return got

    @parametrize("name", list(NETS))
    def test_gradients_and_peak(self, name):
        got = self.check(NETS[name], inputs())
        if name in ENDS_IN_A_SCALAR.split():
            self.assertEqual(got.backward_ops("mm"), [])

    @parametrize("name", ["shifted", "attention"])
    def test_inductor(self, name):
        with at_most(8):
            self.check(NETS[name], inputs(), "inductor")

    def test_inductor_compiles_a_sliced_body_once(self):
        kernels, compile = [], AsyncCompile.cpp_pybinding
        for slices in (4, 16):
            with (
                at_most(slices),
                torch._inductor.config.patch(fx_graph_cache=False),
                mock.patch.object(
                    AsyncCompile, "cpp_pybinding", autospec=True, side_effect=compile
                ) as spy,
            ):
                self.check(NETS["cross_entropy"], inputs(1, 256), "inductor", gain=2)
            kernels.append(spy.call_count)
        self.assertTrue(0 < kernels[1] <= kernels[0], kernels)

    def test_a_sliced_body_whose_symbols_were_merged(self):
        """The tokens and the labels each get a symbol, and are then found equal."""
        x, y, w, _ = inputs(1, 100)
        loss = torch.compile(lambda x, y: F.cross_entropy(x @ w.t(), y))
        x, y = x[0].detach(), y[0].clone()
        for tensor in (x, y):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with lowest_peak(), at_most(4), expect_slicing():
            got = torch.autograd.grad(loss(x, y), w)
        self.assertEqual(got, torch.autograd.grad(F.cross_entropy(x @ w.t(), y), w))

    def test_a_sliced_body_does_not_overwrite_its_inputs(self):
        """Inductor may overwrite a backward's own inputs, known by their places."""

        def net(x, y, w, v):
            scale, gate = x.mean(-1, keepdim=True).exp(), (x @ v[:WIDTH]).tanh()
            hidden = ((gate @ w.t()).sin() * scale) @ w * gate
            return hidden.cumsum(1).square().mean()

        with at_most(4):
            self.check(net, inputs(1, 256), "inductor", gain=1)

    @parametrize("name", list(NETS))
    def test_inductors_decompositions(self, name):
        with at_most(4):
            self.check(NETS[name], inputs(), "aot_eager_decomp_partition", gain=1)

    @parametrize("name, batch", [("cross_entropy", 1), ("shifted", 3), ("mlp", 2)])
    def test_dynamic_lengths(self, name, batch):
        tensors = inputs(batch, 100)
        net = NETS[name]

        def marked(x, y, *weights):
            for weight in weights:
                torch._dynamo.mark_static(weight)
            return net(x, y, *weights)

        got = self.check(marked, tensors, dynamic=True, gain=2)
        others = [inputs(batch, length) for length in (93, 150)]
        with torch.compiler.set_stance("fail_on_recompile"):
            grads = [got.run(other)[1] for other in others]
        want = [train_step(net, x, None, tangent=0.5).grads for x in others]
        self.assertEqual(grads, want)

    @parametrize("name", ["cross_entropy", "gated_mlp", "autocast"])
    def test_bfloat16_is_no_less_accurate(self, name):
        net = NETS.get(name, under_autocast)
        tensors = inputs(dtype=torch.bfloat16)
        wide = [t.float() if t.requires_grad else t for t in tensors]
        exact = train_step(NETS.get(name, in_float32), wide, None).grads

        def error(step):
            return sum(
                (a - b).norm() / b.norm() for a, b in zip(step.grads, exact) if b.any()
            )

        tensors = tensors if name in NETS else wide
        got, _ = lowest(net, tensors)
        self.assertLess(error(got), 1.1 * error(train_step(net, tensors, "aot_eager")))

    def test_float16_waits_for_its_loss_scale(self):
        _, (span,) = lowest(head(), inputs(dtype=torch.float16))
        self.assertFalse(span["gradients_in_forward"])

    def test_a_backward_that_is_not_linear_waits_for_its_gradient(self):
        class Clip(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 1)
            backward = staticmethod(lambda ctx, grad: grad.clamp(-1e-3, 1e-3))

        self.check(
            lambda x, y, w, v: 50 * cross_entropy(Clip.apply(x @ w.t()), y), inputs()
        )

    def test_a_backward_that_divides_by_its_gradient(self):
        class Invert(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 1)
            backward = staticmethod(lambda ctx, grad: torch.div(2.0, grad))

        self.check(lambda *tensors: Invert.apply(head()(*tensors)), inputs())

    def test_a_complex_number_after_the_loss(self):
        def net(*tensors):
            loss = head()(*tensors)
            return torch.complex(loss * 0 + 1, loss).abs()

        self.check(net, inputs())

    @parametrize("peak", ["amax", "threshold"])
    def test_ties_are_sought_in_the_values_that_the_forward_made(self, peak):
        def model(x, y, w, v):
            logits = x @ w.t()
            top = logits.amax(-1, keepdim=True)
            if peak == "threshold":
                top = (logits * (logits >= top.detach())).sum(-1)
            return cross_entropy(logits, y) + top.square().mean(), logits

        x, y, w, v = tensors = inputs(batch=1, length=37)
        with lowest_peak(), expect_slicing():
            loss, _ = torch.compile(model, backend="aot_eager")(*tensors)
        want = torch.autograd.grad(model(*tensors)[0], (x, w))
        self.assertEqual(torch.autograd.grad(loss, (x, w)), want)

    @parametrize("backend", ["aot_eager", "inductor"])
    def test_the_caller_divides_by_a_count_of_no_labels(self, backend):
        x, y, w, v = tensors = inputs()
        y.fill_(-100)
        with lowest_peak(), at_most(3), expect_slicing() as spans:
            total = torch.compile(head(reduction="sum"), backend=backend)(*tensors)
            grads = torch.autograd.grad(total / (y >= 0).sum(), (x, w))
        self.assertTrue(spans[0]["gradients_in_forward"])
        self.assertFalse(any(grad.any() for grad in grads))

    def test_a_double_backward_is_refused(self):
        x, *_ = tensors = inputs()
        with lowest_peak(), expect_slicing():
            loss = torch.compile(in_float32, backend="aot_eager")(*tensors)
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        with self.assertRaisesRegex(RuntimeError, "double backward|donated buffers"):
            (loss + grad.square().sum()).backward()

    def test_every_label_ignored(self):
        tensors = inputs()
        tensors[1].fill_(-100)
        self.assertFalse(any(grad.any() for grad in lowest(head(), tensors)[0].grads))

    @parametrize("used", [False, True])
    def test_returned_logits(self, used):
        def model(x, y, w, v):
            logits = x @ w.t()
            return cross_entropy(logits, y), logits

        def step(fn, x, y, w, v):
            loss, logits = fn(x, y, w, v)
            loss = loss + logits.square().mean() if used else loss
            del logits
            return torch.autograd.grad(loss, (x, w))

        tensors = inputs()
        compiled = torch.compile(model, backend="aot_eager")
        with lowest_peak(), expect_slicing():
            self.assertEqual(step(compiled, *tensors), step(model, *tensors))
        if not used:
            peak = measured_peak(lambda: step(compiled, *tensors))
            self.assertLess(peak, 1.5 * 2 * 131 * VOCABULARY * 4)

    def test_returned_logits_are_saved_if_there_is_room(self):
        x, y, w, _ = inputs()
        size = 2 * 131 * VOCABULARY * 4

        def model(x, w):
            logits = x @ w.t()
            return cross_entropy(logits, y), logits

        want = torch.autograd.grad(model(x, w)[0], (x, w))
        for copies, matmuls in ((3.9, 2), (2.5, 3)):
            with (
                config.patch(activation_memory_peak_limit=int(copies * size)),
                expect_slicing(),
                record_graphs() as graphs,
            ):
                loss, logits = torch.compile(model, backend="aot_eager")(x, w)
            logits.detach().zero_()  # it is the caller's to overwrite
            self.assertEqual(torch.autograd.grad(loss, (x, w)), want)
            flops = sum(map(op_flops, graphs[-1].nodes))
            self.assertEqual(flops, matmuls * 2 * x.numel() * VOCABULARY)

    @parametrize(
        "between", ["custom_op", "dropout", "row_mean", "cumsum", "checkpoint"]
    )
    def test_ops_that_end_a_span(self, between):
        op = {
            "custom_op": mix_rows,
            "dropout": F.dropout,
            "row_mean": lambda h: h - h.mean((0, 1), keepdim=True),
            "cumsum": lambda h: h.cumsum(1) / 10,
            "checkpoint": lambda h: checkpoint(torch.sin, h, use_reentrant=False),
        }[between]

        def net(x, y, w, v):
            return cross_entropy(op(F.dropout(x) @ w.t()), y) * torch.rand(())

        # The others need the logits whole, which leaves nothing worth slicing.
        sliced = between in ("cumsum", "checkpoint")
        got, spans = lowest(net, inputs(), sliced=sliced)
        assert_same_step(got, train_step(net, inputs(), None), tolerance=1e-5)
        if between == "cumsum":  # along the batch, and not the axis of the sum
            self.assertEqual([span["length"] for span in spans], [2])

    def test_a_returned_view_of_joined_slices_is_not_overwritten(self):
        def net(x, y, w, v):
            out = F.gelu(x @ w.t()) @ v
            return out.sin().mean(), out.detach()

        with lowest_peak(), at_most(2), expect_slicing():
            loss, out = torch.compile(net)(*inputs())
        before = out.clone()
        loss.backward()
        self.assertEqual(out, before, atol=0, rtol=0)

    def test_random_ops_that_move_behind_a_loop_keep_their_order(self):
        def net(x, y, w, v):
            h = (x @ w.t()).tanh()
            first, second = h @ v, h @ w
            b, a = F.dropout(second), F.dropout(first)
            return (a * h.mean(-1, keepdim=True)).sin().mean() + b.square().mean()

        self.check(net, inputs(), gain=2)

    def test_an_unreduced_loss_inside_a_checkpoint(self):
        def net(*args):
            return checkpoint(head(reduction="none"), *args, use_reentrant=False)

        assert_same_step(lowest(net, inputs())[0], train_step(net, inputs(), None))

    def test_a_shift_on_an_operand_alone(self):
        def net(x, y, w, v):
            rows = torch.slice_scatter(
                (x[0] @ w.t()).detach(), v[:28, :1] * v[:, 0], 0, 4
            )
            return rows.sin().softmax(-1).square().sum() * x.sum()

        tensors = inputs(1, 32)
        assert_same_step(lowest(net, tensors)[0], train_step(net, tensors, None))

    def test_nothing_is_sliced_if_the_default_fits_or_slicing_is_off(self):
        for settings in (
            {"activation_memory_peak_limit": "1GiB"},
            {"activation_memory_slicing": False},
        ):
            lowest(head(), inputs(), sliced=False, **settings)

    def test_a_looser_limit_gets_fewer_slices(self):
        counts = [
            lowest(head(), inputs(), activation_memory_peak_limit=limit)[1][0]["slices"]
            for limit in ("250KiB", "900KiB")
        ]
        self.assertGreater(*counts)


if __name__ == "__main__":
    run_tests()
