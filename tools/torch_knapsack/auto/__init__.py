"""Drive a training script from outside, so that the step limit can act on it.

A *root* is the outermost module of a call. A *region* is a module that is compiled as
one graph, such as a transformer's block. A *head* is a linear layer whose result, the
logits, is much larger than its input. ``dispatch`` sees every call of a module,
``survey`` picks a root's regions and heads, ``regions`` runs the former, and ``logits``
puts off the work of the latter. ``eager`` tells when neither is needed. ``loading``
keeps ``torch.load`` from filling the device.
"""

import functools
import os
from typing import Any

import torch

from ..autostart import COMPILE_VARIABLE
from . import dispatch, loading


@functools.cache
def _adapt_dynamo_before_its_first_use() -> None:
    """Importing Dynamo takes seconds, which a helper process should not have to pay."""
    compile = torch.compile

    @functools.wraps(compile)
    def first_compile(*args: Any, **kwargs: Any) -> Any:
        if torch.compile is first_compile:
            torch.compile = compile
        dispatch.adapt_dynamo()
        return compile(*args, **kwargs)

    torch.compile = first_compile


def install(backend: str | None = None) -> None:
    """Start driving this process. By default the environment names the backend."""
    dispatch.start(backend := backend or os.environ.get(COMPILE_VARIABLE, "none"))
    if backend != "none":
        _adapt_dynamo_before_its_first_use()
        loading.install()
