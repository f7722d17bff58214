# Owner(s): ["module: functorch"]
"""Compile a training step under some budget settings, and look at its partition."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import torch
from torch._functorch import config, partitioners
from torch.utils.checkpoint import (
    checkpoint,
    CheckpointPolicy,
    create_selective_checkpoint_contexts,
)


BACKENDS = ("aot_eager", "inductor")
# Stock 2.9 refuses a second backward if the first updated a buffer. 2.13 does not.
CAN_UPDATE_TWICE = torch.__version__ >= "2.13"


@dataclass
class Step:
    loss: torch.Tensor
    grads: tuple
    inputs: list
    run: Callable  # the same step again, or on other inputs
    forward: torch.fx.Graph = None
    backward: torch.fx.Graph = None

    def backward_ops(self, name):
        ops = [n for n in self.backward.nodes if n.op == "call_function"]
        return [n for n in ops if name in str(n.target)]

    def saved(self):
        placeholders = self.backward.find_nodes(op="placeholder")
        return [n for n in placeholders if not n.name.startswith("tangents")]

    def extra_bytes(self):
        """The saved bytes less the inputs' bytes: what the budget is a share of."""
        inputs = self.forward.find_nodes(op="placeholder")
        size = partitioners._size_of
        return sum(map(size, self.saved())) - sum(map(size, inputs))


@contextlib.contextmanager
def record_graphs():
    """Collect copies of each forward and backward, which backends change in place."""
    graphs, last_pass = [], partitioners.raise_getitems

    def record(module):
        module = last_pass(module)
        graph = torch.fx.Graph()
        graph.output(graph.graph_copy(module.graph, {}))
        graphs.append(graph)
        return module

    with mock.patch.object(partitioners, "raise_getitems", record):
        yield graphs


def train_step(
    fn,
    inputs,
    backend,
    budget=1.0,
    solver="dp",
    dynamic=False,
    forwards=1,
    tangent=1,
    **settings,
):
    """One seeded step on copies of ``inputs``; eager if ``backend`` is None."""
    torch._dynamo.reset()
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    if backend is not None:
        fn = torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)

    def run(inputs=inputs):
        torch.manual_seed(0)
        loss = functools.reduce(torch.add, [fn(*inputs) for _ in range(forwards)])
        leaves = [x for x in inputs if x.requires_grad]
        given = torch.full_like(loss, tangent)
        return loss.detach(), torch.autograd.grad(
            loss, leaves, given, materialize_grads=True
        )

    with (
        config.patch(
            activation_memory_budget=budget,
            activation_memory_budget_solver=solver,
            enable_autograd_cache=False,
            **settings,
        ),
        record_graphs() as graphs,
    ):
        return Step(*run(), inputs, run, *graphs[-2:])


def step_with_edits(net, backend, budget=0.0):
    """The results, and the gradients after the caller has overwritten the results."""
    x, *weights = mlp_inputs(layers=4)
    torch._dynamo.reset()
    torch.manual_seed(0)
    with config.patch(activation_memory_budget=budget, enable_autograd_cache=False):
        compiled = torch.compile(net, backend=backend) if backend else net
        loss, results = compiled(x, *weights)
    before = [(result.detach().clone(), result.stride()) for result in results]
    for result in results:
        result.detach().add_(1)
    after = [result.detach() for result in results]
    return before, after, torch.autograd.grad(loss, weights)


def measured_peak(fn):
    """The most bytes of CPU tensors that ``fn`` holds at once."""
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profiler:
        fn()
    events = sorted(
        profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns()
    )
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))


def mlp_inputs(layers=3, batch=256, width=32):
    """A batch, and then a weight for each layer."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(batch, width, generator=generator)
    weights = torch.randn(layers, width, width, generator=generator) / width**0.5
    return [x, *(weight.clone().requires_grad_() for weight in weights)]


def mlp(between=lambda h: h):
    def net(x, *weights):
        for weight in weights:
            x = between(torch.tanh(x @ weight))
        return x.square().mean()

    return net


class CountBackwards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, count):
        ctx.count = count
        return x * 1.0

    @staticmethod
    def backward(ctx, grad):
        ctx.count.add_(1)
        return grad, None


def saving(op, fn):
    """``fn`` as a checkpointed region that marks ``op`` as MUST_SAVE."""

    def policy(ctx, func, *args, **kwargs):
        if func is op:
            return CheckpointPolicy.MUST_SAVE
        return CheckpointPolicy.PREFER_RECOMPUTE

    context = functools.partial(create_selective_checkpoint_contexts, policy)
    return lambda *args: checkpoint(fn, *args, use_reentrant=False, context_fn=context)


def assert_same_step(got, want, tolerance=1e-4):
    """The loss, the gradients and the updated inputs, each to a relative error."""
    for a, b in zip(
        (got.loss, *got.grads, *got.inputs),
        (want.loss, *want.grads, *want.inputs),
        strict=True,
    ):
        error, scale = (a - b).detach().double().norm(), b.detach().double().norm()
        if not error <= tolerance * scale + 1e-7:
            raise AssertionError(f"relative error {error / scale:.2g} in {a.shape}")
