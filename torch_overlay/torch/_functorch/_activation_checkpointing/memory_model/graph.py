"""A joint graph reduced to what decides its memory: buffers, and ops between them.

There are no views, since they allocate nothing: a use of a view is a use of its base's
buffer. Buffers and ops are numbered in graph order, so an op comes after its inputs.
"""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NewType


BufferId = NewType("BufferId", int)
OpId = NewType("OpId", int)
Buffers = frozenset[BufferId]

INPUT = OpId(-1)  # in place of the op that makes a buffer


class Phase(enum.Enum):
    # Runs in the forward, and again in the backward if its results are not saved.
    FORWARD = enum.auto()
    # Needs a tangent, so it runs in the backward, at its own place.
    BACKWARD = enum.auto()
    # Runs in the backward but needs no tangent, so a plan may move it to the forward.
    HOISTABLE = enum.auto()
    # Belongs to neither pass, and runs just before the first op that needs it.
    ON_DEMAND = enum.auto()


@dataclass(frozen=True, slots=True)
class Fusion:
    """What a fusing compiler does with an op. By default, nothing."""

    # The result is computed inside its users' kernels, and stored only if it is saved.
    inlined_in_forward: bool = False
    inlined_in_backward: bool = False
    # Inlined only if nothing but loops runs between this op and its last user.
    only_if_adjacent: bool = False
    # The compiler generates this op's code, rather than calling an external kernel.
    is_loop: bool = False
    # The result may reuse the buffer of an input that is last used here.
    in_place: bool = False


@dataclass(frozen=True, slots=True)
class Op:
    phase: Phase
    inputs: tuple[BufferId, ...]
    outputs: tuple[BufferId, ...]
    # Bytes held only while it runs: its temporaries, and results that nothing uses.
    workspace: int = 0
    flops: int = 0
    # Run time, in any unit. A plan's cost is the sum over the ops that it recomputes.
    cost: float = 0
    # The generator state that is kept if the op is redone.
    replay_bytes: int = 0
    fusion: Fusion = Fusion()


@dataclass
class MemoryGraph:
    ops: list[Op] = field(default_factory=list)
    # Indexed by buffer. Inputs other than tangents have size 0: the caller owns them.
    sizes: list[int] = field(default_factory=list)
    makers: list[OpId] = field(default_factory=list)
    # The forward's results, the tangents and the gradients, which outlive both passes.
    results: Buffers = frozenset()
    tangents: Buffers = frozenset()
    gradients: Buffers = frozenset()
    # Buffers that must be saved if the backward needs them, and those that may be.
    pinned: Buffers = frozenset()
    savable: Buffers = frozenset()
    # Inputs that have to be copied if the backward reads them, with their sizes.
    copied_if_read: dict[BufferId, int] = field(default_factory=dict)
    # Results that have to be copied if they are saved.
    copied_if_saved: Buffers = frozenset()
    # Bytes that autograd allocates after the backward, to give gradients their layout.
    gradient_copies: int = 0
    # Whether the results count during the backward, as if the caller kept them.
    caller_keeps_results: bool = True

    def add_input(self, size: int = 0) -> BufferId:
        self.sizes.append(size)
        self.makers.append(INPUT)
        return BufferId(len(self.sizes) - 1)

    def add_outputs(self, sizes: Iterable[int]) -> tuple[BufferId, ...]:
        """The buffers of the op that is appended to ``ops`` next."""
        first = len(self.sizes)
        self.sizes += sizes
        self.makers += [OpId(len(self.ops))] * (len(self.sizes) - first)
        return tuple(map(BufferId, range(first, len(self.sizes))))

    def ops_in(self, *phases: Phase) -> list[OpId]:
        return [OpId(i) for i, op in enumerate(self.ops) if op.phase in phases]

    def kept_results(self) -> Buffers:
        return self.results if self.caller_keeps_results else frozenset()

    def floor(self) -> int:
        """The bytes held when the backward ends, a lower bound on any plan's peak."""
        held = self.kept_results() | self.tangents | self.gradients
        return self.bytes_of(held) + self.gradient_copies

    def bytes_of(self, buffers: Iterable[BufferId]) -> int:
        return sum(map(self.sizes.__getitem__, buffers))
