"""Steps that the optimizer's state and temporaries dominate."""

import copy
import gc
import io
import pickle
from unittest import mock

import pytest
import torch
from loops import compiled, complaints, fill_the_device, MIB, set_limit
from torch import nn
from torch._functorch import config
from torch._functorch._activation_checkpointing.step import link
from torch._functorch._activation_checkpointing.step.errors import StepLimitError

from benchmarks.devices import sim


# Of the parameters.
SIZE = 12 * (256 * 256 + 256) * 4


class Tuning:
    """AdamW with clipping and a scheduler. It compiles each block, or all, or none."""

    def __init__(self, device, compiles="blocks", kind=torch.optim.AdamW, **options):
        torch._dynamo.reset()
        gc.collect()
        torch.manual_seed(0)
        layers = (nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(12))
        self.device, self.model = device, nn.Sequential(*layers).to(device.name)
        self.optimizer = kind(self.model.parameters(), **{"foreach": True, **options})
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.run = {
            None: lambda: self.model,
            "all": lambda: compiled(self.model),
            "blocks": lambda: nn.Sequential(*map(compiled, self.model)),
        }[compiles]()

    def backward(self):
        x = torch.randn(8, 256, device=self.device.name)
        self.run(x).square().mean().backward()

    def steps(self, count, micro_batches=1):
        for _ in range(count):
            for _ in range(micro_batches):
                self.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1e-3)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return self

    def weights(self):
        return [p.detach().cpu().numpy().tobytes() for p in self.model.parameters()]


@pytest.mark.parametrize(("times", "copied"), [(4.5, 0), (3.3, 0.6), (2.4, 1)])
def test_the_least_is_copied_and_the_bits_are_the_same(device, times, copied):
    want = Tuning(device, None).steps(5).weights()
    messages = fill_the_device(device, int(times * SIZE))
    tuning = Tuning(device)
    if device.name == "sim":
        sim.take_counts()
    tuning.steps(5)
    if device.name == "sim":
        assert sim.take_counts().bytes_to_host <= 5 * copied * 2 * SIZE
    assert (
        link.link_of(next(tuning.model.parameters()).device).held <= copied * 2 * SIZE
    )
    assert tuning.weights() == want
    assert complaints(messages) == []
    assert ("off the device" if copied else "in pieces") in messages[-1]
