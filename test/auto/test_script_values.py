"""Scripts that would notice a compile, a recomputation or a tensor that has moved.

Each runs as it is, and then as under ``run --limit``: with room, and on the least.
"""

import copy
import functools
import multiprocessing
import random
import tempfile
import threading
import time

import numpy
import pytest
import torch
import torch.nn.functional as F
from driving import as_torchscript
from loops import compiles, set_limit
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.random_scripts import snapshot
from torch_knapsack import auto


WIDTH, WORDS = 32, 256


class Model(nn.Module):
    """``step`` is given a block and its input, and does the block's work."""

    def __init__(self, device, step=None):
        super().__init__()

        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.up, self.down = (
                    nn.Linear(WIDTH, 4 * WIDTH),
                    nn.Linear(4 * WIDTH, WIDTH),
                )
                self.register_buffer("center", torch.zeros(WIDTH))

            def mlp(self, x):
                return self.down(F.gelu(self.up(x - self.center)))

            def forward(self, x):
                return x + (step or Block.mlp)(self, x)

        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks, self.unused = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, 2)
        self.device = device.name
        self.to(device.name)
        self.optimizer = torch.optim.SGD(self.parameters(), 0.1, 0.9, weight_decay=0.1)

    def forward(self, tokens):
        self.unused(hidden := self.blocks(self.embed(tokens)))
        return self.head(hidden)

    def tokens(self):
        seeded = torch.Generator().manual_seed(len(self.optimizer.state))
        return torch.randint(WORDS, (8, 32), generator=seeded).to(self.device)

    def loss(self):
        return F.cross_entropy(
            self(tokens := self.tokens()).flatten(0, 1), tokens.flatten()
        )

    def train_for(self, steps=3, loss=None, between=None, after=None):
        for _ in range(steps):
            self.optimizer.zero_grad()
            value = (loss or self.loss)()
            between and between()
            value.backward()
            self.optimizer.step()
            after and after()
        gradients = [parameter.grad for parameter in self.parameters()]
        return self.state_dict(), gradients, self.optimizer.state_dict()["state"]


def an_unused_layer_gets_no_gradient(device):
    return Model(device).train_for()


def draws_in_a_block(device):
    def step(block, x):
        F.dropout(x, 0.5)  # drawn, and never used
        keep = torch.from_numpy(numpy.random.rand(8, 1, 1) > 0.3).to(x.device)
        return F.dropout(block.mlp(x), 0.1) * keep * random.uniform(0.5, 1)

    return Model(device, step).train_for()


def python_state_in_a_block(device):
    @functools.cache
    def projection():
        return torch.randn(WIDTH, WIDTH).to(device.name) / WIDTH

    def step(block, x):
        calls.append(getattr(x, "note", None))
        return checkpoint(
            lambda x: calls.append(1) or block.mlp(x @ projection()),
            x,
            use_reentrant=False,
        )

    calls, model = [], Model(device, step)
    model.embed.register_forward_hook(lambda _, __, y: setattr(y, "note", "first"))
    return model.train_for(), calls


def a_hook_on_an_inner_tensor(device):
    def step(block, x):
        (hidden := block.up(x)).register_hook(lambda gradient: gradient * 0)
        return block.down(hidden)

    return Model(device, step).train_for()


def a_gradient_penalty(device):
    def step(block, x):
        block.extra = (y := block.mlp(x) * random.uniform(0.5, 1)).square().mean()
        return y

    def loss():
        value = model.loss() + sum(block.extra for block in model.blocks)
        (slope,) = torch.autograd.grad(value, model.embed.weight, create_graph=True)
        return value + slope.square().sum()

    model = Model(device, step)
    return model.train_for(loss=loss)


def exceptions_in_a_block(device):
    def step(block, x):
        try:
            torch.linalg.cholesky(-torch.eye(4))
        except RuntimeError:
            x = x / 2
        assert x.isfinite().all(), "not finite"
        return block.mlp(x)

    result = copy.deepcopy((model := Model(device, step)).train_for())
    model.embed.weight.data.fill_(torch.nan)
    with pytest.raises(AssertionError, match="not finite"):
        model.loss()
    return result


def modules_look_as_they_are(device):
    model, seen = Model(device), []
    for module in (model.blocks[0], model.head):
        module.register_forward_pre_hook(lambda m, _: seen.append("forward" in vars(m)))
    model.loss()
    with torch.device("meta"):
        shape = nn.Linear(WIDTH, WORDS)(torch.ones(999, WIDTH)).shape
    scripted = as_torchscript(nn.Linear(2, 16))(torch.ones(9, 2))
    return seen, model._compiled_call_impl, tuple(shape), scripted


def a_custom_op_runs_once(device):
    @torch.library.custom_op("script_values::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x * (torch.rand_like(x) > 0.5)

    noisy.register_autograd(lambda _, gradient: gradient)
    calls = []
    return Model(device, lambda block, x: block.mlp(noisy(x))).train_for(), calls


def edits_before_the_backward(device):
    def between():
        model.blocks[0].center.add_(0.3)
        model.blocks[1].center.data.add_(0.3)
        model.blocks[1].up.weight.data.mul_(0.9)
        model.head.weight.data.mul_(0.5)

    return (model := Model(device)).train_for(between=between)


def an_edit_of_the_head_inside_the_call(device):
    def halve(_, __, logits):
        model.head.weight.data.mul_(0.5)

    (model := Model(device)).register_forward_hook(halve)
    return model.train_for()


def an_input_buffer_that_numpy_reuses(device):
    def read():
        buffer[:] = numpy.random.rand(*buffer.shape)
        return model.blocks(torch.from_numpy(buffer).to(device.name) * 2)

    model, buffer = Model(device), numpy.empty((256, WIDTH), "float32")
    return model.train_for(loss=lambda: (read() - read()).square().mean())


def edits_of_the_optimizers_state(device):
    def after():
        state = model.optimizer.state_dict()["state"]
        state[0]["momentum_buffer"] = torch.zeros_like(state[0]["momentum_buffer"])
        own = dict(model.optimizer.state[model.head.weight])["momentum_buffer"]
        seen.append((own * model.head.weight).sum())

    model, seen = Model(device), []
    return model.train_for(after=after), seen


def the_gradient_of_the_logits(device):
    logits = (model := Model(device))(tokens := model.tokens())
    F.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward(inputs=[logits])
    return logits.grad, model.head.weight.grad


def a_loader_thread_repeats_no_draw(device):
    def load():
        while not done.is_set():
            drawn.extend((random.random(), torch.rand(1, dtype=torch.double).item()))
            time.sleep(0.01)

    model, drawn, done = Model(device), [], threading.Event()
    (thread := threading.Thread(target=load)).start()
    model.train_for()
    done.set()
    thread.join()
    torch.manual_seed(0), random.seed(0)
    return len(drawn) - len(set(drawn))


def logits_through_dlpack(device):
    with torch.no_grad():
        logits = (model := Model(device))(model.tokens())
    return torch.from_dlpack(torch.utils.dlpack.to_dlpack(logits)) + 0


def a_fork_saves_what_it_was_forked_with(device):
    def save():
        may_save.wait()
        torch.save(
            (model.state_dict(), model.optimizer.state_dict()["state"]), file.name
        )

    model, context = Model(device), multiprocessing.get_context("fork")
    model.train_for()
    may_save = context.Event()
    with tempfile.NamedTemporaryFile() as file:
        (child := context.Process(target=save)).start()
        later = model.train_for()
        may_save.set()
        child.join()
        return torch.load(file.name), later


def compare(device, script, limit):
    def run():
        torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
        return script(device), torch.rand(1), random.random(), numpy.random.rand()

    want = run()
    set_limit(limit)
    auto.install()
    got = run()
    if limit == "auto":
        assert snapshot(got) == snapshot(want) and compiles() == 0
        return
    # The loss runs in slices, which changes the order of its sums.
    leaves = map(torch.utils._pytree.tree_leaves, (got, want))
    for ours, theirs in zip(*leaves, strict=True):
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(ours.cpu(), theirs.cpu(), rtol=1e-4, atol=1e-5)
        else:
            assert ours == theirs


LIMITS = pytest.mark.parametrize("limit", ["auto", "lowest"])


@LIMITS
@pytest.mark.parametrize(
    "script",
    [
        an_unused_layer_gets_no_gradient,
        draws_in_a_block,
        python_state_in_a_block,
        a_hook_on_an_inner_tensor,
        a_gradient_penalty,
        exceptions_in_a_block,
        modules_look_as_they_are,
        a_custom_op_runs_once,
        edits_before_the_backward,
        an_edit_of_the_head_inside_the_call,
        an_input_buffer_that_numpy_reuses,
        edits_of_the_optimizers_state,
        the_gradient_of_the_logits,
        a_loader_thread_repeats_no_draw,
    ],
)
def test_on_any_device(device, script, limit):
    compare(device, script, limit)


@LIMITS
@pytest.mark.only_on("cpu")
@pytest.mark.parametrize(
    "script", [logits_through_dlpack, a_fork_saves_what_it_was_forked_with]
)
def test_on_a_cpu(device, script, limit):
    compare(device, script, limit)


@pytest.mark.parametrize(("limit", "is_plain"), [("16MiB", True), ("1MiB", False)])
def test_logits_are_deferred_only_where_they_would_be_paged(device, limit, is_plain):
    set_limit(limit)
    auto.install()
    model = Model(device)
    for run in (model, torch.compile(model, backend="aot_eager")):
        assert (type(run(model.tokens())) is torch.Tensor) == is_plain
