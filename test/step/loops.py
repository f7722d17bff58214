"""Small training loops, with their compiled code laid out in several ways."""

import ctypes
import gc
import logging
import random
import re
import sysconfig
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._functorch._activation_checkpointing.session import session
from torch.utils.checkpoint import checkpoint

from benchmarks.devices.building import built
from benchmarks.random_scripts import snapshot


KIB, MIB = 2**10, 2**20


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", **options)


def mlps(device, count=6, width=16):
    def mlp():
        return nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    return nn.Sequential(*(mlp() for _ in range(count))).to(device.name)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)


def update(loss, optimizer):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 128), nn.Linear(128, 32)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(F.layer_norm(x, (32,)))))


def one_by_one(compile, blocks):
    block = compile(lambda block, x: block(x))

    def loss(x):
        for module in blocks:
            x = block(module, x)
        return x.square().mean()

    return loss


def whole(compile, blocks):
    return compile(lambda x: blocks(x).square().mean())


def with_a_break(compile, blocks):
    def loss(x):
        x = blocks[:2](x)
        torch._dynamo.graph_break()
        return blocks[2:](x).square().mean()

    return compile(loss)


def called_twice(compile, blocks):
    tower = whole(compile, blocks[:2])
    return lambda x: tower(x) + tower(-x)


def with_checkpoints(compile, blocks):
    first, rest = compile(lambda x: blocks[0](x)), whole(compile, blocks[1:])
    return lambda x: rest(checkpoint(first, x, use_reentrant=False))


def with_regions(compile, blocks):
    region = torch.compiler.nested_compile_region(
        lambda b, x: x + b.down(b.up(x).sin())
    )

    def loss(x):
        for module in blocks:
            x = region(module, x)
        return x.square().mean()

    return compile(loss)


def with_eager_blocks(compile, blocks):
    norm = compile(lambda x: F.layer_norm(x, (32,)))

    def loss(x):
        for module in blocks:
            x = module(norm(x))
        return x.square().mean()

    return loss


LAYOUTS = (
    one_by_one,
    whole,
    with_a_break,
    called_twice,
    with_checkpoints,
    with_regions,
)


class Training:
    """Four blocks and two optimizers. With no backend, it runs in eager mode."""

    def __init__(self, device, layout=one_by_one, backend="aot_eager", micro_batches=1):
        torch._dynamo.reset()
        counters.clear()
        gc.collect()
        torch.manual_seed(0)
        self.device, self.micro_batches, self.losses = device, micro_batches, []
        self.blocks = nn.Sequential(*(Block() for _ in range(4))).to(device.name)
        halves = self.blocks[:2], self.blocks[2:]
        self.optimizers = [torch.optim.Adam(half.parameters()) for half in halves]
        self.loss = layout(
            lambda fn: torch.compile(fn, backend=backend) if backend else fn,
            self.blocks,
        )

    def batch(self, rows=1024):
        return torch.randn(rows, 32, device=self.device.name, requires_grad=True)

    def update(self):
        nn.utils.clip_grad_norm_(self.blocks.parameters(), 1.0)
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()

    def step(self, rows=1024):
        for _ in range(self.micro_batches):
            loss = self.loss(self.batch(rows))
            loss.backward()
            self.losses.append(loss.item())
            del loss
        self.gradient = self.blocks[0].up.weight.grad.tolist()
        self.update()

    def steps(self, count):
        for _ in range(count):
            self.step()
        return self

    def peak(self, rows=1024):
        """Of one more step, by the device's own count."""
        self.device.take_peak()
        self.step(rows)
        return self.device.take_peak()


def compiles():
    return counters["aot_autograd"]["total"]


def set_limit(limit, **settings):
    """Returns the list that the limit's messages go to from now on."""
    for name, value in {"step_memory_limit": limit, **settings}.items():
        setattr(config, name, value)
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    # Whether a compile is slow enough for a line depends on the machine.
    handler.addFilter(lambda record: not record.name.endswith("waiting"))
    logging.getLogger("torch._functorch._activation_checkpointing").addHandler(handler)
    return messages


def fill_the_device(device, limit):
    """The limit is the device's size, so to pass it is to run out of memory."""
    gc.collect()
    device.resize(limit)
    return set_limit(limit)


def pager_of(device):
    return session.current().pagers.of(torch.device(device.name))


def is_evicted(tensor):
    (page,) = session.current().pagers.of(tensor.device).pages_of([tensor])
    return page.block is not None


def crowd_out(device, size):
    """Fill ``size`` bytes of the device for a moment, in parts that each fit."""
    return len([torch.ones(size // 32, device=device.name) for _ in range(8)])


def the_same_under_a_limit(device, script, limit, has_to_move=True):
    """Run ``script`` with no limit, and then on a device of that size.

    All that it returns has to be the same to the bit. ``limit`` may be a share of the
    first run's peak. Returns the limit's messages.
    """

    def run():
        torch.manual_seed(0)
        random.seed(0)
        return snapshot((script(), torch.rand(1), random.random()))

    want = run()
    peak = device.take_peak()
    limit = int(limit * peak) if isinstance(limit, float) else limit
    gc.collect()
    device.resize(limit if isinstance(limit, int) else None)
    messages = set_limit(limit)
    assert run() == want
    assert complaints(messages) == [] or limit == "lowest", messages
    assert not has_to_move or pager_of(device).traffic
    return messages


def extension():
    root = (Path(torch.__file__).parent / "lib").resolve().parent
    flags = ["-std=c++20", f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
    flags += f"-I{sysconfig.get_path('include')}", "-ltorch_python"
    return ctypes.PyDLL(built(Path(__file__).with_name("extension.cpp"), "c++", flags))


def complaints(messages):
    """Those that a run with no trouble does not get."""
    return [
        m
        for m in messages
        if not re.search(
            "planned a peak|Recomputing frees|turned on|room unused|as slow", m
        )
    ]


def assert_fills(peak, limit, unused=0.15):
    assert (1 - unused) * limit <= peak <= limit, f"{peak / limit:.3f} of the limit"
