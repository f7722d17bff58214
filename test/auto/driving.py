"""Run a piece of a script twice: as it is, and then driven under a limit."""

import contextlib
import gc
import io

import torch
from loops import set_limit
from torch import nn

from torch_knapsack import auto


class Block(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.dropout(self.up(x).tanh(), 0.1))


def stack(device, kind=Block, count=3):
    return nn.Sequential(*(kind() for _ in range(count))).to(device.name)


def train(model, loss_of, steps=3):
    """Each step's loss, and then the model's state."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for step in range(steps):
        optimizer.zero_grad()
        (loss := loss_of(step)).backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses), {k: v.cpu() for k, v in model.state_dict().items()}


def lines_if_all_is_the_same(script, limit="1GiB", capped=None, backend=None):
    """The driver's lines, and the limit's. ``script`` returns what to compare.

    ``limit`` may be a function, which is called after the first run. It also becomes
    the size of the device ``capped``.
    """
    torch.manual_seed(0)
    expected = script(), torch.rand(1)
    gc.collect()
    limit = limit() if callable(limit) else limit
    if capped is not None:
        capped.resize(limit)
    messages = set_limit(limit)
    auto.install(backend)
    torch.manual_seed(0)
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        got = script(), torch.rand(1)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
    lines = stderr.getvalue().splitlines()
    prefix = "torch-knapsack: "
    return [s.removeprefix(prefix) for s in lines if s.startswith(prefix)], messages


def as_torchscript(module):
    """Torch 2.16 has no TorchScript."""
    return torch.jit.script(module) if hasattr(torch.jit, "script") else module
