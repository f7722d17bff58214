"""Dynamo has to find the right one of a graph's compiles, whatever the script does."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from loops import compiles, complaints, KIB, set_limit, Training, whole
from torch._functorch import config
from torch._functorch._activation_checkpointing.hooks import step as hooks
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint


pytestmark = pytest.mark.only_on("cpu")


def assert_trains_as_in_eager_mode(device, script, limit, **options):
    want = script(Training(device, backend=None, **options))
    messages = set_limit(limit)
    got = script(Training(device, **options))
    weights = (list(training.blocks.parameters()) for training in (got, want))
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-5)
    return messages


def test_a_checkpoint_around_a_static_and_a_dynamic_graph(device):
    def script(training):
        for sizes in [(1024, 1024), (900, 950), *[(1024, 900)] * 4]:
            batches = map(training.batch, sizes)
            losses = [
                checkpoint(training.loss, x, use_reentrant=False) for x in batches
            ]
            sum(losses).backward()
            training.update()
        return training

    assert_trains_as_in_eager_mode(device, script, 12000 * KIB, layout=whole)


def own_checkpoint(function, *args):
    """As some libraries build one. It does not check that both runs save the same."""
    numbers, saved = itertools.count(), {}

    def unpack(number):
        if not saved:
            again = itertools.count()
            keep = lambda t: saved.update({next(again): t.detach()})  # noqa: E731
            with torch.enable_grad(), saved_tensors_hooks(keep, lambda _: None):
                function(*args)
        return saved.pop(number)

    with saved_tensors_hooks(lambda _: next(numbers), unpack):
        return function(*args)


def with_own_checkpoints(compile, blocks):
    run = compile(lambda block, x: block(x))

    def loss(x):
        for number, block in enumerate(blocks):
            x = own_checkpoint(run, block, x) if number % 2 else run(block, x)
        return x.square().mean()

    return loss


@pytest.mark.parametrize("limit", [3000, 4000])
def test_a_checkpoint_that_is_made_of_hooks(device, limit):
    messages = assert_trains_as_in_eager_mode(
        device, lambda t: t.steps(5), limit * KIB, layout=with_own_checkpoints
    )
    assert "planned a peak" in str(messages) and complaints(messages) == []


def test_a_rare_variant_after_recompiles_are_forbidden(device):
    def scaled(compile, blocks):
        blocks.scale = "large"
        return compile(
            lambda x: blocks(x).mean() * (2 if blocks.scale == "large" else 3)
        )

    set_limit(3400 * KIB)
    training = Training(device, scaled).steps(1)
    training.blocks.scale = "small"
    training.steps(4)
    torch.compiler.set_stance("fail_on_recompile")
    training.blocks.scale, before = "large", compiles()
    training.step()
    assert compiles() == before == 3


def test_many_changes_of_the_limit(device):
    training = Training(device, lambda _, blocks: None)
    training.loss = torch.compile(
        lambda x: training.blocks[0](x).mean(), backend="aot_eager", fullgraph=True
    )
    for change in range(10):
        set_limit((4000 - change) * KIB)
        training.step()
    config.step_memory_limit = None
    training.step()
    assert compiles() == 11


def test_training_in_another_thread_is_planned(device):
    messages = set_limit(3400 * KIB)
    with ThreadPoolExecutor() as pool:
        pool.submit(Training(device, whole).steps, 4).result()
    assert "planned a peak" in messages[-1] and complaints(messages) == []


def test_no_plan_is_announced_that_cannot_be_compiled(device):
    messages, training = set_limit(3400 * KIB), Training(device, whole).steps(1)
    torch.compiler.set_stance("default", skip_guard_eval_unsafe=True)
    training.steps(4)
    assert hooks.current().plans.current and "planned a peak" not in str(messages)


@pytest.mark.parametrize("is_forbidden_at_once", [True, False])
def test_a_checkpoint_while_recompiles_are_forbidden(device, is_forbidden_at_once):
    def script(training):
        training.steps(0 if is_forbidden_at_once else 4)
        for _ in range(2):
            with torch._dynamo.config.patch(error_on_recompile=True):
                x = training.batch()
                loss = checkpoint(training.loss, x, use_reentrant=False)
                loss = loss + training.loss(x)
            loss.backward()
            training.update()
        return training

    assert_trains_as_in_eager_mode(device, script, 3400 * KIB, layout=whole)


def test_each_of_the_scripts_variants_may_have_all_of_our_compiles(device):
    def by_layer(_, blocks):
        def run(number, x):
            return blocks[0](x) if number else x

        run = torch.compile(run, backend="aot_eager", fullgraph=True)
        return lambda x: checkpoint(
            run, "c", run("b", run("a", x)), use_reentrant=False
        ).mean()

    torch._dynamo.config.recompile_limit = 3
    messages = set_limit(8000 * KIB)
    Training(device, by_layer).steps(4)
    assert compiles() > 3 and "planned a peak" in messages[-1]


def test_a_function_that_recompiles_for_ever_stops_at_dynamos_limit(device):
    set_limit(8000 * KIB)
    torch._dynamo.config.recompile_limit = 2
    weight = torch.ones(4, requires_grad=True)
    run = torch.compile(lambda name: weight.sum() * len(name), backend="aot_eager")
    for length in range(5):
        run("x" * length).backward()
    assert compiles() == 2


def one_variant_for_each_name(training, **options):
    return torch.compile(
        lambda x, name: training.blocks(x).square().mean() * len(name),
        backend="aot_eager",
        **options,
    )


@pytest.mark.only_on("cpu")
def test_a_static_graph_that_we_recompile_as_dynamic_counts_once(device):
    set_limit(4500 * KIB)
    torch._dynamo.config.recompile_limit = 3
    training = Training(device)
    run = one_variant_for_each_name(training, fullgraph=True)
    training.loss = lambda x: run(x, "a") + run(x, "bb") + run(x[1:], "ccc")
    training.steps(5)
    assert compiles() > 4


def test_a_share_does_not_raise_dynamos_limit(device):
    set_limit(3400 * KIB)
    torch._dynamo.config.recompile_limit = 2
    training = Training(device)
    run = one_variant_for_each_name(training)
    for length in (1, 1, 1, 1, 2, 3, 4):
        training.loss = functools.partial(run, name="x" * length)
        training.step()
    assert compiles() == 3


def test_a_stance_that_only_delays_compiling_gets_its_plan(device):
    messages = set_limit(3400 * KIB)
    torch.compiler.set_stance("eager_then_compile")
    Training(device, whole).steps(5)
    assert "planned a peak" in messages[-1]
