"""Take a model as far as the partitioner, on fake tensors, and stop there."""

import contextlib
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch._functorch import config
from torch._functorch._activation_checkpointing.planner import Planner
from torch._subclasses.fake_tensor import FakeTensorMode

from .models import Workload


class _Stop(BaseException):
    """Not an Exception, which Dynamo would wrap."""


def at_the_partitioner(
    build: Callable[[], Workload], visit: Callable[[Any], None]
) -> None:
    """Call ``visit`` on the ``JointGraph`` that Inductor would partition."""

    def intercept(self: Any) -> None:
        visit(self.joint)
        raise _Stop

    torch._dynamo.reset()
    with FakeTensorMode(allow_non_fake_inputs=True):
        model, batch = build()
    model.train()
    with (
        config.patch(enable_autograd_cache=False),
        mock.patch.object(Planner, "choose", intercept),
        contextlib.suppress(_Stop),
    ):
        torch.compile(lambda: model(**batch).loss, fullgraph=True)()
