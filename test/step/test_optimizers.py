"""Steps that the optimizer's state and temporaries dominate."""

import gc
import math
import pickle
import tempfile

import pytest
import torch
from loops import compiled, complaints, fill_the_device, pager_of, set_limit
from torch import nn
from torch._functorch import config
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from benchmarks.devices import sim
from benchmarks.random_scripts import snapshot
from benchmarks.streamed import Lion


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

    def backward(self, rows=8):
        x = torch.randn(rows, 256, device=self.device.name)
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
        return snapshot(list(self.model.parameters()))


@pytest.mark.parametrize(("times", "copied"), [(4.5, 0), (3.3, 1.3), (2.4, 2.4)])
def test_little_is_copied_and_the_bits_are_the_same(device, times, copied):
    want = Tuning(device, None).steps(5).weights()
    messages = fill_the_device(device, int(times * SIZE))
    tuning = Tuning(device, None).steps(4)
    if device.name == "sim":
        sim.take_counts()
    tuning.steps(1)
    if device.name == "sim":
        assert (counts := sim.take_counts()).bytes_to_host <= copied * SIZE, counts
    assert bool(pager_of(device).traffic) == bool(copied)
    assert tuning.weights() == want and complaints(messages) == []


class Lookahead(torch.optim.AdamW):
    def step(self):
        super().step()


def lion(parameters, foreach):
    return Lion(parameters)


@pytest.mark.parametrize("kind", [Lookahead, lion])
def test_an_optimizer_that_is_not_known_fits_too(device, kind):
    want = Tuning(device, None, kind).steps(3).weights()
    messages = fill_the_device(device, int(0.4 * SIZE))
    assert Tuning(device, None, kind).steps(3).weights() == want
    assert complaints(messages) == []


def with_everything(tuning, file):
    """A loss scale, a closure, hooks, a look at the state, a save and a resume."""
    scaler, seen = torch.amp.GradScaler(tuning.device.name, 2.0**10), []
    for register in ("register_step_pre_hook", "register_step_post_hook"):
        getattr(tuning.optimizer, register)(
            lambda optimizer, *_: seen.append(len(optimizer.param_groups[0]["params"]))
        )
    for step in range(4):
        x = torch.randn(8, 256, device=tuning.device.name)
        scaler.scale(tuning.run(x).sum() * (math.inf if step == 2 else 1)).backward()
        scaler.step(tuning.optimizer)
        scaler.update()
        tuning.optimizer.zero_grad()
    for param, state in tuning.optimizer.state.items():
        seen.append((state["exp_avg"] * param).sum().item())
        state["exp_avg_sq"].mul_(2)
    seen.append(tuning.optimizer.step(lambda: tuning.backward() or 7))
    tuning.optimizer.zero_grad()
    torch.save(tuning.optimizer.state_dict(), file)
    tuning.steps(1)
    tuning.optimizer.load_state_dict(torch.load(file, map_location="cpu"))
    return seen, tuning.steps(2).weights()


@pytest.mark.only_on("sim")
@pytest.mark.parametrize("form", [{}, {"foreach": False, "fused": True}])
def test_all_that_a_script_does_with_its_optimizer(device, form):
    with tempfile.TemporaryDirectory() as folder:
        want = with_everything(Tuning(device, None, **form), f"{folder}/a")
        messages = fill_the_device(device, int(2.6 * SIZE))
        assert with_everything(Tuning(device, **form), f"{folder}/b") == want
        assert complaints(messages) == []
        device.resize(None)
        torch.testing.assert_close(
            *(torch.load(f"{folder}/{name}", "cpu")["state"] for name in "ab")
        )


@pytest.mark.only_on("sim")
def test_a_checkpoint_that_is_loaded_onto_the_device_and_kept(device):
    def train(tuning):
        tuning.optimizer.load_state_dict(saved := torch.load(path, device.name))
        weights = tuning.steps(3).weights()
        for state in tuning.optimizer.state.values():  # as Lightning does at its end
            for key, value in state.items():
                state[key] = value.cpu()
        rows = (*saved["state"].values(), *tuning.optimizer.state.values())
        return weights, sum(state["exp_avg"].is_cpu for state in rows)

    with tempfile.NamedTemporaryFile() as file:
        torch.save(
            Tuning(device, None).steps(1).optimizer.state_dict(), path := file.name
        )
        want = train(Tuning(device, None))
        messages = fill_the_device(device, int(2.6 * SIZE))
        got = train(Tuning(device))
    assert got == want and complaints(messages) == []


def test_evicted_state_serves_once_the_limit_is_gone(device):
    want = Tuning(device, None).steps(5).weights()
    set_limit(int(2.6 * SIZE))
    tuning = Tuning(device).steps(3)
    config.step_memory_limit, tuning.run = None, tuning.model
    copy = pickle.loads(pickle.dumps(tuning.optimizer))
    assert {s["exp_avg"].device.type for s in copy.state.values()} == {device.name}
    assert tuning.steps(2).weights() == want


def test_the_state_is_made_within_the_limit_before_anything_is_compiled(device):
    """As ``torch.distributed.checkpoint`` does, to have tensors to load into."""
    fill_the_device(device, int(2.6 * SIZE))
    tuning = Tuning(device)
    saved = get_optimizer_state_dict(tuning.model, tuning.optimizer)
    set_optimizer_state_dict(tuning.model, tuning.optimizer, saved)
    del saved
    assert {s["step"].item() for s in tuning.steps(3).optimizer.state.values()} == {4}
