"""Call an op's kernel from inside a dispatch mode, as if there were no mode."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch._C._profiler import ActiveProfilerType
from torch._ops import OpOverload
from torch.accelerator._peaks import peak_of

from ..kernels.cpu_events import cpu_peak_of
from .autocast import AUTOCASTS, autocasts_inside
from .ledger import is_dense
from .ops import backend_key, Facts, facts_of, has_kernel, tensors_in


_LAZY_VIEWS = DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor
_TRACER = torch._C._dispatch_key_parse("Tracer")
# In the dispatcher's order of preference.
_COMPOSITES = (
    DispatchKey.CompositeExplicitAutogradNonFunctional,
    DispatchKey.CompositeExplicitAutograd,
    DispatchKey.CompositeImplicitAutograd,
)


@functools.cache
def _keys_inside(op: OpOverload) -> tuple[list[DispatchKey], list[DispatchKey] | None]:
    """The keys that the op's kernel always has, and those that its caller hands on."""
    facts, always = facts_of(op), list(_LAZY_VIEWS)
    calls_ops = facts.is_custom or facts.is_composite
    if (calls_ops or facts.is_foreach) and not has_kernel(
        op, DispatchKey.ADInplaceOrView
    ):
        always.append(DispatchKey.ADInplaceOrView)
    inherited = [key for key in AUTOCASTS if not has_kernel(op, key)]
    return always, inherited if calls_ops else None


@contextlib.contextmanager
def as_without_a_mode(op: OpOverload) -> Iterator[None]:
    """Give the ops that ``op``'s kernel calls the dispatch keys that they would have.

    Under a mode, every key above Python is turned off. Inside a kernel, a conjugated
    view would then not be conjugated, autocast would not cast, and a ``foreach`` op
    would leave its tensors' versions as they were.
    """
    keys, inherited = _keys_inside(op)
    keys = [*keys, *autocasts_inside(op)]
    if torch._C._get_tracing_state() is not None:
        inherited = [*(inherited or ()), _TRACER]
    include = torch._C._dispatch_tls_local_include_set()
    exclude = torch._C._dispatch_tls_local_exclude_set()
    with contextlib.ExitStack() as stack:
        if inherited is not None:
            # Restore the keys from before the mode was entered, to read which of them
            # the caller has on.
            stack.enter_context(torch._C._RestorePythonTLSSnapshot())  # type: ignore[attr-defined]
            callers = torch._C._dispatch_tls_local_exclude_set()
            keys = [*keys, DispatchKey.PythonTLSSnapshot]
            keys += (key for key in inherited if not callers.has(key))
        exclude = functools.reduce(type(exclude).remove, keys, exclude)
        stack.enter_context(torch._C._ForceDispatchKeyGuard(include, exclude))
        yield


def with_numbers_as_tensors(
    places: tuple[int, ...], args: Any, tensors: list[torch.Tensor]
) -> Any:
    """Turn the numbers at ``places`` back into tensors.

    C++ can pass any op a number that is wrapped in a tensor. A mode gets the plain
    number, which that op then refuses from Python.
    """
    args = list(args)
    for place in places:
        if isinstance(number := args[place], (int, float, complex)):
            dtype: Any = type(number)  # PyTorch takes ``float`` for float64
            device = torch.device("cpu")
            if tensors:
                dtype, device = torch.result_type(tensors[0], number), tensors[0].device
            args[place] = torch.scalar_tensor(number, dtype=dtype, device=device)
    return args


def run_plainly(
    op: Any, facts: Facts, args: Any, kwargs: Any, tensors: list[torch.Tensor]
) -> Any:
    """Run ``op`` on its ``tensors``. No mode sees the ops that its kernel calls."""
    is_complex = facts.is_aten and any(map(torch.Tensor.is_complex, tensors))
    calls_ops = facts.is_custom or facts.is_composite or autocasts_inside(op)
    if not (calls_ops or facts.is_foreach or is_complex):
        return op(*args, **kwargs)
    with as_without_a_mode(op):
        return op(*args, **kwargs)


@functools.cache
def _kernel_key(op: OpOverload, kind: str) -> DispatchKey | None:
    """The key under which the kernel is registered that would run on such a device."""
    own = backend_key(kind)
    key = next((key for key in (own, *_COMPOSITES) if has_kernel(op, key)), None)
    return own if key is None and torch._C._dispatch_has_backend_fallback(own) else key


def run_under(mode: Any, op: OpOverload, kind: str, args: Any, kwargs: Any) -> Any:
    """Run ``op``'s kernel for that kind of device. ``mode`` sees the ops it calls."""
    with as_without_a_mode(op):
        if (key := _kernel_key(op, kind)) is None:
            return op(*args, **kwargs)
        with mode.again():
            return op._op_dk(key, *args, **kwargs)


def run_for_the_jit_tracer(mode: Any, op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Run an op if the tracer records what its kernel calls; else NotImplemented."""
    facts, tensors = facts_of(op), tensors_in(args)
    kind = tensors[0].device.type if tensors else "cpu"
    is_skipped = op is torch.ops.aten.convolution.default or facts.is_foreach
    is_skipped |= facts.is_composite and all(map(is_dense, tensors))
    if not is_skipped or _kernel_key(op, kind) not in _COMPOSITES:
        return NotImplemented
    # The tracer names a value after this frame's variable, as it would after the
    # module's. That becomes the name of an ONNX model's input.
    input = next(iter(args), None)  # noqa: F841
    return run_under(mode, op, kind, args, kwargs)


@contextlib.contextmanager
def without_the_jit_tracer() -> Iterator[None]:
    """While ``torch.jit.trace`` is on, a size is a tensor, and reading it is traced."""

    def set_state(state: Any) -> None:
        # PyTorch refuses this while the tracer's key is excluded, as under a mode.
        include = torch._C._dispatch_tls_local_include_set()
        exclude = torch._C._dispatch_tls_local_exclude_set().remove(_TRACER)
        with torch._C._ForceDispatchKeyGuard(include, exclude):
            torch._C._set_tracing_state(state)  # type: ignore[attr-defined]

    if (before := torch._C._get_tracing_state()) is None:
        yield
        return
    set_state(None)
    try:
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_TRACER)):
            yield
    finally:
        set_state(before)


def with_workspace(
    run: Callable[[], Any], device: torch.device
) -> tuple[Any, int | None]:
    """What ``run`` returns, and the most bytes that it took beside what it kept.

    On a CPU that is None while the script's own profiler runs.
    """
    if device.type != "cpu":
        result, peak, kept = peak_of(run, device.index)
    elif torch._C._autograd._profiler_type() == ActiveProfilerType.NONE:
        result, peak, kept = cpu_peak_of(run)
    else:
        return run(), None
    return result, peak - max(kept, 0)
