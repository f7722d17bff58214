"""Keep autocast on inside the kernels that call ops which it casts.

With no mode, autocast stays on inside an op for which it has no rule. ``affine_grid``
thus runs its matmul in 16 bits. Before a mode is called, PyTorch turns autocast off,
and leaves no sign of whether it was on. The state at the outermost call does not tell,
since a rule for an outer op, such as ``pinverse``, turns it off too. So each such op
gets a rule that casts nothing, and only notes that autocast was on.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from .ops import has_kernel


# Not every release has each of these.
_CALLERS = (
    *("_trilinear", "affine_grid_generator", "affine_grid_generator_backward"),
    *("_transformer_encoder_layer_fwd", "_native_multi_head_attention"),
    *("linalg_pinv", "linalg_polar", "linalg_matrix_exp", "linalg_lstsq"),
    *("_linalg_det", "_linalg_slogdet", "_euclidean_dist", "_cdist_forward"),
    *("_sparse_addmm", "_scaled_mm", "_scaled_mm_v2", "convolution"),
    *("_safe_softmax", "ldexp", "mvlgamma"),
)
AUTOCASTS = [key for name, key in DispatchKey.__members__.items() if "Autocast" in name]


class _Entered(threading.local):
    rules: tuple[tuple[OpOverload, DispatchKey], ...] = ()


_entered = _Entered()


def autocasts_inside(op: Any) -> list[DispatchKey]:
    """The kinds of autocast that would be on inside this call of ``op``."""
    return [key for other, key in _entered.rules if other is op]


def _rule(
    op: OpOverload, key: DispatchKey, keys: DispatchKeySet, /, *args: Any, **kwargs: Any
) -> Any:
    later = torch._C._dispatch_keyset_full_after(key).add(DispatchKey.PythonDispatcher)
    before = _entered.rules
    _entered.rules += ((op, key),)
    try:
        return op.redispatch(keys & later, *args, **kwargs)
    finally:
        _entered.rules = before


@contextlib.contextmanager
def noting_autocast(hide: Callable[[Any], object]) -> Iterator[None]:
    """Register the rules. ``hide`` keeps Dynamo from tracing a function."""
    hide(_rule)
    packets = (getattr(torch.ops.aten, name, None) for name in _CALLERS)
    ops = (getattr(p, name) for p in packets if p for name in p.overloads())
    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in ops:
            if not torch._C._dispatch_has_kernel(op.name()):  # TorchScript's own
                continue
            if has_kernel(op, DispatchKey.CompositeImplicitAutograd):
                continue
            for key in (key for key in AUTOCASTS if not has_kernel(op, key)):
                rule = functools.partial(_rule, op, key)
                library.impl(op, rule, key.name, with_keyset=True)
        yield
