"""Have Dynamo pick among a graph's compiles, and not count ours as the user's.

NOTE [Calls under saved-tensor hooks]
A checkpoint runs a call twice, and both runs have to save the same tensors. Other hooks
may round what is saved, so that the choice changes the gradients. So a call under any
saved-tensor hooks gets a compile of its own, with the default plan. The step counts
such a call as eager code, and the pager makes it fit.
"""

import weakref
from typing import Any

import torch
from torch._guards import CompileContext

from ..units.compiled.graphs import Compile
from ..warn import warn_once
from .calls import SavingMode


def may_recompile() -> bool:
    """False if the script has made a recompile an error, or a return to eager mode."""
    is_default = torch._dynamo.eval_frame._stance.stance == "default"
    return is_default and not torch._dynamo.config.error_on_recompile


class PlanGuard:
    """Dynamo runs a compiled frame only while its guard ``passes``."""

    def __init__(self, compile: Compile | None, compile_id: Any) -> None:
        """``compile`` is None for the compile that serves calls under hooks."""
        self.compile, self.compile_id, self.is_lifted = compile, compile_id, False

    @property
    def passes(self) -> bool:
        # Dynamo guards on the value that it reads during the compile.
        is_being_built = CompileContext.current_compile_id() == self.compile_id
        # If nothing may be compiled, any plan is better than an error.
        if is_being_built or self.is_lifted or not may_recompile():
            return True
        if SavingMode.current() is not SavingMode.PLAIN:
            return self.compile is None
        return self.compile is not None and self.compile.is_current


# Each lives as long as its compiled frame, which may outlast the limit.
_guards: weakref.WeakSet[PlanGuard] = weakref.WeakSet()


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
    if _allows_recompile not in (hooks := torch._dynamo.cache_size.recompile_hooks):
        hooks.append(_allows_recompile)


def _count_ours(compiles: list[Compile]) -> int:
    """How many of a frame's compiles the script has not asked for, with the next."""
    plans = {(c.graph, c.plan) for c in compiles if c.has_share or c.is_stale}
    return len(plans) + any(c.graph.awaits_compile() for c in compiles)


def _allows_recompile(cache_size: Any, compile_id: Any) -> bool:
    """Whether a frame may compile again, whatever Dynamo's limits say.

    Past them Dynamo runs the frame eagerly, where nothing is recomputed. So the
    default ``recompile_limit`` is lifted, and one that the user has set counts only the
    user's own recompiles.
    """
    guards = [g for g in _guards if g.compile_id.frame_id == compile_id.frame_id]
    if not guards:
        return False
    config = torch._dynamo.config
    ours = _count_ours([guard.compile for guard in guards if guard.compile])
    is_default = config.recompile_limit == config._config["recompile_limit"].default  # type: ignore[attr-defined]
    entries = cache_size.num_cache_entries_with_same_id_matched_objs
    is_within = is_default or entries - ours < config.recompile_limit
    theirs = compile_id.frame_compile_id - ours
    if is_within and theirs < config.accumulated_recompile_limit:
        return True
    for guard in guards:
        guard.is_lifted = True
    warn_once(
        "A compiled function has reached Dynamo's recompile limit. Its graphs keep "
        "their present plans, and calls that run eagerly may be slowed by paging."
    )
    return False
