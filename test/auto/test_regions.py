"""A model that the script leaves eager is compiled by region, and acts as before."""

import copy
import functools
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from driving import Block, lines_if_all_is_the_same, stack, train
from loops import compiles, complaints, mlps, needs_offloading
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.tutorials import Bottleneck
from torch_knapsack.auto.survey import describe, survey


on_cpu = pytest.mark.only_on("cpu")


def fit(device, model, steps=3, call=None):
    def loss_of(step):
        x = torch.randn(8, 16, device=device.name, requires_grad=True)
        return (call or model)(x).square().mean()

    return train(model, loss_of, steps)


class Holder(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        self._modules.update(parts)

    def forward(self, x):
        return x


@pytest.mark.parametrize(
    ("parts", "line"),
    [
        ({"a": nn.ModuleList([Block(), Block()])}, "by region, with x: 2 x Block."),
        ({"a": nn.ModuleDict({"b": Block()}), "c": Block()}, "with x: 2 x Block."),
        ({"a": Block(), "b": Block(), "c": Block(8)}, "with x: 3 x Block."),
        ({"a": Block(), "b": Block(8)}, "compiling Holder whole, with x."),
    ],
)
def test_repeated_blocks_are_found_however_they_are_held(parts, line):
    model = Holder(**parts)
    assert describe(model, survey(model), "x").endswith(line)


def test_the_script_sees_no_change(device):
    def script():
        model, seen = stack(device), []
        names = [set(vars(module)) for module in model.modules()]
        hook = model[1].register_forward_hook(
            lambda _, __, y: seen.append(y.sum().item())
        )
        result = fit(device, model)
        hook.remove()
        assert [set(vars(module)) for module in model.modules()] == names
        assert all(type(block) is Block for block in model)
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model.cpu()))
        return result, seen, [fit(device, c.to(device.name), 1) for c in copies]

    lines, messages = lines_if_all_is_the_same(script)
    assert lines == ["compiling Sequential by region, with aot_eager: 3 x Block."]
    assert compiles() <= 2 and complaints(messages) == []


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.calls = Block(), 0


class Untraceable(Outer):
    def forward(self, x):
        self.calls += 1
        y = self.inner(x)
        return y / self.calls if y.sum() > 0 else -y


class NeverTheSame(Outer):
    def forward(self, x):
        return self.inner(x) * len(self.calls)


@on_cpu
def test_what_cannot_be_traced_stays_eager_and_its_parts_are_compiled(device):
    lines, _ = lines_if_all_is_the_same(lambda: fit(device, stack(device, Untraceable)))
    assert len(lines) == 2 and "Untraceable stays eager, since Dynamo" in lines[1]
    assert "test_regions.py" in lines[1] and compiles() > 0


@on_cpu
def test_a_compile_that_failed_does_not_hold_its_callers_tensors(device):
    def script():
        model = stack(device, Untraceable, 1)

        def call():
            local = torch.ones(4, 16)
            return model(local + 1).sum(), weakref.ref(local)

        # What is in use at one collection grows old, and no later quick one frees it.
        with mock.patch.object(gc, "collect"):
            loss, local = call()
        return loss, local() is None

    gc.disable()
    try:
        lines, _ = lines_if_all_is_the_same(script)
    finally:
        gc.enable()
    assert "Untraceable stays eager" in lines[-1]


@on_cpu
def test_what_would_be_compiled_without_end_stays_eager(device):
    def script():
        model = stack(device, NeverTheSame, 1)

        def call(x):
            model[0].calls = f"{model[0].calls}."
            return model(x) / 100

        first, before = fit(device, model, 17, call), compiles()
        return first, fit(device, model, 3, call), compiles() - before < 3

    lines, _ = lines_if_all_is_the_same(script)
    assert "compiled again at almost every call" in lines[1]


@on_cpu
def test_a_hook_inside_a_block_gets_real_tensors_from_the_step_it_is_added(device):
    def script():
        model, seen = stack(device), []
        first = fit(device, model, 2)
        model[0].up.register_forward_hook(lambda _, __, y: seen.append(y.sum().item()))
        return first, fit(device, model, 2), seen

    lines, _ = lines_if_all_is_the_same(script)
    assert lines[1] == "Block stays eager, since its up has a hook."


@on_cpu
def test_the_script_changes_activations_in_place(device):
    def script():
        model = nn.Sequential(*(nn.Sequential(nn.ReLU(), *m) for m in mlps(device, 3)))

        def call(x):
            x = x.clone()
            for block in model:
                x = x + 0
                y = block(x * 1).mul_(0.5)
                x += y
            return x

        return fit(device, model, call=call)

    assert len(lines_if_all_is_the_same(script, "lowest")[0]) == 1


def test_a_gradient_penalty(device):
    def script():
        model = stack(device)

        def penalty(x):
            return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]

        return fit(device, model, call=penalty)

    assert "second derivative" in lines_if_all_is_the_same(script)[0][1]


class Checkpointing(Outer):
    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


@on_cpu
@pytest.mark.parametrize("place", ["inside", "around", "reentrant"])
def test_the_scripts_own_checkpointing_stays(device, place):
    def script():
        model = stack(device, Checkpointing if place == "inside" else Block)

        def around(x):
            for block in model:
                x = checkpoint(block, x, use_reentrant=place == "reentrant")
            return x

        return fit(device, model, 4, None if place == "inside" else around)

    lines, messages = lines_if_all_is_the_same(script)
    assert not any("stays eager" in line for line in lines)
    assert "faster with that turned off" in messages[-1]


class Attending(Checkpointing):
    def forward(self, x):
        def body(x):
            heads = self.inner(x).view(1, 2, -1, 8)
            attended = nn.functional.scaled_dot_product_attention(heads, heads, heads)
            return attended.reshape(x.shape)

        return checkpoint(body, x, use_reentrant=False)


@pytest.mark.only_on("sim")
def test_random_ops_inside_a_checkpoint_where_pytorch_cannot_replay_them(device):
    lines, _ = lines_if_all_is_the_same(lambda: fit(device, stack(device, Attending)))
    assert not any("stays eager" in line for line in lines), lines


@on_cpu
def test_running_statistics_inside_a_checkpoint_are_updated_as_often(device):
    def script():
        model = stack(device, Checkpointing, 2)
        for block in model:
            block.inner = nn.Sequential(nn.BatchNorm1d(16), block.inner)
        return fit(device, model)

    assert "a buffer inside a checkpoint" in lines_if_all_is_the_same(script)[0][1]


@on_cpu
@needs_offloading
def test_a_classifier_with_batch_norm_goes_below_checkpointing(device):
    def script(checkpoints=False):
        blocks = nn.Sequential(*(Bottleneck(32, 8, 1) for _ in range(4)))
        for block in blocks if checkpoints else ():
            block.forward = functools.partial(
                checkpoint, block.forward, use_reentrant=False
            )
        top = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
        model = nn.Sequential(nn.Conv2d(3, 32, 1), blocks, *top).to(device.name)

        def loss_of(step):
            images, labels = torch.randn(8, 3, 32, 32), torch.randint(10, (8,))
            scores = model(images.to(device.name))
            return nn.functional.cross_entropy(scores, labels.to(device.name))

        return train(model, loss_of, 4)

    script(checkpoints=True)
    limit = int(0.9 * device.take_peak())
    _, messages = lines_if_all_is_the_same(script, limit, device)
    assert complaints(messages) == []


def test_several_models_in_one_step(device):
    def script():
        student, teacher = stack(device), stack(device, count=2).eval()

        def call(x):
            with torch.no_grad():
                target = teacher(x)
            return student(x) - target + student(-x)

        return fit(device, student, call=call)

    lines, messages = lines_if_all_is_the_same(script, "lowest")
    assert len(lines) == 2 and complaints(messages) == []


@on_cpu
def test_an_error_of_the_scripts_is_raised_as_it_was(device):
    def script():
        with pytest.raises(RuntimeError, match="mat1 and mat2 shapes cannot"):
            stack(device)(torch.ones(2, 5))
        return fit(device, stack(device))

    lines_if_all_is_the_same(script)
    assert compiles() > 0
