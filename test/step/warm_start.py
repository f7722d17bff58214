"""Work that each test's process would do again, done once before they are forked."""

import inspect

import pytest  # noqa: F401
import quick_kernels  # noqa: F401
import torch
from torch._inductor.codecache import torch_key


if torch.distributed.is_available():  # Dynamo imports this for a first compile
    import torch.distributed.tensor.experimental

torch_key()  # a hash of torch's source, for the compile caches
inspect.getmodule(inspect.currentframe())  # it indexes all modules, for custom ops
