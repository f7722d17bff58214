"""``--compile`` compiles a model's blocks, and stores nothing on them."""

import copy
import pickle

import pytest
import torch
from driving import as_torchscript, Block, lines_if_all_is_the_same, stack, train
from loops import compiles, complaints
from torch import nn

from torch_knapsack.auto.blocks import describe, survey


def fit(device, model):
    def loss_of(step):
        x = torch.randn(8, 16, device=device.name, requires_grad=True)
        return model(x).square().mean()

    return train(model, loss_of)


class Holder(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        self._modules.update(parts)

    def forward(self, x):
        return x


@pytest.mark.parametrize(
    ("parts", "line"),
    [
        ({"a": nn.ModuleList([Block(), Block()])}, "by block, with x: 2 x Block."),
        ({"a": nn.ModuleDict({"b": Block()}), "c": Block()}, "with x: 2 x Block."),
        ({"a": Block(), "b": Block(), "c": Block(8)}, "with x: 3 x Block."),
        ({"a": Block(), "b": Block(8)}, "compiling Holder whole, with x."),
    ],
)
def test_repeated_blocks_are_found_however_they_are_held(parts, line):
    model = Holder(**parts)
    assert describe(model, survey(model), "x").endswith(line)


def test_the_blocks_share_one_graph_and_their_modules_are_as_they_were(device):
    def script():
        model = stack(device)
        names = [set(vars(module)) for module in model.modules()]
        result = fit(device, model)
        assert [set(vars(module)) for module in model.modules()] == names
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model.cpu()))
        return result, [fit(device, c.to(device.name)) for c in copies]

    lines, messages = lines_if_all_is_the_same(script, backend="aot_eager")
    assert lines == ["compiling Sequential by block, with aot_eager: 3 x Block."]
    assert compiles() == 1 and complaints(messages) == []


@pytest.mark.only_on("cpu")
def test_a_model_that_the_script_compiles_or_scripts_is_left_as_it_is(device):
    def script():
        model = stack(device)
        model[0].compile(backend="eager")
        return fit(device, model), as_torchscript(nn.Linear(2, 2))(torch.ones(2))

    assert lines_if_all_is_the_same(script, backend="aot_eager")[0] == []
    assert compiles() == 0
