"""Have Dynamo pick among a graph's compiles, and not count ours as the user's.

NOTE [Calls under saved-tensor hooks]
A checkpoint runs a call twice, and both runs have to save the same tensors. Other hooks
may round what is saved, so that the choice changes the gradients. So a call under any
saved-tensor hooks gets a compile of its own, with the default plan. The step counts
such a call as eager code, and the pager makes it fit.
"""

import weakref
from collections import Counter
from typing import Any

import torch
from torch._guards import CompileContext

from ..units.compiled.graphs import Compile
from ..warn import warn_once
from .calls import SavingMode


# Under these, Dynamo raises or runs eagerly where it would have to compile.
_FORBIDDING_STANCES = "fail_on_recompile", "eager_on_recompile", "force_eager"


def may_recompile() -> bool:
    is_forbidden = torch._dynamo.eval_frame._stance.stance in _FORBIDDING_STANCES
    return not (is_forbidden or torch._dynamo.config.error_on_recompile)


def _is_hooked() -> bool:
    return SavingMode.current() is not SavingMode.PLAIN


class PlanGuard:
    """Dynamo runs a compiled frame only while its guard ``passes``."""

    def __init__(self, compile: Compile | None, compile_id: Any) -> None:
        """``compile`` is None for the compile that serves calls under hooks."""
        self.compile, self.compile_id = compile, compile_id
        # Whether it serves calls with hooks and without, since only it can.
        self._serves_both = False
        # Whether its frame has reached Dynamo's limit on recompiles.
        self.is_final = False
        # Whether it has ever failed so that another plan would run.
        self.has_given_way = False

    def _has_to_serve_both(self) -> bool:
        """Once true this stays so, since a checkpoint's two runs have to agree."""
        if not (self._serves_both or may_recompile()):
            kinds = {g.compile is None for g in _guards_of(self.compile_id)}
            self._serves_both = len(kinds) == 1
        return self._serves_both

    @property
    def passes(self) -> bool:
        # Dynamo guards on the value that it reads during the compile.
        if CompileContext.current_compile_id() == self.compile_id:
            return True
        if _is_hooked() != (self.compile is None):
            return self._has_to_serve_both()
        # If nothing may be compiled, any plan is better than an error.
        is_last = self.is_final or self._serves_both or not may_recompile()
        passes = self.compile is None or self.compile.is_current or is_last
        self.has_given_way |= not passes
        return passes


# Each lives as long as its compiled frame, which may outlast the limit.
_guards: weakref.WeakSet[PlanGuard] = weakref.WeakSet()


def _guards_of(compile_id: Any) -> list[PlanGuard]:
    return [g for g in list(_guards) if g.compile_id.frame_id == compile_id.frame_id]


def guard_on(compile: Compile | None) -> None:
    """Add a ``PlanGuard`` to the frame that Dynamo is compiling."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, GlobalSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    _guards.add(guard := PlanGuard(compile, CompileContext.current_compile_id()))
    output = InstructionTranslator.current_tx().output
    name = output.install_global_by_id("__step_memory_plan", guard)
    source = AttrSource(GlobalSource(name), "passes")
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
    # This hook stays after the limit is removed, since the stale compiles do.
    if _allows_recompile not in (hooks := torch._dynamo.cache_size.recompile_hooks):
        hooks.append(_allows_recompile)


def _count_ours(guards: list[PlanGuard]) -> int:
    """How many of a frame's compiles the limit has caused, with the coming one.

    For each variant that the script calls, there can be three: a first compile, a
    share, and one for calls under hooks. One of them counts as the script's. The coming
    compile is taken for ours if any variant lacks the kind that is now wanted.
    """
    compiles = [guard.compile for guard in guards if guard.compile is not None]
    live = Counter((c.graph, c.has_share) for c in compiles if not c.is_stale)
    variants = {graph: max(live[graph, False], live[graph, True]) for graph, _ in live}
    plain, hooked = sum(variants.values()), len(guards) - len(compiles)
    if _is_hooked():
        is_lacking = hooked < plain
    else:
        is_lacking = plain < hooked or any(
            live[graph, graph.runs_share] < count for graph, count in variants.items()
        )
    # Once Dynamo has seen two sizes, a static graph recompiles as a new, dynamic one.
    replaced = sum(
        not (c.is_stale or c.has_share or live[c.graph, True])
        for guard in guards
        if guard.has_given_way and (c := guard.compile)
    )
    return len(guards) - max(plain, hooked) + is_lacking + replaced


def _allows_recompile(cache_size: Any, compile_id: Any) -> bool:
    """Whether a frame is within Dynamo's limits, counting the script's compiles."""
    if not (guards := _guards_of(compile_id)):
        return False
    config, ours = torch._dynamo.config, _count_ours(guards)
    entries = cache_size.num_cache_entries_with_same_id_matched_objs
    counts = (
        (entries, config.recompile_limit),
        (compile_id.frame_compile_id, config.accumulated_recompile_limit),
    )
    if all(count - ours < limit for count, limit in counts):
        return True
    for guard in guards:
        guard.is_final = True
    warn_once(
        "A compiled function has reached Dynamo's recompile limit. Its graphs keep "
        "their present plans, and calls that run eagerly may be slowed by paging."
    )
    return False
