"""Start and end tapes at the calls of a model and of its blocks.

A replay never goes back beyond the start of its tape, whose inputs are kept. So tapes
should end where little is alive, which in most models is between two blocks.
"""

import functools
import logging
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ...graphs.autograd_nodes import in_backward
from ...memory.ledger import storage_of
from ...memory.mode import compiled_frames_callback, hidden_from_dynamo, Pagers
from ...memory.modules import parameters_of
from ...memory.pager import this_thread
from ...memory.pages import plainly
from .blocks import Blocks, find_blocks
from .dropping import Dropping
from .recording import Recording
from .saved import IS_SUPPORTED


log = logging.getLogger(__name__)

# Outside any block, a tape ends at the next module once it has allocated this share of
# the target. A backward rebuilds a whole tape at once.
_LONGEST = 1 / 4
# It also ends once it has this many notes. A loop over a sequence then gives tapes that
# are alike whatever its length, and their ladder is searched only once.
_MANY_NOTES = 256


@dataclass
class _Trust:
    """What the checked calls of one module have shown."""

    ops: set[Any] = field(default_factory=set)
    needs_check: bool = True
    has_unseen_write: bool = False


@dataclass
class _Scope:
    """A running call of the outermost module, or of a block."""

    module: nn.Module
    dropping: Dropping
    trust: _Trust
    is_block: bool
    is_checked: bool


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Scope] = []
        self.blocks = Blocks(set(), {})
        # The modules with parts that the outermost call has run outside any block.
        self.called: set[int] = set()
        # The tape's ``made`` when a module with submodules last returned.
        self.made_at_last_end = 0


class Taping:
    """``call`` wraps every call of a module. Nothing is stored on a module."""

    def __init__(self, pagers: Pagers) -> None:
        self._pagers, self._scopes = pagers, _Scopes()
        self._blocks, self._trust = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        # The id of the first outermost module of each class.
        self._first_of: dict[type, int] = {}

    def _scope(self, module: nn.Module, is_block: bool) -> _Scope | None:
        parameter = next(parameters_of(module), None)
        if parameter is None or (pager := self._pagers.of(parameter.device)) is None:
            return None
        if not isinstance(dropping := pager.dropper, Dropping):
            dropping = pager.dropper = Dropping(pager)
        if (trust := self._trust.get(module)) is None:
            trust = self._trust[module] = _Trust()
        return _Scope(module, dropping, trust, is_block, trust.needs_check)

    def _start(self) -> None:
        scope = self._scopes.stack[-1]
        self._scopes.made_at_last_end = 0
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        is_useless = scope.trust.has_unseen_write or (scope.is_block and hooks)
        if not is_useless and scope.dropping.is_wanted():
            recording = scope.dropping.start(scope.is_checked)
            if recording.pager.policy.limit == "lowest":
                recording.pager.drop(math.inf)
            if not recording.pager.link.note_stream():  # or it is a CUDA graph
                this_thread.tape = recording

    def _finish(self) -> None:
        recording: Recording | None = this_thread.tape
        this_thread.tape = None
        if recording is None or not recording.notes:
            return
        scope, pager = self._scopes.stack[-1], recording.pager
        trust, ops = scope.trust, {note.op for note in recording.notes}
        if not (scope.is_checked or ops <= trust.ops):
            trust.needs_check = True  # this call was not checked, so it drops nothing
            return
        with plainly(), torch._C._DisableFuncTorch():
            scope.dropping.finish(recording)
        if scope.is_checked:
            trust.ops |= ops
            trust.needs_check = False
        if recording.has_unseen_write:
            log.debug("%s writes where no mode sees it", type(scope.module).__name__)
            trust.has_unseen_write = True
        del recording
        # Only blocks drop here. What follows the last one is needed again at once.
        if pager.policy.limit == "lowest" and scope.is_block:
            pager.drop(math.inf)

    def _run_in(self, scope: _Scope, call: Callable[[], Any]) -> Any:
        stack = self._scopes.stack
        if stack:
            self._finish()
        stack.append(scope)
        try:
            self._start()
            result = call()
            self._finish()
            return result
        finally:
            this_thread.tape = None
            stack.pop()
            if stack:
                self._start()

    def _outermost_scope(self, module: nn.Module) -> _Scope | None:
        if (blocks := self._blocks.get(module)) is None:
            blocks = self._blocks[module] = find_blocks(module)
        self._scopes.blocks, self._scopes.called = blocks, set()
        # A script may call its blocks itself, with no module around them.
        is_repeated = self._first_of.setdefault(type(module), id(module)) != id(module)
        return self._scope(module, is_repeated and type(module) is not nn.Sequential)

    def _is_worth_a_new_tape(self, module: nn.Module, args: Any) -> bool:
        scopes, recording = self._scopes, this_thread.tape
        if not scopes.stack[-1].is_block:
            if recording is None:  # it may be wanted by now
                return True
            pager = recording.pager
            room = pager.demand if pager.policy.limit == "lowest" else pager.target
            return (
                recording.made > _LONGEST * room or len(recording.notes) > _MANY_NOTES
            )
        if recording is None or (count := scopes.blocks.inner.get(id(module))) is None:
            return False
        kept = sum(t.nbytes for t in args if storage_of(t) is not None)
        # Inner blocks are in a row if little is allocated between them. That rules out
        # the experts of a mixture, between which a cut would keep too much alive.
        is_in_a_row = 2 * (recording.made - scopes.made_at_last_end) <= kept
        # A cut costs each of the ``count`` outer blocks one more kept input. It pays if
        # the backward then rebuilds that much less at once.
        return is_in_a_row and recording.made > count * kept

    def _scope_of_call(self, module: nn.Module, args: Any) -> _Scope | None:
        """The scope that this call opens; None if it belongs to the scope around it."""
        scopes = self._scopes
        if not scopes.stack:
            return self._outermost_scope(module)
        if module._modules and not scopes.stack[-1].is_block:
            if id(module) in scopes.called:  # one block in a loop, with shared weights
                scopes.blocks.outer.add(id(module))
            scopes.called.add(id(module))
        if id(module) in scopes.blocks.outer:
            return self._scope(module, True)
        if self._is_worth_a_new_tape(module, args):
            self._finish()
            self._start()
        return None

    @functools.partial(hidden_from_dynamo, with_callees=False)
    def call(
        self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        is_eager = compiled_frames_callback() is None
        if not (is_eager and IS_SUPPORTED and torch.is_grad_enabled()) or in_backward():
            return call(module, args, kwargs)
        # Under another mode, such as a tracer's or a FLOP counter, nothing is taped.
        if torch._C._len_torch_dispatch_stack() != 1 or torch.jit.is_tracing():
            return call(module, args, kwargs)
        if (scope := self._scope_of_call(module, args)) is not None:
            return self._run_in(scope, functools.partial(call, module, args, kwargs))
        result = call(module, args, kwargs)
        if module._modules and (recording := this_thread.tape) is not None:
            self._scopes.made_at_last_end = recording.made
        return result
