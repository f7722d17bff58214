"""What ``run`` does to a script from outside PyTorch: it defers tensors, and compiles.

A *root* is the outermost module of a call. A *block* is one of its repeated parts, such
as a transformer's layer. ``dispatch`` joins the rest to PyTorch, ``blocks`` compiles
the blocks if the user has asked for that, and ``deferred`` slices very large tensors.
"""

import os

from ..autostart import COMPILE_VARIABLE
from .dispatch import Driver


_driver: Driver | None = None


def install(backend: str | None = None) -> None:
    """Start driving this process. By default the environment names the backend.

    With no backend at all, tensors are only deferred. With "none", nothing is done.
    """
    global _driver
    if _driver is not None:
        _driver.close()
    backend = backend or os.environ.get(COMPILE_VARIABLE)
    _driver = None if backend == "none" else Driver(backend or None)
