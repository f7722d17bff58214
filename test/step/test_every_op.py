"""PyTorch's own samples of each op, under the pager's mode and with no room at all."""

import contextlib
import functools
import itertools
import math

import pytest
import torch
from loops import pager_of, set_limit
from torch._functorch import config
from torch._functorch._activation_checkpointing.units.tape import saved
from torch.utils import _pytree as pytree

from benchmarks.random_scripts import counting_replays, snapshot


# Under any mode PyTorch takes other formulas for these. docs/step.md lists them.
OTHER_FORMULAS = (
    *("prod", "masked.prod", "min", "max", "ormqr"),
    *("linalg.svdvals", "linalg.eigvalsh", "linalg.cond", "norm.nuc"),
    *("cumprod", "masked.cumprod", "linalg.vander") * (torch.__version__ < "2.13"),
)
# These differ from one run to the next, or resize an operand that they should not.
UNSTEADY = ("empty", "new_empty", "linalg.lstsq", "nn.functional.soft_margin_loss")
# In each of these, the mode or the ``out=`` form has once changed a result.
FEW = (
    *("fft.fft", "cholesky", "ldexp", "take_along_dim", "sgn", "std", "addmm", "cat"),
    *("linalg.pinv", "pinverse", "cdist"),
    *(
        f"nn.functional.{name}"
        for name in ("rrelu", "bilinear", "binary_cross_entropy")
    ),
    *(
        "nn.functional.scaled_dot_product_attention",
        "nn.functional.batch_norm",
        "einsum",
    ),
)


@contextlib.contextmanager
def inference_under_autocast():
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        yield


def outcome(op, sample, modes):
    def copy(tensor):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    def tensors(tree):
        return [t for t in pytree.tree_leaves(tree) if isinstance(t, torch.Tensor)]

    torch.manual_seed(0)
    given = pytree.tree_map_only(
        torch.Tensor, copy, (sample.input, sample.args, sample.kwargs)
    )
    with modes():
        results = tensors(op.op(given[0], *given[1], **given[2]))
    if losses := [t.abs().sum() for t in results if t.requires_grad]:
        leaves = [t for t in tensors(given) if t.requires_grad]
        results += tensors(torch.autograd.grad(losses, leaves, allow_unused=True))
    dense = [
        t for t in results + tensors(given) if t.layout == torch.strided and t.numel()
    ]
    strides = [[s for s, n in zip(t.stride(), t.shape) if n > 1] for t in dense]
    return snapshot(
        (dense, strides, [t._version for t in tensors(given)], torch.rand(1))
    )


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("names", [FEW, ()], ids=["few", "all"])
def test_values_gradients_and_strides_are_the_same(device, names):
    from torch.testing._internal.common_methods_invocations import op_db

    cases = []
    for op, (dtype, modes) in itertools.product(
        (op for op in op_db if op.name in names or not names),
        [
            (torch.float32, contextlib.nullcontext),
            (torch.complex64, contextlib.nullcontext),
            (torch.float32, inference_under_autocast),
            (torch.float32, functools.partial(torch.autocast, "cpu", torch.bfloat16)),
        ],
    ):
        is_left_out = {op.name, op.full_name} & {*OTHER_FORMULAS} or op.name.startswith(
            UNSTEADY
        )
        if is_left_out or dtype not in op.supported_dtypes("cpu"):
            continue
        with contextlib.suppress(Exception):  # such as an op with no 16-bit kernel
            samples = op.sample_inputs("cpu", dtype, requires_grad=op.supports_autograd)
            for sample in itertools.islice(samples, 0, 12, 4):
                cases.append((op, sample, modes, outcome(op, sample, modes)))
    assert len(cases) > 5 * len(FEW)
    for limit, reserve in (("1GiB", None), (1024, 0.999)):
        set_limit(limit, step_memory_reserve=reserve)
        wrong = {op.name for op, *call, want in cases if outcome(op, *call) != want}
        assert not wrong, wrong
        config.step_memory_limit = None


def encoded(x):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad():
        return layer(x.bfloat16()), layer(x), layer.self_attn(x, x, x)[0]


def sampled(x):
    grid = torch.nn.functional.affine_grid(x[:, :2, :3], (4, 1, 9, 9), False)
    return grid, torch.sparse.mm(torch.eye(6).to_sparse(), x[0])


@pytest.mark.only_on("cpu")
@pytest.mark.parametrize(
    "run", [encoded, sampled, "compiled"], ids=["encoder", "grid", "compiled"]
)
def test_autocast_acts_inside_kernels_that_the_samples_lack(device, run):
    def script():
        torch.manual_seed(0)
        torch._dynamo.reset()
        x = torch.randn(4, 6, 8, requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16):
            results = call(x)
        return [t.dtype for t in results], snapshot([t.float() for t in results])

    def traced(x):
        grid = torch.nn.functional.affine_grid(x[:, :2, :3], (4, 1, 9, 9), False)
        return (
            grid,
            torch.linalg.pinv(x),
            torch.bilinear(x[0], x[1], x[:, :4].repeat(1, 2, 1)),
        )

    call = torch.compile(traced, backend="aot_eager") if run == "compiled" else run
    want = script()
    set_limit("1GiB")
    assert script() == want


class Around(torch.nn.Module):
    """The gradient of its weight needs the op's results, which only a replay has."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, op, sample):
        given = sample.input, sample.args, sample.kwargs
        first, args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, given)
        results = pytree.tree_leaves(op(first, *args, **kwargs))
        dense = (t for t in results if torch.is_tensor(t) and t.layout == torch.strided)
        return sum((t * self.weight).abs().sum() for t in dense) + self.weight


@pytest.mark.skipif(not saved.IS_SUPPORTED, reason="torch 2.9")
@pytest.mark.only_on("cpu")
@pytest.mark.parametrize("names", [FEW, ()], ids=["few", "all"])
def test_a_replay_has_the_same_bits(device, names):
    from torch.testing._internal.common_methods_invocations import op_db

    def gradients(op, sample, casts, drops):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled=casts):
            loss = (around := Around())(op, sample)
        pager_of(device).drop(math.inf if drops else 0)
        given = pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
        leaves = [t for t in given if torch.is_tensor(t) and t.requires_grad]
        found = torch.autograd.grad(loss, [around.weight, *leaves], allow_unused=True)
        return snapshot([t for t in found if t is not None and not t.is_sparse])

    set_limit("8GiB", step_memory_offload=False)
    cases = []
    for op in (op for op in op_db if op.name in names or not names):
        if op.name.startswith(UNSTEADY):
            continue
        calls = (op.op, False), (op.inplace_variant, False), (op.op, True)
        for function, casts in (call for call in calls if call[0]):
            with contextlib.suppress(Exception):  # such as one with no derivative
                samples = op.sample_inputs(
                    "cpu", torch.float32, requires_grad=op.supports_autograd
                )
                for sample in itertools.islice(samples, 0, 12, 4):
                    want = gradients(function, sample, casts, False)
                    cases.append((op.name, function, sample, casts, want))
    with counting_replays() as replays:
        wrong = {name for name, *call, want in cases if gradients(*call, True) != want}
    assert not wrong, wrong
    assert len(replays) > len(cases) > len(FEW)
