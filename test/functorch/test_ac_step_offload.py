# Owner(s): ["module: functorch"]
import unittest
from unittest import mock

import torch
import torch.nn.functional as F
from ac_budget_utils import measured_peak, mlp_inputs
from ac_planner_utils import planner_warnings
from torch._functorch._activation_checkpointing.step import link, offload
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.utils.checkpoint import checkpoint


ROW = 256 * 32 * 4  # the bytes of one activation


class Cube(torch.autograd.Function):
    clear_saved_tensors_on_access = True

    @staticmethod
    def forward(ctx, x):
        square = x.square()
        square.factor = 3  # which a copy would not have
        ctx.save_for_backward(square, None)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        square, _ = ctx.saved_tensors
        return square.factor * grad * square


def gated(x, w, activation=F.silu):
    gate, up = (x @ w.repeat(1, 2)).chunk(2, 1)
    return torch.tanh(activation(gate) * up)


LAYERS = {
    "views of one storage": gated,
    "dropout": lambda x, w: F.dropout(x @ w, 0.5).sin(),
    "an index": lambda x, w: (x @ w)[torch.randint(256, (4096,))][:256].sin(),
    "a Function": lambda x, w: Cube.apply((x @ w).tanh()),
    "in place": lambda x, w: (x @ w).relu_() + 1,
    "a checkpoint": lambda x, w: checkpoint(gated, x, w, use_reentrant=False),
    "a compiled call": lambda x, w: gated(
        x, w, torch.compile(lambda g: F.silu(g), backend="aot_eager")
    ),
}


@unittest.skipUnless(offload.CAN_OFFLOAD, "needs SavedTensor.unpack_hook")
class TestOffloader(TestCase):
    def forward(self, layer, allowance, inputs):
        self.offloader = offload.Offloader(torch.device("cpu"))
        self.offloader.allowance = allowance
        torch.manual_seed(0)
        x = inputs[0]
        for weight in inputs[1:]:
            x = layer(x, weight)
            if allowance is not None:
                self.offloader.make_room([x])
        return x.sum()

    def test_gradients_are_the_same_to_the_bit(self):
        inputs = mlp_inputs(4)
        for name, layer in LAYERS.items():
            with self.subTest(name):
                want = torch.autograd.grad(
                    self.forward(layer, None, inputs), inputs[1:]
                )
                loss = self.forward(layer, 0, inputs)
                on_device, moved, _ = self.offloader.count()
                self.assertEqual(on_device, 0)
                self.assertEqual(moved >= 3 * ROW, name != "a checkpoint")
                got = torch.autograd.grad(loss, inputs[1:])
                self.assertEqual(got, want, atol=0, rtol=0)
                self.assertEqual(self.offloader.count(), (0, 0, 0))

    def test_two_backwards_and_a_second_derivative(self):
        inputs, results = mlp_inputs(3), []
        for allowance in (None, 0):
            loss = self.forward(gated, allowance, inputs)
            (first,) = torch.autograd.grad(loss, inputs[1], create_graph=True)
            if allowance == 0:
                self.offloader.make_room([first])
            results.append(torch.autograd.grad(loss + first.square().sum(), inputs[1:]))
        self.assertEqual(*results, atol=0, rtol=0)

    def test_the_allowance_bounds_the_peak(self):
        inputs = mlp_inputs(32)

        def peak(allowance):
            return measured_peak(
                lambda: self.forward(gated, allowance, inputs).backward()
            )

        lowest = peak(0)
        self.assertLess(lowest, peak(None) / 8)
        self.assertTrue(30 * ROW < peak(40 * ROW) <= lowest + 40 * ROW)

    def test_a_retained_graph_stays_off_the_device(self):
        loss = self.forward(gated, 0, mlp_inputs(32))
        self.assertLess(
            measured_peak(lambda: loss.backward(retain_graph=True)), 16 * ROW
        )
        self.assertEqual(self.offloader.count().loose_on_device, 0)

    def test_a_graph_that_is_kept_does_not_keep_the_file_growing(self):
        x, w = mlp_inputs(1)
        kept = self.forward(gated, 0, [x, w])
        for _ in range(20):
            self.offloader.make_room([loss := gated(x, w).sum()])
            file = link.link_of(x.device)._file()
            self.assertLessEqual(len(file._map), link._SMALLEST_FILE)
            loss.backward()
        kept.backward()

    def test_a_tensor_that_is_still_in_use_stays(self):
        kept = []

        def layer(x, w):
            kept.append((x @ w)[1:])
            return kept[-1]._base.sin() + 1

        loss = self.forward(layer, 0, mlp_inputs(1))
        self.assertEqual(self.offloader.count(), (0, 0, 0))
        self.assertEqual((kept[0]._base.sin() + 1).sum(), loss)

    def test_an_edit_in_place_is_still_an_error(self):
        for op in (torch.sin, torch.exp):  # one saves its input, and one its result
            for is_early in (True, False):
                x, w = mlp_inputs(1)
                y = op(h := x @ w)
                edits = [lambda h=h, y=y: (h.add_(1), y.add_(1))]
                edits.insert(
                    is_early, lambda y=y: offload.Offloader(y.device).make_room([y])
                )
                for edit in edits:
                    edit()
                with self.assertRaisesRegex(RuntimeError, "modified by an inplace"):
                    y.sum().backward()

    def test_a_file_that_transfers_a_little_at_a_time(self):
        file, data = link._File(4000), torch.randn(1000)
        stream, copy = file._stream, torch.empty_like(data)
        host = file.take(4000)
        file._stream = mock.Mock(
            seek=stream.seek,
            write=lambda view: stream.write(view[:7]),
            readinto=lambda view: stream.readinto(view[:11]),
        )
        file.write(host, data)
        file.read(copy, host)
        self.assertEqual(copy, data, atol=0, rtol=0)
        with self.assertRaisesRegex(OSError, "ends too soon"):
            file.read(copy, host[1:])

    def test_a_zero_tensor_has_nothing_to_move(self):
        x, _ = mlp_inputs(1)
        y = x.requires_grad_() * torch._efficientzerotensor(x.shape)
        offloader = offload.Offloader(x.device)
        offloader.allowance = 0
        offloader.make_room([y])
        self.assertEqual(offloader.count(), (0, 0, 0))
        self.assertFalse(torch.autograd.grad(y.sum(), x)[0].any())

    def test_what_is_set_aside_survives_a_failure_to_bring_it_back(self):
        offloader, tensors = offload.Offloader(torch.device("cpu")), mlp_inputs(2)
        want = [tensor.tolist() for tensor in tensors]
        offloader.set_aside([tensor.untyped_storage() for tensor in tensors], 2**30)
        self.assertEqual([t.untyped_storage().nbytes() for t in tensors], [0] * 3)
        with mock.patch.object(link._File, "_copy", side_effect=MemoryError):
            self.assertRaises(MemoryError, offloader.bring_back)
        offloader.bring_back()
        self.assertEqual([tensor.tolist() for tensor in tensors], want)

    def test_what_is_set_aside_can_be_added_to_meanwhile(self):
        offloader, tensor = offload.Offloader(torch.device("cpu")), torch.ones(ROW)
        offloader.set_aside([tensor.untyped_storage()], 1)
        with offloader.using(tensor):
            tensor += 1
        self.assertEqual(tensor.untyped_storage().nbytes(), 0)
        offloader.bring_back()
        self.assertEqual(tensor, torch.full((ROW,), 2.0))

    def test_a_full_disk_loses_nothing(self):
        inputs = mlp_inputs(3)
        want = torch.autograd.grad(self.forward(gated, None, inputs), inputs[1:])
        full = OSError(28, "No space left on device")
        with (
            mock.patch.object(link._File, "write", side_effect=full),
            planner_warnings() as warnings,
        ):
            loss = self.forward(gated, 0, inputs)
        self.assertRegex(warnings[0], "can be passed.*No space left.*TMPDIR")
        self.assertEqual(torch.autograd.grad(loss, inputs[1:]), want)


if __name__ == "__main__":
    run_tests()
