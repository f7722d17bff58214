# Owner(s): ["module: functorch"]
"""Each axis rule against the whole op: slice the operands, run it, join the results."""

import torch
import torch.nn.functional as F
from torch._functorch._activation_checkpointing.rewrites.slicing import axes
from torch._functorch._activation_checkpointing.rewrites.slicing.axes import (
    Axis,
    operands,
    rule_for,
    SUM,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.testing._internal.common_utils import (
    instantiate_parametrized_tests,
    parametrize,
    run_tests,
    TestCase,
)
from torch.utils import _pytree as pytree


aten = torch.ops.aten
torch.manual_seed(0)
X, Y = torch.rand(2, 4, 6, 8).unbind()
M, BIAS = torch.rand(8, 10), torch.rand(10)
INDEX, LABELS = torch.randint(8, (4, 6, 8)), torch.randint(6, (4, 8))
ONE = torch.ones(())
# An op and its arguments, and the dimensions of its first operand that have a rule.
CASES = {
    "add": (aten.add, [X, Y[0, :, :1]], [0, 1, 2]),
    "where": (aten.where, [X > 0.5, Y, ONE], [0, 1, 2]),
    "gelu_backward": (aten.gelu_backward, [X, Y], [0, 1, 2]),
    "to_copy": (lambda x: x.double(), [X], [0, 1, 2]),
    "mse_loss": (aten.mse_loss, [X, Y, 0], [0, 1, 2]),
    "mse_loss_mean": (aten.mse_loss, [X, Y, 1], []),
    "softmax": (aten._softmax, [X, -1, False], [0, 1]),
    "log_softmax_backward": (
        aten._log_softmax_backward_data,
        [X, Y, 1, X.dtype],
        [0, 2],
    ),
    "cumsum": (aten.cumsum, [X, 1], [0, 2]),
    "cumprod": (aten.cumprod, [X, -2], [0, 2]),
    "logcumsumexp": (aten.logcumsumexp, [X, 0], [1, 2]),
    "gather": (aten.gather, [X, 2, INDEX[..., :2]], [0, 1]),
    "gather_of_fewer_rows": (aten.gather, [X, 2, INDEX[:2]], [1]),
    "scatter_add": (aten.scatter_add, [X, 2, INDEX, Y], [0, 1]),
    "cat": (lambda x, y: torch.cat([x, y], 1), [X, Y], [0, 2]),
    "split": (aten.split, [X, 4, 2], [0, 1]),
    "glu": (lambda x: F.glu(x), [X], [0, 1]),
    "strided_slice": (aten.slice, [X, 1, 0, 6, 2], [0, 2]),
    "select": (aten.select, [X, 1, 2], [0, 2]),
    "select_scatter": (aten.select_scatter, [X, Y[:, 0], 1, 2], [0, 2]),
    "unsqueeze": (aten.unsqueeze, [X, -2], [0, 1, 2]),
    "permute": (aten.permute, [X, [2, 0, 1]], [0, 1, 2]),
    "transpose": (aten.transpose, [X, -1, 0], [0, 1, 2]),
    "t": (aten.t, [M], [0, 1]),
    "sum": (aten.sum, [X, [0, -1]], [0, 1, 2]),
    "sum_of_all": (aten.sum, [X], [0, 1, 2]),
    "amax": (aten.amax, [X, [1], True], [0, 2]),
    "logsumexp": (aten.logsumexp, [X, [0]], [1, 2]),
    "var_mean": (lambda x: torch.var_mean(x, -1), [X], [0, 1]),
    "mm": (aten.mm, [X[0], M], [0, 1]),
    "addmm": (aten.addmm, [BIAS, X[0], M], [0]),
    "bmm": (aten.bmm, [X, Y.mT], [0, 1, 2]),
    "nll_loss": (
        lambda *a: aten.nll_loss_forward(*a, 0, 2)[0],
        [X[0], LABELS[0, :6], M[:, 0]],
        [0],
    ),
    "nll_loss_mean": (aten.nll_loss_forward, [X[0], LABELS[0, :6], None, 1, 2], []),
    "nll_loss_backward": (
        aten.nll_loss_backward,
        [Y[0, :, 0], X[0], LABELS[0, :6], None, 0, 2, ONE],
        [0],
    ),
    "pad": (aten.constant_pad_nd, [X, [9, 1, 0, 0], 2.0], [0, 1]),
    "dropout": (aten.native_dropout, [X, 0.5, True], []),
    "flip": (aten.flip, [X, [0, -1]], [1]),
    "roll": (aten.roll, [X, [1]], []),
}


def traced(op, arguments):
    """The node of ``op``, and the real value of each of its tensors."""
    tensors = [a for a in arguments if torch.is_tensor(a)]

    def call(*given):
        rest = iter(given)
        return op(*(next(rest) if torch.is_tensor(a) else a for a in arguments))

    graph = make_fx(call, tracing_mode="fake")(*map(torch.clone, tensors)).graph
    node = next(n for n in graph.nodes if n.op == "call_function")
    return node, dict(zip(graph.find_nodes(op="placeholder"), tensors))


def half(tensor, axis, index):
    if axis is None:
        return tensor
    parted = tensor.unflatten(axis.dim, (axis.outer, -1, axis.inner))
    return parted.chunk(2, axis.dim + 1)[index].flatten(axis.dim, axis.dim + 2)


@instantiate_parametrized_tests
class TestAxisRules(TestCase):
    def check(self, node, values, rule):
        def run(index=None):
            its_axes = iter(rule.operands)

            def value(operand):
                axis = next(its_axes)
                return half(values[operand], None if index is None else axis, index)

            args, kwargs = map_arg((node.args, node.kwargs), value)
            return pytree.tree_leaves(node.target(*args, **kwargs))

        for axis, whole, *parts in zip(
            rule.results, run(), run(0), run(1), strict=True
        ):
            if axis.dim == SUM:
                self.assertEqual(sum(parts), whole)
            else:
                self.assertEqual(parts, [half(whole, axis, index) for index in (0, 1)])

    @parametrize("name", list(CASES))
    def test_against_the_whole_op(self, name):
        op, arguments, dims = CASES[name]
        node, values = traced(op, arguments)
        found = {
            (slot, dim): rule
            for slot, operand in enumerate(operands(node))
            for dim in range(values[operand].dim())
            if (rule := rule_for(node, slot, Axis(dim)))
        }
        self.assertEqual([dim for slot, dim in found if slot == 0], dims)
        for rule in found.values():
            self.check(node, values, rule)

    def test_every_op_that_is_listed_as_pointwise(self):
        arguments = {"Tensor": X, "number": 0.5, "int": 0, "bool": False, "str": "none"}
        checked = 0
        for packet in sorted(axes._POINTWISE | axes.POINTWISE_LOSSES, key=str):
            names = [
                n for n in ("self", "default", "Scalar") if n in packet.overloads()
            ]
            op = getattr(packet, names[0]) if names else packet
            formals = op._schema.arguments if hasattr(op, "_schema") else []
            given = [
                X > 0.5
                if f.name in ("mask", "condition")
                else arguments.get(str(f.type), 0.5)
                for f in formals
                if not f.kwarg_only and "Optional" not in str(f.type)
            ]
            try:
                node, values = traced(op, given)
                op(*given)
            except Exception:
                continue  # these arguments do not suit it
            if "empty" not in str(op) and (rule := rule_for(node, None, Axis(1))):
                self.check(node, values, rule)
                checked += 1
        self.assertGreater(checked, 20)

    def test_a_reshape_follows_the_axis(self):
        for shape, dim, want in (
            ((24, 8), 0, Axis(0, 1, 6)),
            ((24, 8), 1, Axis(0, 4, 1)),
            ((4, 48), 2, Axis(1, 6, 1)),
            ((2, 2, 6, 1, 8), 1, Axis(2)),
            ((2, 2, 6, 1, 8), 0, None),
            ((3, 8, 8), 1, None),
        ):
            rule = rule_for(traced(aten.view, [X, shape])[0], 0, Axis(dim))
            self.assertEqual(rule and rule.results[0], want)
            for index in (0, 1) if want else ():
                expected = half(X.view(shape), want, index)
                self.assertEqual(
                    half(X, Axis(dim), index).reshape(expected.shape), expected
                )

    def test_a_short_padding_is_a_shift(self):
        node = traced(aten.constant_pad_nd, [X, [0, 0, 1, 2]])[0]
        self.assertEqual(rule_for(node, None, Axis(1)).operands, (Axis(1, 1, 1, 1, 2),))

    def test_a_shift_trims_the_axis(self):
        node = traced(aten.slice, [X, 1, 1, -2])[0]
        self.assertEqual(rule_for(node, 0, Axis(1)).results, (Axis(1, 1, 1, 1, 2),))
        self.assertEqual(
            rule_for(node, None, Axis(1)).operands, (Axis(1, 1, 1, -1, -2),)
        )


if __name__ == "__main__":
    run_tests()
