"""Take a model as far as the partitioner, on fake tensors, and stop there."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._functorch import config, partitioners
from torch._subclasses.fake_tensor import FakeTensorMode

from .models import Workload


class _Stop(BaseException):
    """Not an Exception, which Dynamo would wrap."""


def at_the_partitioner(
    build: Callable[[], Workload], visit: Callable[[Any, Any], None]
) -> None:
    """Call ``visit(joint_graph, node_info)`` on the graph that Inductor would get."""
    choose = partitioners.choose_saved_values_set

    def intercept(joint_graph: Any, node_info: Any, memory_budget: float) -> None:
        with mock.patch.object(partitioners, "choose_saved_values_set", choose):
            visit(joint_graph, node_info)
        raise _Stop

    torch._dynamo.reset()
    with FakeTensorMode(allow_non_fake_inputs=True):
        model, batch = build()
    model.train()
    with (
        config.patch(enable_autograd_cache=False),
        mock.patch.object(partitioners, "choose_saved_values_set", intercept),
        contextlib.suppress(_Stop),
    ):
        torch.compile(lambda: model(**batch).loss, fullgraph=True)()
