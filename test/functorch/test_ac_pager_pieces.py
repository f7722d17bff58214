# Owner(s): ["module: functorch"]
"""Optimizers in pieces, against their own whole steps."""

import itertools

import torch
from ac_budget_utils import measured_peak
from torch import optim
from torch._functorch._activation_checkpointing.memory.limits import Policy
from torch._functorch._activation_checkpointing.memory.pager import Pager
from torch._functorch._activation_checkpointing.units import optimizers, pieces
from torch.testing._internal.common_utils import run_tests, TestCase


CPU = torch.device("cpu")
SETTINGS = [
    *((kind, {}) for kind in optimizers._KINDS),
    (optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "maximize": True}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
    (optim.RMSprop, {"momentum": 0.9, "centered": True}),
]


def every_form():
    for kind, options in SETTINGS:
        defaults = kind([torch.zeros(2, 2)]).defaults
        yield kind, options
        yield from (
            (kind, {**options, f: True}) for f in ("foreach", "fused") if f in defaults
        )


def make(kind, options, dtype=torch.float32):
    """Two groups, with parameters that are cut, whole, transposed, tiny and unused."""
    torch.manual_seed(0)
    shapes = (100, 77), (40, 40), (50, 90), (3, 1), (40, 40)
    tensors = [torch.randn(shape, dtype=dtype) for shape in shapes]
    tensors[2] = tensors[2] if options.get("fused") else tensors[2].t()
    params = list(map(torch.nn.Parameter, tensors))
    return kind([{"params": params[:2]}, {"params": params[2:], "lr": 0.1}], **options)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_gradients(optimizer, seed):
    torch.manual_seed(seed)
    for param in params_of(optimizer)[:-1]:
        param.grad = torch.randn_like(param)


class TestPieces(TestCase):
    def setUp(self):
        super().setUp()
        self.pager = Pager(CPU, Policy("lowest"))

    def in_pieces(self, optimizer, step=None):
        with torch.no_grad():
            step = step or type(optimizer).step.__wrapped__
            pieces.step_in_pieces(optimizer, step, self.pager, 0)

    def assert_same(self, got, want):
        self.assertEqual(params_of(got), params_of(want), atol=0, rtol=0)
        saved = [optimizer.state_dict()["state"] for optimizer in (got, want)]
        self.assertEqual(*saved, atol=0, rtol=0)
        self.assertEqual(*({i: list(s) for i, s in state.items()} for state in saved))

    def test_every_optimizer_gives_the_same_bits_and_versions(self):
        cases = [(*form, torch.float32) for form in every_form()]
        cases += [(optim.AdamW, {}, torch.bfloat16), (optim.Adam, {}, torch.complex64)]
        for (kind, options, dtype), first in itertools.product(cases, (0, 1)):
            with self.subTest(f"{kind.__name__} {options} {dtype} {first}"):
                got, want = (make(kind, options, dtype) for _ in range(2))
                for seed in range(3):
                    give_gradients(got, seed), give_gradients(want, seed)
                    self.in_pieces(got) if seed >= first else got.step()
                    want.step()
                self.assert_same(got, want)
                self.assertEqual(
                    *([p._version for p in params_of(o)] for o in (got, want))
                )

    def test_a_loss_scale_and_a_skipped_step(self):
        got, want = (make(optim.AdamW, {"fused": True}) for _ in range(2))
        for seed, found in enumerate((1.0, 0.0, 1.0, 0.0)):
            for optimizer in (got, want):
                give_gradients(optimizer, seed)
                optimizer.grad_scale = torch.tensor(8.0)
                optimizer.found_inf = torch.tensor(found)
            self.in_pieces(got), want.step()
        self.assert_same(got, want)

    def test_no_step_takes_more_than_its_estimate(self):
        for kind, options in every_form():
            with self.subTest(f"{kind.__name__} {options}"):
                params = [torch.nn.Parameter(torch.ones(256, 64)) for _ in range(5)]
                optimizer = kind(params, **options)
                for _ in range(7):  # RAdam's update changes form at its sixth
                    give_gradients(optimizer, 0)
                    needs = optimizers.needs_of(optimizer)
                    peak = measured_peak(optimizer.step)
                    self.assertLessEqual(peak, sum(needs) + 2**13)
                least = pieces.least_needs(optimizer)
                peak = measured_peak(lambda o=optimizer: self.in_pieces(o))
                self.assertLessEqual(peak, least + 2**13)

    def test_only_an_update_that_is_known_is_divisible(self):
        class Renamed(optim.AdamW):
            pass

        class Changed(optim.AdamW):
            def step(self, closure=None):
                return super().step(closure)

        sparse = make(optim.SGD, {})
        params_of(sparse)[0].grad = torch.zeros(100, 77).to_sparse()
        self.assertTrue(optimizers.is_divisible(make(Renamed, {}), CPU))
        for optimizer in (
            make(Changed, {}),
            optim.LBFGS([torch.zeros(1)]),
            make(optim.Adam, {"capturable": True}),
            sparse,
        ):
            self.assertFalse(optimizers.is_divisible(optimizer, CPU))

    def test_an_interrupt_leaves_each_element_before_its_update_or_after(self):
        for stop in (1, 4, 6):
            got, before, after = (make(optim.AdamW, {}) for _ in range(3))
            for optimizer in (got, before, after):
                give_gradients(optimizer, 0)
                optimizer.step()
            after.step()
            count = itertools.count()

            def step(piece, count=count, stop=stop):
                if next(count) == stop:
                    raise KeyboardInterrupt
                optim.AdamW.step.__wrapped__(piece)

            self.assertRaises(KeyboardInterrupt, self.in_pieces, got, step)
            self.assertEqual([len(g["params"]) for g in got.param_groups], [2, 3])
            rows = zip(*(params_of(o)[:-1] for o in (got, before, after)))
            for param, old, new in rows:
                self.assertTrue(((param == old) | (param == new)).all())
                for key in ("exp_avg", "exp_avg_sq"):
                    states = before.state[old][key], after.state[new][key]
                    want = torch.where(param == old, *states)
                    self.assertEqual(got.state[param][key], want, atol=0, rtol=0)


if __name__ == "__main__":
    run_tests()
