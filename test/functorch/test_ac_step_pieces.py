# Owner(s): ["module: functorch"]
"""Optimizers in pieces and with parked state, against their own whole steps."""

import copy
import errno
import io
import itertools
import math
from unittest import mock

import torch
from ac_budget_utils import measured_peak
from ac_planner_utils import planner_warnings
from torch import optim
from torch._functorch._activation_checkpointing.step import (
    link,
    optimizers,
    parking,
    pieces,
)
from torch._functorch._activation_checkpointing.step.state_store import StateStore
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


def in_pieces(optimizer, allowance, step=None):
    store = StateStore(CPU, may_park=True)
    store.allowance = allowance
    store.note(optimizer)
    reserved = store.arrange(optimizer, math.inf)
    step = step or type(optimizer).step.__wrapped__
    with torch.no_grad():
        pieces.step_in_pieces(optimizer, step, CPU, 0, reserved)
    store.note(optimizer)
    return store.count()


class TestPieces(TestCase):
    def assert_same(self, got, want):
        self.assertEqual(params_of(got), params_of(want), atol=0, rtol=0)
        saved = [optimizer.state_dict()["state"] for optimizer in (got, want)]
        self.assertEqual(*saved, atol=0, rtol=0)
        self.assertEqual(*({i: list(s) for i, s in state.items()} for state in saved))

    def test_every_optimizer_gives_the_same_bits_wherever_its_state_is(self):
        cases = [(*form, torch.float32) for form in every_form()]
        cases += [(optim.AdamW, {}, torch.bfloat16), (optim.Adam, {}, torch.complex64)]
        orders = (0, 0, 40_000, math.inf, 0), (math.inf, 0)
        for (kind, options, dtype), allowances in itertools.product(cases, orders):
            with self.subTest(f"{kind.__name__} {options} {dtype} {allowances}"):
                got, want = (make(kind, options, dtype) for _ in range(2))
                for seed, allowance in enumerate(allowances):
                    give_gradients(got, seed), give_gradients(want, seed)
                    on_device, parked = in_pieces(got, allowance)
                    self.assertLessEqual(on_device, allowance)
                    # Adagrad has state for the unused parameter, which stays away.
                    self.assertTrue(allowance < math.inf or parked <= 40 * 40 * 4)
                    want.step()
                self.assert_same(got, want)

    def test_a_loss_scale_and_a_skipped_step(self):
        got, want = (make(optim.AdamW, {"fused": True}) for _ in range(2))
        for seed, found in enumerate((1.0, 0.0, 1.0, 0.0)):
            for optimizer in (got, want):
                give_gradients(optimizer, seed)
                optimizer.grad_scale = torch.tensor(8.0)
                optimizer.found_inf = torch.tensor(found)
            in_pieces(got, 0), want.step()
        self.assert_same(got, want)

    def test_no_step_takes_more_than_its_estimate(self):
        for kind, options in every_form():
            with self.subTest(f"{kind.__name__} {options}"):
                params = [torch.nn.Parameter(torch.ones(256, 64)) for _ in range(5)]
                optimizer = kind(params, **options)
                for _ in range(7):  # RAdam's update changes form at its sixth
                    give_gradients(optimizer, 0)
                    needs = optimizers.needs_of(optimizer, CPU, True)
                    peak = measured_peak(optimizer.step)
                    self.assertLessEqual(peak, sum(needs) + 2**13)
                least = pieces.least_needs(optimizer, moves=True)
                in_pieces(optimizer, 0)
                peak = measured_peak(lambda o=optimizer: in_pieces(o, 0))
                self.assertLessEqual(peak, least + 2**13)

    def test_only_an_update_that_is_known_is_divisible(self):
        class Renamed(optim.AdamW):
            pass

        class Changed(optim.AdamW):
            def step(self, closure=None):
                return super().step(closure)

        def reason(optimizer):
            return optimizers.why_indivisible(optimizer, CPU)

        self.assertIsNone(reason(make(Renamed, {})))
        self.assertRegex(reason(make(Changed, {})), "not known")
        self.assertRegex(reason(optim.LBFGS([torch.zeros(1)])), "not known")
        self.assertRegex(reason(make(optim.Adam, {"capturable": True})), "capturable")
        sparse = make(optim.SGD, {})
        params_of(sparse)[0].grad = torch.zeros(100, 77).to_sparse()
        self.assertRegex(reason(sparse), "sparse")

    def test_what_is_saved_is_plain_and_loads_anywhere(self):
        got, want = (make(optim.AdamW, {}) for _ in range(2))
        give_gradients(got, 0), give_gradients(want, 0)
        in_pieces(got, 0), want.step()
        torch.save(got.state_dict(), file := io.BytesIO())
        torch.save(want.state_dict(), plain := io.BytesIO())
        self.assertEqual(file.tell(), plain.tell(), atol=1000, rtol=0)
        file.seek(0)
        loaded = make(optim.AdamW, {})
        loaded.load_state_dict(torch.load(file, weights_only=True))
        self.assertEqual(loaded.state_dict(), want.state_dict(), atol=0, rtol=0)
        self.assert_same(copy.deepcopy(got), want)
        torch.save(list(got.state.values()), file := io.BytesIO())
        file.seek(0)
        self.assertEqual(torch.load(file, weights_only=True), list(want.state.values()))

    def test_a_state_dict_that_is_kept_follows_its_tensors_to_the_host(self):
        optimizer = make(optim.AdamW, {})
        parking.watch_saving(optimizer)
        give_gradients(optimizer, 0)
        optimizer.step()
        kept = optimizer.state_dict()["state"][0]["exp_avg"]
        self.assertEqual(in_pieces(optimizer, 0).on_device, 0)
        self.assertTrue(parking.is_parked(kept))
        self.assertEqual(kept, optimizer.state_dict()["state"][0]["exp_avg"])

    def test_a_tensor_that_the_script_holds_stays_its_state(self):
        optimizer = make(optim.AdamW, {})
        give_gradients(optimizer, 0)
        optimizer.step()
        state = optimizer.state[params_of(optimizer)[0]]
        held, view = state["exp_avg"], state["exp_avg_sq"][1:]
        del state
        with planner_warnings() as warnings:
            self.assertEqual(in_pieces(optimizer, 0), (0, 2 * 4 * (40 * 40 + 50 * 90)))
        self.assertRegex(warnings[0], "the script.*holds those tensors")
        state = optimizer.state[params_of(optimizer)[0]]
        self.assertIs(held, state["exp_avg"])
        self.assertEqual(view.data_ptr(), state["exp_avg_sq"][1:].data_ptr())

    def test_a_full_disk_is_found_before_anything_changes(self):
        for has_state in (False, True):
            got, want = (make(optim.AdamW, {}) for _ in range(2))
            for optimizer in (got, want):
                give_gradients(optimizer, 0)
                if has_state:
                    optimizer.step()
            take, room = link._File.take, iter(range(3))

            def until_full(file, size, take=take, room=room):
                if next(room, None) is None:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return take(file, size)

            with (
                mock.patch.object(link._File, "take", until_full),
                self.assertRaisesRegex(link.HostFullError, "No space.*TMPDIR"),
            ):
                in_pieces(got, 0)
            self.assert_same(got, want)
            in_pieces(got, 0), want.step()
            self.assert_same(got, want)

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

            self.assertRaises(KeyboardInterrupt, in_pieces, got, 0, step)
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
