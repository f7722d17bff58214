"""The record of one op: which ops may have one, and what they need to run again."""

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from ...memory.ops import draws, facts_of
from .buffers import Buffer, Layout, View


# These keep state of their own, or make the host wait for a small result.
_NEVER = re.compile(r"(cudnn|miopen)_rnn|rrelu|nested|_amp_|nonzero|unique|_assert")
# On an accelerator these add with atomics or scans, in no fixed order.
_UNORDERED = re.compile(
    r"index_(add|put|reduce|copy)|scatter|::put|cum(sum|prod)|bincount|histc|unpool"
    r"|segment_reduce|embedding_bag|median|kthvalue|_backward"
)
_CPU_FLAGS = "mkldnn_enabled", "nnpack_enabled"
_CUDA_FLAGS = (
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"),
    "cublas_allow_fp16_accumulation",
    "cublas_allow_fp16_reduced_precision_reduction",
    "cublas_allow_bf16_reduced_precision_reduction",
)
# These have a choice of precision, such as TF32.
_PRECISE = "matmul", "conv"
_BLANK = re.compile(r"::(new_)?empty")
_OVERWRITES = re.compile(r"::(fill|zero|copy|bernoulli|uniform|normal|exponential)_$")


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
    calls = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    return Setting(*(functools.partial(call, backend, op) for call in calls))


@functools.cache
def _settings(is_cpu: bool, calls_a_library: bool) -> list[Setting]:
    """A script may change these around one layer, as ``cudnn.flags`` does."""
    settings = [Setting(torch.get_default_dtype, torch.set_default_dtype)]
    if is_cpu:
        settings.append(Setting(torch.get_num_threads, torch.set_num_threads))
    if calls_a_library:
        flags = _CPU_FLAGS if is_cpu else _CUDA_FLAGS
        library = "mkldnn" if is_cpu else "cuda"
        settings += [*map(_flag, flags), *(_precision(library, op) for op in _PRECISE)]
    return settings


def _generator(device: torch.device, arguments: Iterable[Any]) -> Setting:
    generator = next((a for a in arguments if isinstance(a, torch.Generator)), None)
    if generator is None and device.type != "cpu":
        backend = torch.get_device_module(device)
        calls = backend.get_rng_state, backend.set_rng_state
        return Setting(*(functools.partial(call, device=device) for call in calls))
    own = generator or torch.default_generator
    # Unlike ``get_state``, a clone takes no room in a CPU's tensors.
    return Setting(own.clone_state, lambda clone: own.set_state(clone.get_state()))


class Traits(NamedTuple):
    # Whether its result holds whatever was in that memory before.
    is_blank: bool
    # Whether it writes all of its first operand, and reads none of it.
    overwrites: bool
    settings: list[Setting]


@functools.cache
def traits_of(op: Any, device_type: str) -> Traits | None:
    """None if a second run of the op might give other bits, or have side effects."""
    facts = facts_of(op)
    if not facts.is_aten or facts.may_resize or facts.keeps_addresses:
        return None
    name = op._schema.name
    is_unordered = device_type != "cpu" and _UNORDERED.search(name)
    if is_unordered or facts.is_foreach or _NEVER.search(name):
        return None
    if torch.Tag.nondeterministic_bitwise in op.tags:
        return None
    settings = _settings(device_type == "cpu", facts.rereads)
    return Traits(bool(_BLANK.search(name)), bool(_OVERWRITES.search(name)), settings)


def mapped(
    function: Callable[[Any], Any], kind: type, values: Iterable[Any]
) -> list[Any]:
    """An op's arguments, with ``function`` applied to those of that ``kind``."""
    return [
        function(value)
        if isinstance(value, kind)
        else mapped(function, kind, value)
        if type(value) in (list, tuple) and value and type(value[0]) is not int
        else value
        for value in values
    ]


class Result(NamedTuple):
    buffer: weakref.ref[Buffer]
    layout: Layout
    # Its place among the op's results, or else the buffer that it was written over.
    source: int | Buffer


class Note:
    __slots__ = (
        *("op", "values", "names", "operands", "written", "results", "number"),
        *("_settings", "_chosen", "_generator", "_state", "_read"),
    )

    def __init__(
        self, op: OpOverload, names: tuple[str, ...], number: int, traits: Traits
    ) -> None:
        self.op, self.number = op, number
        self._read: Iterable[Buffer] = ()
        # Its arguments, with a view for each tensor. The last ones have these names.
        self.values: list[Any] = []
        self.names = names
        self.operands: list[View] = []
        self.written: list[Buffer] = []
        self.results: list[Result] = []
        self._settings = traits.settings
        self._chosen = [setting.get() for setting in self._settings]
        self._generator: Setting | None = None

    def count_reads(self) -> None:
        """Once it has all its operands."""
        self._read = {view.buffer for view in self.operands}
        for buffer in self._read:
            buffer.readers += 1

    def __del__(self) -> None:
        for buffer in self._read:
            buffer.readers -= 1

    def keep_generator(self, device: torch.device) -> None:
        """For a random op that is about to run. The caller holds ``draws``."""
        self._generator = _generator(device, self.values)
        self._state = self._generator.get()

    def arguments(self, values: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        count = len(values) - len(self.names)
        return values[:count], dict(zip(self.names, values[count:]))

    @contextlib.contextmanager
    def as_it_first_ran(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for setting, chosen in zip(self._settings, self._chosen):
                if (now := setting.get()) != chosen:
                    undo.callback(setting.set, now)
                    setting.set(chosen)
            if (generator := self._generator) is not None:
                undo.enter_context(draws)
                undo.callback(generator.set, generator.get())
                generator.set(self._state)
            yield
