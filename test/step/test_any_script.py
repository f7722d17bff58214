"""Whatever a script allocates, and however, it fits a device that is far too small."""

import copy
import io
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from loops import (
    complaints,
    fill_the_device,
    KIB,
    MIB,
    mlps,
    pager_of,
    set_limit,
    the_same_under_a_limit,
    update,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.devices import sim
from benchmarks.streamed import Lion


def trained(model, loss, kind=torch.optim.AdamW):
    optimizer = kind([p for p in model.parameters() if p.requires_grad])
    for _ in range(2):
        update(loss(), optimizer)
    return model.state_dict()


def normal(device, *shape):
    return torch.randn(shape).to(device.name)


def made_on_the_device(device):
    with torch.device(device.name):
        return nn.Sequential(*(nn.Linear(128, 128) for _ in range(16))).state_dict()


def copied(device):
    return copy.deepcopy(mlps(device, 8, 64)).state_dict()


def loaded(device):
    torch.save(mlps(device, 8, 64).state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location=device.name)


def resized(device):
    tensors = [torch.ones(16, device=device.name) for _ in range(8)]
    for size in (2**12, 2**14):
        for tensor in tensors[:4]:
            tensor.resize_(size).fill_(size)
        for tensor in tensors[4:]:
            tensor.untyped_storage().resize_(4 * size)
    outs = [torch.empty(0, device=device.name) for _ in range(4)]
    return tensors, [torch.cat(tensors, out=out) for out in outs]


def many_small_tensors(device):
    return torch.stack(
        [torch.full((256,), float(n), device=device.name) for n in range(1000)]
    )


def in_a_thread(device):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(copied, device).result()


def in_inference_mode(device):
    model = mlps(device, 8, 64)
    with torch.inference_mode(), torch.autocast(device.name, torch.bfloat16):
        x = model(normal(device, 2, 512, 64))[None]
        return F.scaled_dot_product_attention(x, x, x)


def two_whole_tensors_of_logits(device):
    """As in distillation. Each result is larger than the device."""
    student, teacher = (nn.Linear(16, 1024).to(device.name) for _ in "ab")

    def loss():
        p, q = (m(normal(device, 128, 16)).log_softmax(-1) for m in (student, teacher))
        middle = torch.stack([p, q]).logsumexp(0)
        return F.kl_div(middle, p, reduction="none", log_target=True)[
            p[:, 0] > -7
        ].sum()

    return trained(student, loss)


def one_hot_rows(device):
    router = nn.Linear(16, 64).to(device.name)

    def loss():
        shares = router(normal(device, 512, 16)).softmax(-1)
        return (
            F.one_hot(shares.topk(8).indices, 64).float().mean((0, 1)) * shares
        ).sum()

    return trained(router, loss)


def all_pairs_in_one_late_step(device):
    model, counts = mlps(device, 1), iter([8, 512])

    def loss():
        a, b = normal(device, next(counts), 2), normal(device, 256, 2)
        return (
            model(normal(device, 256, 16))[:, 0]
            * torch.min(a[:, None], b).prod(-1).amax(0)
        ).sum()

    return trained(model, loss)


def a_row_for_each_edge(device):
    model = mlps(device, 1)
    source, target = torch.randint(100, (2, 8192)).to(device.name)

    def loss():
        messages = model(x := normal(device, 100, 16)).index_select(0, source)
        return (
            x.scatter_add(0, target[:, None].expand_as(messages), messages)
            .square()
            .sum()
        )

    return trained(model, loss)


def a_critic_with_a_penalty(device):
    layers = (
        nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.LeakyReLU())
        for _ in range(3)
    )
    critic = nn.Sequential(*layers).to(device.name)

    def loss():
        x = normal(device, 2, 8, 32, 32).requires_grad_()
        return (
            torch.autograd.grad(critic(x).sum(), x, create_graph=True)[0].square().sum()
        )

    return trained(critic, loss)


def an_encoder_that_is_called_twice(device):
    model = nn.Sequential(nn.Embedding(4096, 16), mlps(device, 1)).to(device.name)

    def loss():
        a, b = (model(torch.randint(4096, (16,)).to(device.name)) for _ in "ab")
        return F.cross_entropy(a @ b.T, torch.arange(16, device=device.name))

    return trained(model, loss)


def checkpoints_and_an_optimizer_from_elsewhere(device):
    model = mlps(device, 8, 64)

    def loss():
        x = normal(device, 64, 64)
        for block in model:
            x = checkpoint(block, x, use_reentrant=False)
        return x.square().mean()

    return trained(model, loss, Lion)


def a_cache_that_grows(device):
    model, cache = mlps(device, 1), [normal(device, 64, 16) for _ in range(8)]
    with torch.no_grad():
        for _ in range(16):
            cache = [torch.cat([part, model(part[-64:])]) for part in cache]
    return cache


@pytest.mark.only_on("cpu", "sim")
@pytest.mark.parametrize(
    "script",
    [
        made_on_the_device,
        copied,
        loaded,
        resized,
        many_small_tensors,
        in_a_thread,
        in_inference_mode,
        two_whole_tensors_of_logits,
        one_hot_rows,
        all_pairs_in_one_late_step,
        a_row_for_each_edge,
        a_critic_with_a_penalty,
        an_encoder_that_is_called_twice,
        checkpoints_and_an_optimizer_from_elsewhere,
        a_cache_that_grows,
    ],
)
def test_it_fits_with_the_same_bits(device, script):
    the_same_under_a_limit(device, lambda: script(device), 300 * KIB)


@pytest.mark.only_on("sim")
def test_tensors_from_lists(device):
    def script():
        return [torch.tensor([float(n)] * 2**15, device=device.name) for n in range(8)]

    the_same_under_a_limit(device, script, 300 * KIB)


@pytest.mark.only_on("cpu")
def test_what_inductor_allocates(device):
    run = torch.compile(lambda x: (x[:, None] * x).sin().cumsum(0).cos() @ x)
    messages = fill_the_device(device, MIB)
    x = torch.rand(1024)
    torch.testing.assert_close(
        run(x), (x[:, None] * x).sin().cumsum(0).cos() @ x, rtol=1e-3, atol=1e-2
    )
    assert complaints(messages) == []


@pytest.mark.only_on("cpu", "sim")
@pytest.mark.parametrize(
    "script", [a_critic_with_a_penalty, two_whole_tensors_of_logits]
)
def test_the_limit_holds_on_a_device_that_has_more(device, script):
    messages = set_limit(MIB)
    if (device.name, script) == ("cpu", a_critic_with_a_penalty):
        # Only a first call shows what a convolution's own library allocates.
        script(device), device.take_peak(), messages.clear()
    script(device)
    assert device.take_peak() <= MIB and complaints(messages) == [], messages


@pytest.mark.only_on("sim")
def test_a_matmul_fetches_its_operands(device):
    fill_the_device(device, MIB)
    weights = [torch.ones(256, 256, device=device.name) for _ in range(8)]
    sim.take_counts()
    for weight in weights:
        weight[:8] @ weight
    assert sim.take_counts().bytes_to_device <= sum(w.nbytes for w in weights)


@pytest.mark.only_on("cpu")
def test_the_process_itself_stays_small(device):
    """The meter does not see mapped files, so this asks the system."""

    def anonymous_and_shared():
        status = Path("/proc/self/status").read_text()
        return KIB * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status)))

    def train(width):
        model = mlps(device, 32, width)
        trained(model, lambda: model(torch.ones(8, width)).sum())
        return anonymous_and_shared()

    fill_the_device(device, 16 * MIB)
    before = train(16)
    grown = train(256) - before
    assert grown < 48 * MIB, grown  # of 256 MiB
    assert pager_of(device).link.host.reserved > 200 * MIB
