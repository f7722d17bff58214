"""Losses that were written with no thought of memory never hold their large tensors."""

import gc

import pytest
import torch
from loops import set_limit
from losses import LOSSES, ROWS, WIDTH
from torch import nn
from torch._functorch._activation_checkpointing.session import session

from torch_knapsack import auto


# A whole tensor of ROWS x ROWS would pass it.
LIMIT = ROWS * ROWS * 4


class Towers(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.left, self.right = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.to(torch.bfloat16).to(dtype)

    def forward(self, x):
        return self.left(x), self.right(x.flip(0))


def results(name, device, dtype=torch.float32):
    torch.manual_seed(0)
    model, x = Towers(dtype).to(device), torch.randn(ROWS, WIDTH).bfloat16()
    labels = torch.randint(ROWS, (ROWS,)).to(device)
    value = LOSSES[name](*model(x.to(device, dtype)), labels)
    value.backward()
    gradient = torch.cat([p.grad.flatten() for p in model.parameters()])
    return value.detach().cpu().double(), gradient.cpu().double()


def start_slicing(limit):
    set_limit(limit)
    auto.install()


def test_no_large_tensor_is_whole_on_the_device_or_the_host(device):
    expected = {name: results(name, device.name) for name in LOSSES}
    device.resize(LIMIT)
    start_slicing(LIMIT)
    gc.collect(), gc.disable()
    for name in LOSSES:
        for ours, theirs in zip(results(name, device.name), expected[name]):
            assert (ours - theirs).norm() <= 1e-5 * theirs.norm(), name
        (pager,) = session.current().pagers
        assert not pager.traffic and pager.demand < LIMIT / 16, name


@pytest.mark.only_on("cpu")
def test_in_16_bits_slices_are_as_near_to_float64_as_eager_mode(device):
    names = [n for n in LOSSES if "cdist" not in LOSSES[n].__code__.co_names]

    def errors():
        for name in names:
            pairs = zip(results(name, "cpu", torch.bfloat16), exact[name])
            yield [(ours - right).norm() / right.norm() for ours, right in pairs]

    exact = {name: results(name, "cpu", torch.float64) for name in names}
    eager = torch.tensor(list(errors()))
    start_slicing(LIMIT // 2)
    ours = torch.tensor(list(errors()))
    assert not torch.equal(ours, eager)
    # Where the last rounding falls is chance, so one loss may be a little worse.
    assert (ours <= 1.5 * eager + 2**-9).all() and ours.mean() <= 1.02 * eager.mean()
