"""What a long run meets after its plan is made, on a device of the limit's size."""

import copy

import pytest
import torch
import torch.nn.functional as F
from loops import (
    assert_fills,
    compiled,
    compiles,
    complaints,
    fill_the_device,
    KIB,
    MIB,
    mlps,
    set_limit,
    sgd,
    update,
)
from torch import nn
from torch._functorch._activation_checkpointing.memory.pages import plainly
from torch._functorch._activation_checkpointing.session import session
from torch.utils.checkpoint import checkpoint


def batch(device, *shape, **options):
    return torch.randn(shape, device=device.name, **options)


def mean_square(tensor):
    return tensor.square().mean()


def test_a_skipped_batch_leaves_the_plan_as_it_is(device):
    """As after a NaN loss. The skipped call's graph lives through the next call."""
    messages, model = fill_the_device(device, MIB), mlps(device, 4)
    run, optimizer = compiled(model), sgd(model)
    for step in range(9):
        device.take_peak()
        loss = mean_square(run(batch(device, 512, 16)))
        if step != 5:
            update(loss, optimizer)
    assert_fills(device.take_peak(), MIB, 0.2)
    assert (compiles(), complaints(messages)) == (2, [])


def test_a_second_forward_beside_large_gradients(device):
    """The first view has run the plan by the time that the second one comes."""
    fill_the_device(device, limit := 5 * MIB)
    model = mlps(device, 3, 128)
    run, optimizer = compiled(lambda x: mean_square(model(x))), sgd(model)
    for step in range(6):
        x = batch(device, 320, 128)
        device.take_peak()
        (run(x) + run(-x) if step == 5 else run(x)).backward()
        if step == 4:
            assert_fills(device.take_peak(), limit, 0.2)
        if step < 5:
            optimizer.step()
            optimizer.zero_grad()
    device.resize(None)
    loss = mean_square(model(x)) + mean_square(model(-x))
    for parameter, want in zip(
        model.parameters(), torch.autograd.grad(loss, model.parameters())
    ):
        torch.testing.assert_close(parameter.grad.cpu(), want.cpu())


@pytest.mark.parametrize("frozen", [slice(0, 4), slice(3, 7)])
def test_layers_that_thaw_late(device, frozen):
    messages, model = fill_the_device(device, 1536 * KIB), mlps(device, 7, 32)
    model[frozen].requires_grad_(False)
    run = nn.Sequential(*map(compiled, model))
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    for step in range(10):
        if step == 4:
            model.requires_grad_(True)
        update(mean_square(run(batch(device, 160, 32))), optimizer)
    assert complaints(messages) == []


def test_predictions_that_pile_up_cost_few_compiles(device):
    messages, model, kept = fill_the_device(device, 6 * MIB), mlps(device, 3, 32), []
    run, optimizer = compiled(model), torch.optim.AdamW(model.parameters())
    for _ in range(24):
        y = run(batch(device, 1024, 32))
        update(mean_square(y), optimizer)
        kept.append(y.detach())
    assert complaints(messages) == [] and compiles() <= 6


def test_a_teacher_that_joins_late(device):
    messages, model = fill_the_device(device, 3 * MIB), mlps(device, 4, 32)
    run, optimizer, teacher = nn.Sequential(*map(compiled, model)), sgd(model), None
    for step in range(10):
        if step == 4:
            teacher = compiled(copy.deepcopy(model))
        x = batch(device, 768, 32, requires_grad=True)
        y = run(x)
        with torch.no_grad():
            target = 0 if teacher is None else teacher(x)
        update(mean_square(y - target), optimizer)
    assert complaints(messages) == []


def test_hooks_that_compress_what_is_saved_give_the_gradients_that_they_did(device):
    def train():
        torch._dynamo.reset()
        torch.manual_seed(0)
        model = mlps(device, 4, 32)
        run, optimizer = compiled(model), torch.optim.AdamW(model.parameters())
        pack = lambda t: t.bfloat16() if t.numel() > 20_000 else t  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(pack, torch.Tensor.float):
            for _ in range(5):
                update(mean_square(run(batch(device, 768, 32))), optimizer)
        return model[0][0].weight.tolist()

    want, messages = train(), fill_the_device(device, 3 * MIB)
    assert train() == want and complaints(messages) == []


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("first_step", [0, 3])
def test_a_checkpoint_around_compiled_blocks(device, reentrant, first_step):
    messages, model = fill_the_device(device, 1536 * KIB), mlps(device)
    run, optimizer = nn.Sequential(*map(compiled, model)), sgd(model)
    for step in range(9):
        device.take_peak()
        x = batch(device, 512, 16, requires_grad=True)
        y = (
            checkpoint(run, x, use_reentrant=reentrant)
            if step >= first_step
            else run(x)
        )
        update(mean_square(y), optimizer)
    assert_fills(device.take_peak(), 1536 * KIB, 0.2)
    assert messages and complaints(messages) == []


def test_a_cache_that_is_freed_gives_its_room_back(device):
    fill_the_device(device, limit := 4 * MIB)
    model, cache = mlps(device, 6, 32), batch(device, MIB // 2)
    run, optimizer = nn.Sequential(*map(compiled, model)), sgd(model)
    for step in range(15):
        cache = cache if step < 3 else None
        device.take_peak()
        update(mean_square(run(batch(device, 640, 32, requires_grad=True))), optimizer)
    assert_fills(device.take_peak(), limit, 0.2)


def test_a_workspace_that_is_used_once_is_not_part_of_the_step(device):
    """As cudnn.benchmark takes what is free, once, to try its algorithms."""
    set_limit(limit := 3 * MIB // 2)
    model = mlps(device)
    run, optimizer = nn.Sequential(*map(compiled, model)), sgd(model)
    for step in range(5):
        device.take_peak()
        y = run(batch(device, 512, 16, requires_grad=True))
        torch.empty(2 * MIB * (step == 0), dtype=torch.uint8, device=device.name)
        update(mean_square(y), optimizer)
    assert_fills(device.take_peak(), limit, 0.2)


def test_a_limit_that_the_first_steps_met_is_not_refused(device):
    """The loop keeps the last logits through the next forward."""
    messages = fill_the_device(device, 7 * MIB + 256 * KIB)
    model = nn.Sequential(nn.Embedding(2048, 16), nn.Linear(16, 2048, bias=False)).to(
        device.name
    )
    optimizer = torch.optim.AdamW(model.parameters())

    @compiled
    def run(x):
        logits = model(x)
        return logits, F.cross_entropy(logits, x)

    for _ in range(5):
        for _ in range(2):
            logits, loss = run(torch.randint(2048, (256,), device=device.name))
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert not any("peaked" in message for message in messages)


def test_an_optimizer_that_steps_inside_the_backward(device):
    layers = (nn.Sequential(nn.Linear(128, 128), nn.GELU()) for _ in range(12))
    model = nn.Sequential(*layers).to(device.name)
    size = sum(parameter.nbytes for parameter in model.parameters())
    messages = fill_the_device(device, 4 * size)
    optimizers = {p: torch.optim.AdamW([p], foreach=False) for p in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(
            lambda p: optimizers[p].step() or optimizers[p].zero_grad()
        )
    run = nn.Sequential(*map(compiled, model))
    for _ in range(6):
        mean_square(run(batch(device, 32, 128))).backward()
    assert messages and complaints(messages) == []


@pytest.mark.only_on("cpu")
def test_a_checkpointed_call_keeps_its_compile_through_other_steps(device):
    """A critic steps several times while the generator's call awaits its backward."""
    set_limit(8 * MIB)
    models = mlps(device, 2), mlps(device, 1)
    (generator, critic), optimizers = map(compiled, models), list(map(sgd, models))
    for step in range(6):
        ballast = torch.empty(7 * MIB * (step == 4), dtype=torch.uint8)
        x = torch.randn(256, 16)
        fake = checkpoint(generator, x, use_reentrant=False)
        del ballast
        for _ in range(3):
            update(mean_square(critic(fake.detach())), optimizers[1])
        (want,) = torch.autograd.grad(mean_square(models[0](x)), models[0][0][0].weight)
        mean_square(fake).backward()
        torch.testing.assert_close(models[0][0][0].weight.grad, want)
        optimizers[0].step()
        optimizers[0].zero_grad()


@pytest.mark.only_on("sim")
def test_only_a_peak_that_the_allocator_has_seen_is_said_to_pass_the_limit(device):
    messages = set_limit(MIB)
    pager = session.current().pagers.of(batch(device, 8).device)
    pager.note_peak(workspace=2 * MIB)  # as if measured beside another thread's ops
    assert complaints(messages) == []
    with plainly():
        torch.empty(2 * MIB, dtype=torch.uint8, device=device.name)
    pager.note_peak(workspace=2 * MIB)
    assert "over the step_memory_limit" in complaints(messages)[0]
