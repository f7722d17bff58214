"""The cases of test_cuda_graphs.py, which need a process of their own."""

import contextlib
import json
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

from benchmarks import fake_cuda as fake
from benchmarks.fake_cuda import attention, fake_cuda, partition


# isort: split

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._functorch._activation_checkpointing.graphs.sizes import Sizes
from torch._functorch._activation_checkpointing.kernels.calls import KernelCall
from torch._functorch._activation_checkpointing.kernels.costs import op_flops
from torch._functorch._activation_checkpointing.kernels.workspace import kernel_usage
from torch._inductor.fx_passes import pad_mm
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.compiling import lowest_limit


LOWEST = {"activation_memory_budget_solver": "peak", "activation_memory_budget": 0.0}
CASES = []


def tensors(*shapes, dtype=torch.bfloat16):
    with fake_cuda():
        return [torch.empty(s, dtype=dtype, requires_grad=True) for s in shapes]


def nodes(module, name):
    return [
        n
        for n in module.graph.nodes
        if n.op == "call_function" and name in str(n.target)
    ]


def reported(step, backend="aot_eager", **settings):
    with tempfile.TemporaryDirectory() as folder:
        modules = partition(
            step, backend, activation_memory_report_dir=folder, **settings
        )
        (file,) = Path(folder).iterdir()
        return *modules, json.loads(file.read_text())


@CASES.append
def attention_with_grouped_queries():
    for kernel, kv_heads in (("flash", 2), ("flash", 8), ("efficient", 8)):
        q, k = tensors((1, 8, 1024, 64), (1, kv_heads, 1024, 64))
        run = attention(kernel)
        forward, backward = partition(
            lambda q=q, k=k, run=run: run(q.sin(), k, k).sum(),
            activation_memory_peak_limit="1GiB",
        )
        assert op_flops(*nodes(forward, "attention")) == 4 * 8 * 1024 * 1024 * 64
        call = KernelCall.of_node(
            Sizes(backward.graph), *nodes(backward, "attention_backward")
        )
        assert round(kernel_usage(call).workspace / q.nbytes) == (
            4 if kv_heads == 2 else 2
        )


@CASES.append
def grouped_matmuls():
    x, *weights = tensors((65536, 2048), *[(4, 2048, 8192), (4, 8192, 2048)] * 6)
    with fake_cuda():
        ends = torch.zeros(4, dtype=torch.int32)

    def step():
        h = x
        for up, down in zip(weights[::2], weights[1::2]):
            wide = torch._grouped_mm(h, up, ends)
            h = h + torch._grouped_mm(F.silu(wide) * wide.cos(), down, ends)
        return h.square().sum()

    forward, backward, report = reported(
        step, **{**LOWEST, "activation_memory_budget": 0.5}
    )
    assert report["forward_flops"] == 12 * 2 * 65536 * 2048 * 8192
    assert (len(nodes(backward, "grouped_mm")), report["plan"]["share_redone"]) == (
        24,
        0,
    )


@CASES.append
def matmul_with_a_wider_result():
    a, b = tensors((2, 64, 32), (2, 32, 16))

    def step():
        return (torch.bmm(a.detach(), b.detach(), torch.float32) * a[..., :16]).sum()

    report = reported(step, activation_memory_peak_limit="1GiB")[2]
    assert report["forward_flops"] == 2 * 2 * 64 * 32 * 16


@CASES.append
def collectives_of_dtensor():
    import torch.distributed.tensor  # noqa: F401

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    group, (x, w) = dist.group.WORLD.group_name, tensors((64, 64), (64, 64))

    def step():
        h = x
        for _ in range(3):
            moved = torch.ops._dtensor.shard_dim_alltoall(h.detach(), 0, 1, group)
            h = (h @ w).sin() * moved.reshape(64, 64)
        return h.sum()

    for settings in (LOWEST, {"activation_memory_budget": 0.0}):
        forward, backward = partition(step, **settings)
        assert [len(nodes(m, "alltoall")) for m in (forward, backward)] == [3, 0]


@CASES.append
def profile_estimator_with_an_embedding():
    table, w = tensors((100, 64), (64, 64))
    with fake_cuda():
        tokens = torch.zeros(512, dtype=torch.long)
    settings = {**LOWEST, "activation_memory_budget_runtime_estimator": "profile"}
    _, backward = partition(
        lambda: (F.embedding(tokens, table) @ w).sin().sum(), **settings
    )
    assert nodes(backward, "embedding_dense_backward")


@CASES.append
def bytes_count_against_their_own_device():
    (w,) = tensors((64, 64))
    with fake_cuda():
        table = torch.empty(2**21, 64, device="cpu", requires_grad=True)
        tokens = torch.zeros(4, dtype=torch.long, device="cpu")

    def step():
        return (F.embedding(tokens, table).to("cuda:0", torch.bfloat16) @ w).sin().sum()

    peak = reported(step, activation_memory_peak_limit="1MiB")[2]["plan"]["peak_bytes"]
    assert w.nbytes < peak < 2 * w.nbytes and peak % 512 == 0, peak


@CASES.append
def a_sliced_head_in_bfloat16():
    x, w = tensors((4096, 64), (64, 8192))
    with fake_cuda():
        labels = torch.zeros(4096, dtype=torch.long)
    for backend in ("aot_eager", "inductor"):
        forward, backward, report = reported(
            lambda: F.cross_entropy((x @ w).float(), labels), backend, **LOWEST
        )
        assert report["plan"]["peak_bytes"] < report["default_plan"]["peak_bytes"] / 6
        assert nodes(forward, "mm.dtype") and not nodes(backward, "mm")


@CASES.append
def a_refusal_counts_on_slicing_in_bfloat16():
    x, w = tensors((4096, 64), (64, 8192))
    with fake_cuda():
        labels = torch.zeros(4096, dtype=torch.long)
    head = torch.compile(
        lambda: F.cross_entropy((x @ w).float(), labels), backend="aot_eager"
    )
    logits = 4096 * 8192 * 2
    assert lowest_limit(head) < logits


@CASES.append
def a_sliced_head_without_out_dtype():
    with fake_cuda():
        labels = torch.zeros(512, dtype=torch.long)
    old_card = mock.patch.object(fake, "CAPABILITY", (7, 5))
    for dtype, setting in (
        (torch.float16, contextlib.nullcontext()),
        (torch.bfloat16, mock.patch.object(torch.version, "hip", "7.0")),
        (torch.bfloat16, old_card),
    ):
        x, w = tensors((512, 64), (64, 512), dtype=dtype)
        with setting:
            *modules, report = reported(
                lambda x=x, w=w: F.cross_entropy((x @ w).float(), labels), **LOWEST
            )
        matmuls = [node for module in modules for node in nodes(module, "mm")]
        assert report["sliced"] and {n.meta["val"].dtype for n in matmuls} == {dtype}


@CASES.append
def a_padded_vocabulary():
    def head(length, limit):
        x, w = tensors((4, length, 768), (50257, 768))
        with fake_cuda():
            labels = torch.zeros(4 * length, dtype=torch.long)

        def step():
            return F.cross_entropy(F.linear(x, w).float().flatten(0, 1), labels)

        with mock.patch.object(pad_mm, "should_pad_bench_key") as timed:
            forward, _, report = reported(
                step, "inductor", activation_memory_peak_limit=limit
            )
        assert not timed.called and report["sliced"] and not report["error"]
        return {
            size % 8
            for n in nodes(forward, "mm")
            for size in n.meta["val"].shape
            if size > 50000
        }

    assert head(1024, "500MiB") == {0}
    # Padding the tokens would stop the slicing.
    assert head(1023, "400MiB") == {1}


@CASES.append
def flex_attention_is_attention():
    q, k = tensors((1, 8, 1024, 64), (1, 2, 512, 64))
    forward, backward = partition(
        lambda: flex_attention(q.sin(), k, k, enable_gqa=True).sum(),
        activation_memory_peak_limit="1GiB",
    )
    flops = 4 * 8 * 1024 * 512 * 64
    assert op_flops(*nodes(forward, "flex_attention")) == flops
    assert op_flops(*nodes(backward, "flex_attention")) == flops * 5 // 2


for case in CASES:
    if sys.argv[1:] and case.__name__ not in sys.argv:
        continue
    try:
        case()
        print("ok", case.__name__)
    except Exception:
        traceback.print_exc(file=sys.stdout)
