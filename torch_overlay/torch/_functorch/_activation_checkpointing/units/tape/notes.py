"""The record of one op: which ops may have one, and what they need to run again."""

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from ...memory.generators import draws, GeneratorState
from ...memory.ops import facts_of
from .buffers import Buffer, Layout, View
from .settings import Chosen, Setting, settings_for


# These keep state of their own, or make the host wait for a small result.
_NEVER = re.compile(r"(cudnn|miopen)_rnn|rrelu|nested|_amp_|nonzero|unique|_assert")
# On an accelerator these add with atomics or scans, in no fixed order.
_UNORDERED = re.compile(
    r"index_(add|put|reduce|copy)|scatter|::put|cum(sum|prod)|bincount|histc|unpool"
    r"|segment_reduce|embedding_bag|median|kthvalue|_backward"
)
_BLANK = re.compile(r"::(new_)?empty")
_OVERWRITES = re.compile(r"::(fill|zero|copy|bernoulli|uniform|normal|exponential)_$")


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
    name, is_cpu = op._schema.name, device_type == "cpu"
    is_unordered = bool(_UNORDERED.search(name))
    if (is_unordered and not is_cpu) or facts.is_foreach or _NEVER.search(name):
        return None
    if torch.Tag.nondeterministic_bitwise in op.tags:
        return None
    settings = settings_for(is_cpu, facts.rereads, is_unordered)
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
    # Its index among the op's results. For an op in place, the buffer that it replaces.
    source: int | Buffer


class Note:
    __slots__ = (
        *("op", "values", "names", "operands", "written", "results", "number"),
        *("_chosen", "_rewind", "_read"),
    )

    def __init__(
        self, op: OpOverload, names: tuple[str, ...], number: int, traits: Traits
    ) -> None:
        self.op, self.number = op, number
        self._read: Iterable[Buffer] = ()
        # The op's arguments, with a ``View`` for each tensor. Keyword arguments come
        # last, in the order of ``names``.
        self.values: list[Any] = []
        self.names = names
        self.operands: list[View] = []
        self.written: list[Buffer] = []
        self.results: list[Result] = []
        self._chosen = Chosen(traits.settings)
        self._rewind: GeneratorState | None = None

    def count_reads(self) -> None:
        """Count this note as a reader of its operands' buffers, until it is freed."""
        self._read = {view.buffer for view in self.operands}
        for buffer in self._read:
            buffer.readers += 1

    def __del__(self) -> None:
        for buffer in self._read:
            buffer.readers -= 1

    def keep_generator(self, device: torch.device) -> None:
        """Save the generator's state before a random op. The caller holds ``draws``."""
        self._rewind = GeneratorState(device, self.values)

    def arguments(self, values: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        count = len(values) - len(self.names)
        return values[:count], dict(zip(self.names, values[count:]))

    @contextlib.contextmanager
    def as_it_first_ran(self) -> Iterator[None]:
        with self._chosen.restored(), contextlib.ExitStack() as undo:
            if self._rewind is not None:
                undo.enter_context(draws)
                undo.callback(self._rewind.current().restore)
                self._rewind.restore()
            yield
