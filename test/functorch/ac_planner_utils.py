# Owner(s): ["module: functorch"]
"""Look inside the planner, and at what it tells its user."""

import contextlib
import logging
from unittest import mock

import torch
from ac_budget_utils import train_step
from torch._functorch import config
from torch._functorch._activation_checkpointing.planner import Planner
from torch._functorch._activation_checkpointing.warn import warn_once


# For tests of the planner alone. A tree need not have the patch that adds slicing.
UNSLICED = {
    name: False for name in ["activation_memory_slicing"] if hasattr(config, name)
}


class _Stop(BaseException):
    """Not an Exception, which Dynamo would wrap."""


def inspect_joint(fn, inputs, visit, backend="aot_eager", dynamic=False):
    """What ``visit`` returns for the joint graph of ``fn``. Nothing is compiled."""
    found = []

    def stop(planner):
        found.append(visit(planner.joint))
        raise _Stop

    with mock.patch.object(Planner, "choose", stop), contextlib.suppress(_Stop):
        train_step(fn, inputs, backend, dynamic=dynamic)
    return found[0]


def refusal(compile_and_run):
    """The ``PeakLimitError`` that a limit of almost nothing gets."""
    torch._dynamo.reset()
    try:
        with config.patch(activation_memory_peak_limit="1KiB"):
            compile_and_run()
    except torch._dynamo.exc.BackendCompilerFailed as error:
        if hasattr(error.inner_exception, "lowest"):
            return error.inner_exception
        raise
    finally:
        torch._dynamo.reset()
    raise AssertionError("the limit was not refused")


@contextlib.contextmanager
def planner_warnings():
    """The messages that are logged, including those that a process gives only once."""
    warn_once.cache_clear()
    messages, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("torch._functorch._activation_checkpointing")
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
