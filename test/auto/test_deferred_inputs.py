"""A deferred tensor meets compiled code, other subclasses, and changed settings."""

import io
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from driving import lines_if_all_is_the_same
from loops import MIB
from torch import nn
from torch._dynamo.utils import counters


pytestmark = pytest.mark.only_on("cpu")
Output = namedtuple("Output", "logits")


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def by_two_names(head, x):
    scores = head(x)
    return compiled(lambda one, kept: one * kept["it"])(scores, {"it": scores})


def two_with_no_gradient(head, x):
    run = compiled(lambda one, other: (one * other).mean())
    with torch.no_grad():
        means = [run(head(x + step), head(x - step)) for step in range(12)]
    assert counters["stats"]["unique_graphs"] == 1
    return head(x) * sum(means) / 100


def with_a_view_edited_by_a_graph(head, x):
    compiled(lambda part: part.div_(0.5))((scores := head(x))[:-1])
    return scores


class Mask(torch.Tensor):
    pass


def with_a_view_edited_beside_a_subclass(head, x):
    mask = (torch.rand(514, 1001) > 0.5).as_subclass(Mask)
    (scores := head(x))[:-1].masked_fill_(mask, 0)
    return scores


def given_its_first_gradient_by_a_graph(head, x):
    with torch.no_grad():
        scores = head(x)
    compiled(lambda scores: scores.add_(head.bias))(scores)
    return scores + head.weight.sum()


def edited_through_data_inside_a_graph(head, x):
    def model(x):
        (scores := head(x.tanh())).data[:, 500:] = -9
        return scores

    return compiled(model)(x)


def with_a_hook_from_compiled_code(head, x):
    def doubled(scores):
        scores.register_hook(lambda gradient: gradient * 3)
        return scores * 2

    return compiled(doubled)(scores := head(x)) + scores


def with_attributes_that_compiled_code_uses(head, x):
    def scaled(scores):
        scores.after = 3
        return scores, scores * scores.before

    (scores := head(x)).before = 0.5
    same, result = compiled(scaled)(scores)
    assert same is scores
    return result * scores.after


def changed_at_a_graph_break(head, x):
    def total(scores):
        return (scores.unsqueeze_(0).requires_grad_() * 2).sum()

    with torch.no_grad():
        scores = head(x)
    torch.compile(total, backend="aot_eager")(scores).backward()
    return head(x) * scores.grad[0] / scores.dim()


def with_data_assigned_by_a_graph(head, x):
    def doubled(scores):
        scores.data = scores.data.clamp(-0.3, 0.3)
        return scores * 2

    return compiled(doubled)(scores := head(x)) + scores


def marked_as_dynamic(head, x):
    run, total = compiled(lambda scores: scores.tanh().mean()), 0
    for rows in (500, 501):
        torch._dynamo.mark_dynamic(scores := head(x[:rows]), 0)
        total += run(scores)
    assert counters["stats"]["unique_graphs"] == 1
    return head(x) * total


def beside_a_graphs_unused_output(head, x):
    mean, _ = compiled(lambda scores: (scores.mean(), scores * 2))(scores := head(x))
    return scores * mean.exp()


def as_an_example_for_export(head, x):
    example = {"input": head(x)}
    exported = torch.export.export(nn.Tanh(), (), example, strict=True)
    return exported.module()(input=head(x))


def in_a_named_tuple_for_export(head, x):
    class Squash(nn.Module):
        def forward(self, output):
            return output.logits.tanh()

    compiled(torch.neg)(x)
    exported = torch.export.export(Squash(), (Output(head(x)),), strict=True)
    return exported.module()(Output(head(x + 1)))


def with_shapes_for_export(head, x):
    shapes = torch.export.ShapesCollection()
    shapes[(example := head(x[1:]))] = {0: torch.export.Dim("rows")}
    exported = torch.export.export(nn.Tanh(), (example,), dynamic_shapes=shapes)
    return exported.module()(head(x))


def as_an_example_for_the_jit_tracer(head, x):
    def squash(scores):
        return scores.tanh() / (scores.size(1) // 500)

    if hasattr(torch.jit, "trace"):
        squash = torch.jit.trace(squash, head(x))
    return squash(head(x + 1))


def inside_a_jit_trace(head, x):
    model = nn.Sequential(head, nn.ReLU(), nn.Conv1d(515, 515, 1))
    if hasattr(torch.jit, "trace"):
        model = torch.jit.trace(model, x)
    return model(x + 1)


def as_a_constant_of_a_saved_trace(head, x):
    def shifted(scores):
        return scores + constant + torch.empty(515, 1001).copy_(constant)

    with torch.no_grad():
        constant = head(x + 1)
    if hasattr(torch.jit, "trace"):
        saved = torch.jit.trace(shifted, torch.ones(515, 1001)).save_to_buffer()
        shifted = torch.jit.load(io.BytesIO(saved))
    return shifted(head(x))


def marked_as_static(head, x):
    run = compiled(lambda scores: scores.tanh().mean())
    torch._dynamo.mark_static_address(scores := head(x), guard=True)
    total = run(scores) + run(scores)
    assert counters["stats"]["unique_graphs"] == 1
    return scores * total


def read_under_another_default_dtype(head, x):
    tenths = (head(x) > 0) * 0.1
    total = tenths @ torch.ones(1001, 1001)
    torch.set_default_dtype(torch.float64)
    assert ((head(x) > 0) * 0.1).sum(1).dtype == torch.float64
    mean = total.mean()
    torch.set_default_dtype(torch.float32)
    return head(x) * mean / 50


@pytest.mark.parametrize(
    "scores_of",
    [
        by_two_names,
        two_with_no_gradient,
        with_a_view_edited_by_a_graph,
        with_a_view_edited_beside_a_subclass,
        given_its_first_gradient_by_a_graph,
        edited_through_data_inside_a_graph,
        with_a_hook_from_compiled_code,
        with_attributes_that_compiled_code_uses,
        changed_at_a_graph_break,
        with_data_assigned_by_a_graph,
        marked_as_dynamic,
        beside_a_graphs_unused_output,
        as_an_example_for_export,
        in_a_named_tuple_for_export,
        with_shapes_for_export,
        as_an_example_for_the_jit_tracer,
        inside_a_jit_trace,
        as_a_constant_of_a_saved_trace,
        marked_as_static,
        read_under_another_default_dtype,
    ],
)
def test_the_loss_and_the_gradients_are_the_same(device, scores_of):
    def script():
        torch._dynamo.reset()
        counters.clear()
        head, x = nn.Linear(16, 1001), torch.randn(515, 16)
        kinds.append(type(head(x)))
        (loss := F.cross_entropy(scores_of(head, x), torch.arange(515))).backward()
        return loss, head.weight.grad, head.bias.grad

    kinds = []
    lines_if_all_is_the_same(script, MIB)
    assert kinds[0] is torch.Tensor is not kinds[1]
