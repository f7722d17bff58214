"""A script that runs again finds its compiles and its plan, if they still hold."""

import contextlib
import functools
import os
import tempfile
from typing import NamedTuple

import pytest
import torch
from loops import (
    compiles,
    complaints,
    fill_the_device,
    KIB,
    one_by_one,
    set_limit,
    Training,
    whole,
    with_checkpoints,
    with_eager_blocks,
)
from torch._dynamo.utils import counters
from torch._functorch import config
from torch._inductor.runtime.cache_dir_utils import cache_dir

from benchmarks.devices.isolated import run_isolated, why_unavailable


LIMIT = 3400 * KIB


class Run(NamedTuple):
    peaks: list
    losses: list
    gradient: list
    compiles: int
    hits: int
    messages: list


def as_a_job(folder, script, device):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
    config._config["enable_autograd_cache"].env_value_force = True
    return script(device)


@pytest.fixture
def job(tmp_path):
    def run(script, on="sim", cache="cache", **options):
        if reason := why_unavailable(on):
            pytest.skip(reason)
        script = functools.partial(script, **options)
        function = functools.partial(as_a_job, tmp_path / cache, script)
        return run_isolated(function, on, ["warm_start"])

    return run


def train(device, rows=(1024,) * 4, limit=LIMIT, held=0, prepare=None, **options):
    messages = fill_the_device(device, limit)
    config.activation_memory_slicing = "backend" not in options  # Inductor is slow
    training = Training(device, **options)
    training.held = torch.empty(held, dtype=torch.uint8, device=device.name)
    if prepare is not None:
        prepare(training)
    peaks = [training.peak(count) for count in rows]
    hits = counters["aot_autograd"]["autograd_cache_hit"]
    return Run(peaks, training.losses, training.gradient, compiles(), hits, messages)


def assert_same_training(again, first):
    """Sliced plans round differently."""
    torch.testing.assert_close(again.losses, first.losses, rtol=1e-5, atol=0)
    torch.testing.assert_close(again.gradient, first.gradient, rtol=1e-3, atol=1e-6)
    assert complaints(again.messages) == []


@pytest.mark.parametrize(
    "on, options",
    [
        ("sim", {"layout": one_by_one, "micro_batches": 2}),
        ("sim", {"layout": with_checkpoints}),
        ("cpu", {"layout": whole}),
        ("cpu", {"backend": "inductor"}),
    ],
)
def test_a_restart_runs_the_settled_plan_at_once(job, on, options):
    first, again = (job(train, on=on, **options) for _ in range(2))
    assert first.peaks[1] < 0.85 * first.peaks[-1]
    under_hooks = options.get("layout") is with_checkpoints  # it is not cached
    assert again.hits == again.compiles - under_hooks > 0
    assert again.peaks[0] > 0.85 * first.peaks[-1]  # it lacks the optimizer's state
    assert again.peaks[-1] == pytest.approx(first.peaks[-1], rel=0.01)
    assert_same_training(again, first)


def with_a_job_id(training):
    """Dynamo then remembers which sizes vary, and makes no static graph again."""
    torch.compiler.config.job_id = "restarts"


@pytest.mark.parametrize("prepare, static", [(None, 1), (with_a_job_id, 0)])
def test_a_graph_with_dynamic_sizes_resumes_its_share(job, prepare, static):
    run = functools.partial(job, train, layout=whole, prepare=prepare)
    first, again = run(rows=(1000, 900, 1024, 950, 980)), run(rows=(970, 1010, 1024))
    assert (first.compiles, again.compiles, again.hits) == (3, 1 + static, 1)
    assert again.peaks[1] > 0.9 * first.peaks[-1] and complaints(again.messages) == []


def with_dynamic_sizes(training):
    compile = functools.partial(torch.compile, backend="aot_eager", dynamic=True)
    training.loss = whole(compile, training.blocks)


def test_a_restart_with_a_smaller_batch_recomputes_less(job):
    run = functools.partial(job, train, on="cpu", prepare=with_dynamic_sizes)
    first, again = run(rows=(1024,) * 4), run(rows=(200,) * 4)
    assert "redoing 0%" not in first.messages[-1] and "redoing 0%" in again.messages[-1]


def searching(device):
    set_limit(LIMIT, step_memory_max_slowdown=1.1)
    with_dynamic_sizes(training := Training(device))
    for rows in (4096, 2048, 256):
        with contextlib.suppress(torch.OutOfMemoryError):
            for _ in range(12):
                training.step(rows)
            return rows


def test_a_search_finds_a_batch_size_for_a_compiled_model(job):
    assert job(searching, on="cpu") == 256


def with_attention(training):
    """Its time grows faster with the batch than its memory does."""

    def loss(x):
        heads = training.blocks(x)[None, None]
        mixed = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return mixed.square().mean()

    training.loss = torch.compile(loss, backend="aot_eager", dynamic=True)


def test_a_resumed_share_is_not_replaced_by_its_equal(job):
    options = {"on": "cpu", "prepare": with_attention, "rows": (700, 1024, 900, 950)}
    first, again = (job(train, **options) for _ in range(2))
    assert (first.compiles, again.compiles, again.hits) == (2, 1, 1)


def test_a_batch_past_the_plan_needs_no_other_compile(job):
    rows = 1000, 900, 1024, 950, 980, 1100, 990, 1120, 940
    first, again = (job(train, layout=one_by_one, rows=rows) for _ in range(2))
    assert again.hits == again.compiles == 2
    assert_same_training(again, first)


def with_dropout(training):
    blocks = training.blocks

    def loss(x):
        scale = torch.tensor([0.5, 2.0], device=x.device).prod()  # a constant
        for block in blocks:
            x = torch.nn.functional.dropout(block(x), 0.1)
        return x.square().mean() * scale

    training.loss = torch.compile(loss, backend="aot_eager")


def test_random_draws_and_constants_come_back_from_the_cache(job):
    first, again = (job(train, on="cpu", prepare=with_dropout) for _ in range(2))
    assert again.hits == again.compiles > 0
    assert_same_training(again, first)


def with_wider_blocks(training):
    training.blocks[3].up = torch.nn.Linear(32, 256, device=training.device.name)
    training.blocks[3].down = torch.nn.Linear(256, 32, device=training.device.name)


@pytest.mark.parametrize(
    "change",
    [
        {"held": 700 * KIB},
        {"rows": (1300,) * 5},
        {"prepare": with_wider_blocks},
        {"layout": with_eager_blocks},
    ],
    ids=["held", "rows", "graph", "eager_code"],
)
def test_a_plan_that_no_longer_fits_is_made_anew(job, change):
    job(train)
    changed = {"rows": (1024,) * 5, **change}
    stale, fresh = job(train, **changed), job(train, cache="empty", **changed)
    assert "planned a peak" in "".join(stale.messages)
    assert stale.peaks[-1] == pytest.approx(fresh.peaks[-1], rel=0.02)
    assert_same_training(stale, fresh)


def test_a_limit_that_is_a_little_higher_resumes_the_share(job):
    first, again = job(train), job(train, limit=LIMIT + 8 * KIB)
    assert again.hits == again.compiles and again.peaks[1] > 1.15 * first.peaks[1]


def attending(device, reduces_in_16_bits):
    set_limit(LIMIT)
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(reduces_in_16_bits)
    torch.manual_seed(0)
    x = torch.randn(2, 64, 16, dtype=torch.bfloat16, requires_grad=True)

    def attend(x):  # with three dimensions, it takes the math path
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    (y := torch.compile(attend, backend="aot_eager")(x)).sum().backward()
    return torch.equal(y, attend(x))


def test_a_flag_that_changes_the_traced_graph_is_part_of_the_key(job):
    assert all(job(attending, on="cpu", reduces_in_16_bits=b) for b in (False, True))


def with_moves_off(training):
    config.step_memory_offload = False


@pytest.mark.parametrize("change", [{"limit": 2800 * KIB}, {"prepare": with_moves_off}])
def test_a_share_is_not_resumed_where_it_may_not_fit(job, change):
    first, again = job(train), job(train, **change)
    assert again.peaks[1] == pytest.approx(first.peaks[1], rel=0.05)
    assert again.peaks[1] < 0.85 * first.peaks[-1]


def test_damaged_files_are_misses(job, tmp_path):
    first = job(train)
    files = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert any("aotautograd" in file.parts for file in files)
    for file in files:  # an entry that still loads, and would compute something else
        data = file.read_bytes()
        file.write_bytes(data.replace(b"aten.add.", b"aten.sub.") + b"\0")
    again = job(train)
    assert again.hits == 0
    assert_same_training(again, first)


def with_a_custom_op(factor, training):
    @torch.library.custom_op("restarts::same", mutates_args=())
    def same(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    same.register_fake(torch.empty_like)
    same.register_autograd(lambda _, gradient: gradient * factor)
    training.loss = whole(
        functools.partial(torch.compile, backend="aot_eager"),
        lambda x: same(training.blocks(x)),
    )


def test_an_edited_backward_of_a_custom_op_is_used(job):
    run, rows = functools.partial(job, train), (1024,)
    one, zero = (functools.partial(with_a_custom_op, factor) for factor in (1, 0))
    assert torch.tensor(run(prepare=one, rows=rows).gradient).any()
    assert not torch.tensor(run(prepare=zero, rows=rows).gradient).any()


def surprised_with_no_recompiles(device):
    fill_the_device(device, LIMIT)
    training = Training(device, whole).steps(4)
    torch.compiler.set_stance("fail_on_recompile")
    training.held = torch.empty(700 * KIB, dtype=torch.uint8, device=device.name)
    return len(training.steps(6).losses), compiles()


def test_a_job_that_forbids_recompiles_goes_on_in_every_run(job):
    assert [job(surprised_with_no_recompiles) for _ in range(2)] == [(10, 2), (10, 1)]


def retaining(device, backend, retains):
    set_limit(LIMIT, activation_memory_slicing=False)
    training = Training(device, backend=backend)
    for rows in (64, 60, 62, 63, 61) if backend == "aot_eager" else (64,):
        loss = training.loss(training.batch(rows))
        if retains:
            loss.backward(retain_graph=True)
        loss.backward()
        training.update()
    return training.blocks[0].up.weight.tolist()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_cached_backward_can_be_retained(job, backend):
    run = functools.partial(job, retaining, on="cpu", backend=backend)
    run(retains=False)
    torch.testing.assert_close(run(retains=True), run(retains=True))


@pytest.mark.only_on("cpu")
def test_nothing_is_loaded_from_a_default_folder_that_all_may_write_to(device):
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)
        os.chmod(shared := cache_dir(), 0o777)
        messages = set_limit(LIMIT, enable_autograd_cache=True)
        Training(device).steps(4)
        assert "Other users can write" in messages[0] and cache_dir() != shared
        assert not os.stat(cache_dir()).st_mode & 0o077
