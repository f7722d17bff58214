"""Note the settings that an op runs under, so that a later run can have the same."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch


_CUDA_FLAGS = (
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"),
    "cublas_allow_fp16_accumulation",
    "cublas_allow_fp16_reduced_precision_reduction",
    "cublas_allow_bf16_reduced_precision_reduction",
)
# These have a choice of precision, such as TF32.
_PRECISE = "matmul", "conv"


class Setting(NamedTuple):
    """Something outside an op's arguments that its result depends on."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def _flag(name: str) -> Setting:
    def set_flag(value: Any) -> None:
        values = value if isinstance(value, tuple) else (value,)
        getattr(torch._C, f"_set_{name}")(*values)

    return Setting(getattr(torch._C, f"_get_{name}"), set_flag)


def _precision(backend: str, op: str) -> Setting:
    get = functools.partial(torch._C._get_fp32_precision_getter, backend, op)

    def set_precision(value: str) -> None:
        # An op goes on inheriting its backend's precision, if that gives the value.
        torch._C._set_fp32_precision_setter(backend, op, "none")
        if get() != value:
            torch._C._set_fp32_precision_setter(backend, op, value)

    return Setting(get, set_precision)


def _set_deterministic(is_on: bool) -> None:
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(is_on, warn_only=warns)


def _flushes_denormals() -> bool:
    # PyTorch has no getter for this, but it holds for Python's own arithmetic too.
    return sys.float_info.min / 2 == 0


@functools.cache
def settings_for(
    is_cpu: bool, calls_a_library: bool, is_unordered: bool
) -> list[Setting]:
    """The settings that decide such an op's bits. A script may change them at will."""
    settings = [Setting(torch.get_default_dtype, torch.set_default_dtype)]
    if is_cpu:
        threads = Setting(torch.get_num_threads, torch.set_num_threads)
        denormals = Setting(_flushes_denormals, torch.set_flush_denormal)
        settings += threads, denormals, _flag("mkldnn_enabled")
    if is_unordered:
        is_on = torch.are_deterministic_algorithms_enabled
        settings.append(Setting(is_on, _set_deterministic))
    if calls_a_library:
        flags = ("nnpack_enabled",) if is_cpu else _CUDA_FLAGS
        library = "mkldnn" if is_cpu else "cuda"
        settings += [*map(_flag, flags), *(_precision(library, op) for op in _PRECISE)]
    return settings


class Chosen:
    """The values that some settings have now."""

    __slots__ = "_settings", "_values"

    def __init__(self, settings: list[Setting]) -> None:
        self._settings = settings
        self._values = [setting.get() for setting in settings]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for setting, value in zip(self._settings, self._values):
                if (now := setting.get()) != value:
                    undo.callback(setting.set, now)
                    setting.set(value)
            yield
