"""Modules and optimizers that do not behave like PyTorch's own."""

import functools
import sys
import types
from importlib.machinery import ExtensionFileLoader

import pytest
import torch
from loops import fill_the_device, KIB, pager_of, set_limit
from torch import nn

from benchmarks.random_scripts import snapshot


on_cpu = pytest.mark.only_on("cpu")


class Sign(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self, closure=None):
        if closure is not None:
            with torch.enable_grad():
                closure()
        for param in self.param_groups[0]["params"]:
            param.sub_(param.grad.sign(), alpha=1e-3)


def matrices(*types):
    return [nn.Parameter(torch.randn(128, 128).to(dtype)) for dtype in types]


def compiled_adam():
    optimizer = torch.optim.Adam(matrices(*[torch.float32] * 3))
    return optimizer, torch.compile(lambda: optimizer.step(), backend="aot_eager")


def compiled_with_no_break():
    optimizer = Sign(matrices(torch.float32))
    compile = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    return optimizer, compile(lambda: optimizer.step())


def adafactor_on_mixed_types():
    optimizer = torch.optim.Adafactor(matrices(torch.bfloat16, *[torch.float32] * 2))
    return optimizer, optimizer.step


def on_shared_memory():
    (one,) = matrices(torch.float32)
    params = one, nn.Parameter(one.data)
    optimizer = torch.optim.AdamW(params, lr=0.1, weight_decay=0.5, foreach=True)
    return optimizer, optimizer.step


def with_a_patched_class(own=torch.optim.RMSprop.step):
    @functools.wraps(own)
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1e-3)
        own(self)

    # A folder of the script's, or its environment, may have this name.
    step.__code__ = step.__code__.replace(co_filename="/envs/torch/train.py")
    torch.optim.RMSprop.step = step
    optimizer = torch.optim.RMSprop(matrices(*[torch.float32] * 3))
    return optimizer, optimizer.step


@on_cpu
@pytest.mark.parametrize(
    "make",
    [
        compiled_adam,
        compiled_with_no_break,
        adafactor_on_mixed_types,
        on_shared_memory,
        with_a_patched_class,
    ],
)
def test_an_optimizer_that_may_not_step_in_pieces(device, make):
    def script():
        torch._dynamo.reset()
        torch.manual_seed(0)
        optimizer, step = make()
        params = optimizer.param_groups[0]["params"]
        for _ in range(2):
            for param in params:
                param.grad = torch.randn_like(param) / 1000
            step()
        return snapshot([param.float() for param in params])

    want = script()
    set_limit("lowest")
    assert script() == want


@pytest.mark.only_on("sim")
def test_a_closure_of_an_unknown_optimizer_has_its_copies_hidden(device):
    fill_the_device(device, 1024 * KIB)
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(16))).to(device.name)
    optimizer, x = Sign(model.parameters()), torch.ones(128, 128, device=device.name)
    for _ in range(3):
        optimizer.step(closure=lambda: model(x).sum().backward())
    assert pager_of(device).guide is not None


@on_cpu
def test_an_unknown_optimizer_reads_its_closure(device):
    class Reading(Sign):
        def step(self, closure):
            closure()
            return closure.loss

    class Closure:
        def __call__(self):
            self.loss = 3

    set_limit("1GiB")
    assert Reading(matrices(torch.float32)).step(closure=Closure()) == 3


@on_cpu
def test_a_process_that_was_set_up_in_unusual_ways(device):
    sys.setrecursionlimit(10**9)
    sys.modules["shim"] = shim = types.ModuleType("shim")  # as mypyc makes them
    shim.__loader__ = ExtensionFileLoader("shim", "never_loaded.so")
    set_limit("1GiB")
    assert pager_of(device).policy.limit == 2**30
    assert torch.Tensor.data.__name__ == "data"


@on_cpu
def test_a_module_whose_parameters_are_a_list_of_groups(device):
    class Grouped(nn.Linear):
        def parameters(self):
            return [{"params": [self.weight]}, {"params": [self.bias], "lr": 0}]

    set_limit("1GiB")
    (model := Grouped(2, 1))(torch.ones(2)).backward()
    assert model.weight.grad.tolist() == [[1, 1]]


@on_cpu
def test_a_recursive_module_goes_as_deep_as_with_no_limit(device):
    class Tree(nn.Linear):
        def forward(self, depth):
            return self(depth - 1) + self.bias if depth else self.bias

    def deepest():
        for depth in range(20, 2000, 20):
            try:
                Tree(1, 1)(depth)
            except RecursionError:
                return depth

    want = deepest()
    set_limit("1GiB")
    assert deepest() >= want
