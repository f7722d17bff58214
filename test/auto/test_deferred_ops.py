"""Each way to slice an op, against the whole op, on PyTorch's own samples in float64.

The ops of each sample's backward are checked too, so that covers the gradients.
"""

import itertools
import warnings
from collections import Counter

import torch
from torch._functorch._activation_checkpointing.rewrites.slicing import axes
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from torch_knapsack.auto.deferred import running
from torch_knapsack.auto.deferred.cuts import Cut
from torch_knapsack.auto.deferred.planning import Route
from torch_knapsack.auto.deferred.recording import step_of
from torch_knapsack.auto.deferred.simpler import in_simpler_form
from torch_knapsack.auto.deferred.ways import way_for


aten = torch.ops.aten
CPU = torch.device("cpu")
# No sample makes these: they are prims, or CUDA's, or are taken apart above the mode.
UNSAMPLED = """_scaled_dot_product_flash_attention_backward convert_element_type copy
    empty empty_like fma reshape"""


class Checking(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.checked, self.wrong, self.seen = Counter(), [], set()

    def compare(self, got, expected, *what):
        try:
            torch.testing.assert_close(
                got, expected, equal_nan=True, check_stride=False
            )
        except AssertionError as error:
            self.wrong.append((*what, str(error)))

    def check(self, op, args, kwargs, expected):
        if (simpler := in_simpler_form(op, args, kwargs)) is not NotImplemented:
            # A loss's total weight and logsigmoid's buffer mean nothing by themselves.
            count = 1 if isinstance(simpler, tuple) else None
            self.compare(pytree.tree_leaves(simpler)[:count], expected[:count], op)
            self.checked[op.overloadpacket] += 1
            if op.overloadpacket is aten.mean:  # it never runs as it is
                return
        if "empty" in op.name() or (step := step_of(op, args, kwargs, CPU)) is None:
            return
        tensors = [(n, operand.meta) for n, operand in enumerate(step.operands)]
        ways = {
            way[:2]: (way, size)
            for slot, tensor in [(None, step.form.results[0]), *tensors]
            for dim, size in enumerate(tensor.shape)
            if size > 1 and (way := way_for(step, slot, Cut(dim, size)))
        }
        for way, size in ways.values():
            outs = [torch.empty_like(result) for result in expected]
            running._run_routes([Route(step, way, size, {}, set())], 3, {step: outs})
            count = 1 if op.overloadpacket in WITH_INDICES else None
            self.compare(outs[:count], expected[:count], op, way)
            self.checked[op.overloadpacket] += 1

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs := kwargs or {}))
        given = pytree.tree_leaves((args, kwargs))
        key = op, *((a.shape, a.dtype) if torch.is_tensor(a) else a for a in given)
        results = pytree.tree_leaves(result)
        is_plain = all(type(r) is torch.Tensor for r in results) and results
        if is_plain and key not in self.seen and not op._schema.is_mutable:
            self.seen.add(key)
            try:
                self.check(op, args, kwargs, results)
            except Exception as error:
                self.wrong.append((op, key, repr(error)))
        return result


# Of equal values, either index is right.
WITH_INDICES = aten.sort, aten.topk


def run_samples(infos, most):
    warnings.simplefilter("ignore")
    checking = Checking()
    for info in infos:
        is_differentiable = info.supports_autograd
        samples = info.sample_inputs("cpu", torch.float64, is_differentiable)
        for sample in itertools.islice(samples, most):
            with checking:
                result = info(sample.input, *sample.args, **sample.kwargs)
                results = [r for r in pytree.tree_leaves(result) if torch.is_tensor(r)]
                wanted = [r for r in results if r.requires_grad and not r.is_sparse]
                if wanted and is_differentiable:
                    torch.autograd.backward(wanted, list(map(torch.rand_like, wanted)))
    assert not checking.wrong, "\n".join(
        map(str, {w[0]: w for w in checking.wrong}.values())
    )
    return checking.checked


def infos_with(is_wanted):
    from torch.testing._internal.common_methods_invocations import op_db

    usable = (info for info in op_db if torch.float64 in info.supported_dtypes("cpu"))
    return [info for info in usable if is_wanted(info.name)]


def test_the_ops_with_ways_of_their_own():
    names = (
        "cat gather index_add nn.functional.nll_loss scatter scatter_add __getitem__"
    )
    checked = run_samples(infos_with(names.split().__contains__), 12)
    assert {aten.nll_loss_backward, aten.index_put, aten.index} <= set(checked)


def test_every_rule():
    others = "linalg.", "fft.", "sparse.", "signal.", "jiterator", "svd", "pca", "to_sp"
    checked = run_samples(infos_with(lambda name: not name.startswith(others)), 40)
    tables = (v for v in vars(axes).values() if isinstance(v, frozenset))
    listed = {op.__name__ for table in tables for op in table}
    assert listed - {op.__name__ for op in checked} == set(UNSAMPLED.split())
