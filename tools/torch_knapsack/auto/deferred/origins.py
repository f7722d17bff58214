"""Decide which ops start a recipe. Only sizes and the limit count, never a time.

Importing the rest takes a second, so that waits until some tensor is worth deferring.
"""

import sys
from types import FrameType
from typing import Any

import torch
from torch._functorch._activation_checkpointing.graphs.autograd_nodes import in_backward
from torch._functorch._activation_checkpointing.memory.addresses import (
    is_called_by_an_extension,
    leases,
)
from torch._functorch._activation_checkpointing.memory.ledger import storage_of
from torch._functorch._activation_checkpointing.memory.pager import Pager, this_thread
from torch._functorch._activation_checkpointing.memory.pages import Kind, phase

from ..process import is_transformed
from .computing import running
from .gates import is_safe


# A result is worth deferring if it has at least the first number times the elements of
# its operands, and takes at least the second as a share of the target. No MLP widens
# twelve times, so a hidden layer has to be much larger than logits have.
_WORTH_IT = (2.5, 1 / 4), (12, 1 / 16)
# Under "lowest", the share is of what cannot be dropped.
_LOWEST_SHARE = 1 / 8
# A loss holds about this many such tensors at once.
_COPIES = 4
# No recipe starts under these modules, which may use an op's result by its address.
_KERNELS = (
    "torch._functorch._aot_autograd",
    "torch._inductor",
    "torch._functorch._activation_checkpointing.memory.calls",
    "torch._functorch._activation_checkpointing.memory.pages",
)


def _is_in_a_kernel() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(_KERNELS):
            return True
        frame = frame.f_back
    return is_called_by_an_extension()


def has_no_room(pager: Pager, size: int) -> bool:
    """Whether that many more bytes would have to be paged."""
    with pager.lock:
        pager.copies.finish_all()  # they may keep freed tensors alive
        pager.ledger.collect()
        held = pager.ledger.resident + pager.ledger.evicted - pager.droppable
    if pager.policy.limit == "lowest":
        return size > _COPIES * _LOWEST_SHARE * held
    return pager.policy.limit is not None and size > pager.limit.target - held


def _seed(call: Any) -> int:
    """The elements of the op's largest operand. Weights count only if all are."""
    sizes, weights = list[int](), [0]
    for tensor in call.tensors:
        if (storage := storage_of(tensor)) is None:
            return sys.maxsize
        page = call.pager.ledger.find(storage)
        own = weights if page is not None and page.is_a_weight else sizes
        own.append(min(tensor.numel(), storage.nbytes() // tensor.itemsize))
    return max(sizes or weights)


class Origins:
    def __init__(self) -> None:
        # Whether a model has been called, and no backward since.
        self.awaits_backward = False
        # The bytes of the smallest result that a forward has deferred lately.
        self._least = self._least_before = sys.maxsize

    def before_backward(self) -> None:
        self.awaits_backward = False
        if self._least < sys.maxsize:
            self._least_before, self._least = self._least, sys.maxsize

    def _is_worth_it(self, call: Any) -> bool:
        size, pager = call.results, call.pager
        itemsize = max(
            (t.itemsize for t in call.tensors if t.is_floating_point()), default=4
        )
        growth = size / itemsize / max(_seed(call), 1)
        target = 0 if pager.policy.limit == "lowest" else pager.limit.target
        is_large = any(growth >= n and size > share * target for n, share in _WORTH_IT)
        if not in_backward():
            return is_large and has_no_room(pager, _COPIES * size)
        # The room in a backward depends on measured rates, which vary between runs. So
        # a backward defers what is about as large as what its forward deferred.
        is_alike = 2 * size > self._least_before and growth >= _WORTH_IT[0][0]
        if torch.is_grad_enabled():  # a checkpoint has to do what its forward did
            return is_large and is_alike
        return is_alike or (is_large and 32 * size > self._least_before)

    def _is_wanted(self, call: Any) -> bool:
        if "empty" in call.op.name():
            # A library may allocate a buffer of its model's size and drop it unused, to
            # warm the allocator up.
            is_flat = (
                call.op is torch.ops.aten.empty.memory_format and len(call.args[0]) == 1
            )
            return is_flat and call.results > call.pager.limit.size
        # Autograd makes the zeros for an unused output after the node's gate has run.
        node = torch._C._current_autograd_node()
        if call.op is torch.ops.aten.zeros.default and node and not is_safe(node):
            return False
        # A tensor that is made while a model is built or updated is there to stay.
        is_passing = bool(leases.depth) or self.awaits_backward or in_backward()
        is_passing &= phase.kind is not Kind.OPTIMIZER_STATE
        return is_passing and self._is_worth_it(call)

    def __call__(self, call: Any) -> Any:
        """A deferred result for an ``OpCall``, or NotImplemented if it is to run."""
        is_own = this_thread.is_replaying or running.is_on
        if is_own or not call.facts.is_aten or call.facts.written:
            return NotImplemented
        if not self._is_wanted(call) or is_transformed() or _is_in_a_kernel():
            return NotImplemented
        from .recording import start

        if call.pager.link.note_stream():
            return NotImplemented
        result = start(call.op, call.args, call.kwargs, call.pager.device)
        if result is not NotImplemented and self.awaits_backward and not in_backward():
            self._least = min(self._least, call.results)
        return result
