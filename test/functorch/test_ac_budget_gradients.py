# Owner(s): ["module: functorch"]
"""Random programs have the same gradients under every budget and solver.

AC_BUDGET_PROGRAMS=1000 runs more of them than the quick default.
"""

import os
import random

import torch
import torch.nn.functional as F
from ac_budget_utils import (
    assert_same_step,
    CAN_UPDATE_TWICE,
    CountBackwards,
    mlp,
    mlp_inputs,
    step_with_edits,
    train_step,
)
from torch._functorch import config
from torch._functorch._activation_checkpointing.settings import SOLVERS
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.utils.checkpoint import checkpoint


PROGRAMS = int(os.environ.get("AC_BUDGET_PROGRAMS", "10"))
WIDTH = 16
# Each is an expression in a and b (earlier activations), w (a weight), s (a buffer).
PURE = [
    *["torch.tanh({a} @ {w})"] * 4,
    "{a}.sin() * {b}.cos()",
    "{a} + {b}",
    "F.layer_norm({a} + {b}.cos(), (WIDTH,))",
    "F.gelu({a}).softmax(-1) * 4",
    "({w} @ {a}.t()).t()",
    "torch.cat({a}.chunk(2, 1)[::-1], 1)",
    "{a}.reshape(-1, 4, 4).transpose(1, 2).reshape(-1, WIDTH)",
    "{a} * {b}[:1].expand_as({a}).sigmoid()",
    "{a} * {s}.cos()",
    "({a} + {s}[:1]).sin()",
    "{a} * {s}.clone()",
    "softsign({a})",
    "Cube.apply({a}.tanh())",
    "{a} * branch({b}.detach())",
    "in_bfloat16({a}, {w})",
    # Wide enough to be sliced.
    "F.gelu({a} @ {w}.repeat(1, 8)) @ {w}.repeat(8, 1) / 8",
    "{a} + ({a} @ {w}.repeat(1, 8)).logsumexp(-1, True) / 4",
    "({a} @ {b}.t() / 8).softmax(-1) @ {b}",
]
RANDOM = [
    "F.dropout({a}, 0.3)",
    "F.dropout({a}.tanh(), 0.5)",
    "{a} + 0.3 * torch.randn({a}.shape)",
    "{a} * torch.rand_like({b})",
    "{a} * torch.bernoulli({b}.detach().sigmoid() * 0 + 0.75)",
    "{a} * torch.empty(WIDTH).uniform_(0.5, 1.5)",
]
UPDATES = [
    "{s}.add_(0.25)",
    "{s}.mul_(0.5).add_({a}.detach().mean(0), alpha=0.5)",
    "{s}[:4].neg_()",
]


@torch.library.custom_op("ac_gradients::softsign", mutates_args=())
def softsign(x: torch.Tensor) -> torch.Tensor:
    return F.softsign(x)


softsign.register_fake(torch.empty_like)
softsign.register_autograd(
    lambda ctx, grad: grad / (1 + ctx.saved_tensors[0].abs()).square(),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.square())
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0]


def branch(x):
    return torch.cond(x[0, 0] > 0, torch.sin, torch.cos, (x,))


def in_bfloat16(x, w):
    # Whole numbers, which no order of rounding can change.
    with torch.autocast("cpu", torch.bfloat16):
        return x * (x.detach().sign() @ w.detach().sign()).float().cos()


def random_program(rng, noisy):
    """The source of ``net``, which takes its ``region`` wrapper from its globals."""
    names, lines = ["x"], []

    def fill(template, pool):
        return template.format(
            a=pool[-1],
            b=rng.choice(pool),
            w=f"w{rng.randrange(3)}",
            s=f"s{rng.randrange(2)}",
        )

    def expression(pool):
        return fill(rng.choice(RANDOM if noisy and rng.random() < 0.3 else PURE), pool)

    for step in range(rng.randint(5, 12)):
        draw = rng.random()
        if step == 0:
            value = "torch.tanh(x @ w0)"
        elif draw < 0.2:
            lines.append(fill(rng.choice(UPDATES), names))
            continue
        elif draw < 0.35:
            value = expression([f"({expression(['h'])})"])
            value = f"region(lambda h: {value}, {names[-1]})"
        else:
            value = expression(names)
        names.append(f"h{step}")
        lines.append(f"{names[-1]} = {value}")
    last = f"({names[-1]} + {rng.choice(names)} + count).sin()"
    lines.append(f"last = CountBackwards.apply({last}, count)")
    logits = "last @ w1.repeat(1, 16) + x[:, :1] * torch.arange(16 * WIDTH).sin()"
    losses = ["last.mean()", f"F.cross_entropy({logits}, x.argmax(1))"]
    lines.append(f"return {rng.choice(losses)}")
    return "def net(count, s0, s1, x, w0, w1, w2):\n" + "".join(
        f"    {s}\n" for s in lines
    )


def build(source, region):
    scope = {**globals(), "CountBackwards": CountBackwards, "region": region}
    exec(source, scope)
    return scope["net"]


class TestGradientsUnderBudgets(TestCase):
    def check(self, seed, backend, trials):
        rng = random.Random(seed)
        noisy, dynamic = rng.random() < 0.6, rng.random() < 0.3
        source = random_program(rng, noisy)
        net = build(source, lambda fn, h: checkpoint(fn, h, use_reentrant=False))
        inputs = [
            torch.zeros(WIDTH),
            torch.linspace(0.5, 1.5, WIDTH),
            torch.linspace(-1, 1, WIDTH),
        ]
        inputs += mlp_inputs(batch=rng.choice([24, 200]), width=WIDTH)
        solvers = [
            name for name in SOLVERS if name not in ("ilp", "dynamic_memory_budget_dp")
        ]
        settings = [(1.0, "dp"), (0.0, rng.choice(solvers))]
        settings += [(0.0, "peak")] * (backend == "aot_eager")
        # Stock raises on a second forward: under Inductor if it writes a buffer by
        # index, and beside a replayed random op if the backward updates one.
        forwards = 2 if backend == "aot_eager" and not noisy and CAN_UPDATE_TWICE else 1
        settings += [(rng.uniform(0, 0.9), s) for s in rng.sample(solvers, trials)]
        # Eager is the reference unless it would draw other random numbers. It runs
        # without checkpoints, since those too would read a buffer after its update.
        plain = build(source, lambda fn, h: fn(h))
        want = None if noisy else train_step(plain, inputs, None, forwards=forwards)
        for budget, solver in settings:
            try:
                got = train_step(
                    net, inputs, backend, budget, solver, dynamic, forwards
                )
                want = want or got
                assert_same_step(
                    got, want, tolerance=1e-5 if backend == "aot_eager" else 1e-3
                )
            except Exception as error:
                case = f"{seed=} {backend=} {budget=} {solver=} {dynamic=}\n{source}"
                raise AssertionError(case) from error

    def test_aot_eager(self):
        for seed in range(PROGRAMS):
            with self.subTest(seed=seed):
                self.check(seed, "aot_eager", trials=2)

    def test_inductor(self):
        for seed in range(PROGRAMS // 8):
            with self.subTest(seed=seed):
                self.check(10_000 + seed, "inductor", trials=1)

    def test_an_opaque_input(self):
        objects = getattr(torch._library, "opaque_object", None)
        if not hasattr(config, "unsafe_treat_script_objects_as_zero_size"):
            self.skipTest("needs opaque objects as inputs")
        from torch._opaque_base import OpaqueBase

        Knob = type("Knob", (OpaqueBase,), {"factor": 1.5})
        objects.register_opaque_type(Knob, typ="reference")

        @torch.library.custom_op("ac_gradients::scale", mutates_args=())
        def scale(x: torch.Tensor, knob: Knob) -> torch.Tensor:
            return x * knob.factor

        scale.register_fake(lambda x, knob: torch.empty_like(x))
        scale.register_autograd(
            lambda ctx, grad: (scale(grad, ctx.knob), None),
            setup_context=lambda ctx, inputs, output: setattr(ctx, "knob", inputs[1]),
        )
        knob = Knob()
        net = mlp(lambda h: scale(h, knob))
        want = train_step(net, mlp_inputs(), None)
        for budget, solver in ((0.5, "dp"), (0.5, "exact"), (0.0, "peak")):
            assert_same_step(
                train_step(net, mlp_inputs(), "aot_eager", budget, solver), want
            )


class TestConstraintsTogether(TestCase):
    def test_result_that_feeds_a_replayed_op(self):
        def net(x, first, second, *weights):
            h = (x @ first).sin().view(4, -1, 32) @ second
            return mlp()(F.dropout(h), *weights), [h]

        want = step_with_edits(net, None)
        for budget in (0.2, 0.4, 0.6, 0.8):
            self.assertEqual(step_with_edits(net, "aot_eager", budget), want)

    def test_result_beside_an_updated_buffer(self):
        def net(center, x, first, *weights):
            loss = mlp()((x @ first - center).sin(), *weights)
            center.add_(1)
            return loss.exp()  # a result that the backward reads

        inputs = [torch.ones(32), *mlp_inputs()]
        want = train_step(net, inputs, None)
        assert_same_step(train_step(net, inputs, "aot_eager", 0.99), want)


if __name__ == "__main__":
    run_tests()
