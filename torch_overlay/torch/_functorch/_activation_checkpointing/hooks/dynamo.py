"""Have Dynamo pick among a graph's compiles, and not count those as the user's."""

from collections.abc import Iterable
from typing import Any

import torch

from ..units.compiled.graphs import Compile, StepGraph
from ..warn import warn_once


def guard_on(compile: Compile) -> None:
    """The frame that is being compiled will run only while ``compile`` is current."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, GlobalSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output = InstructionTranslator.current_tx().output
    name = output.install_global_by_id("__step_memory_plan", compile)
    source = AttrSource(GlobalSource(name), "is_current")
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))


def in_compiled_autograd() -> bool:
    state = torch._dynamo.compiled_autograd
    return state.compiled_autograd_enabled or state.in_compiled_autograd_region


def may_recompile() -> bool:
    """False if the script has made a recompile an error, or a return to eager mode."""
    is_default = torch._dynamo.eval_frame._stance.stance == "default"
    return is_default and not torch._dynamo.config.error_on_recompile


def _copies(graph: StepGraph) -> int:
    """How many compiles the step limit makes of each one that the script asks for.

    That is one for each plan that Dynamo has compiled, and one more
    if the coming recompile is ours.
    """
    is_ours = not any(compile.is_current for compile in graph.compiles)
    return len({(c.plan, c.has_share) for c in graph.compiles}) + is_ours


def allows_recompile(
    graphs: Iterable[StepGraph], cache_size: Any, compile_id: Any
) -> bool:
    """Whether a frame may compile again, whatever Dynamo's limits say.

    Past them Dynamo runs the frame eagerly, where nothing is recomputed. So the
    default ``recompile_limit`` is lifted, and one that the user has set counts only the
    user's own recompiles.
    """
    graphs = [graph for graph in graphs if compile_id.frame_id in graph.frames]
    if not graphs:
        return False
    config, copies = torch._dynamo.config, max(map(_copies, graphs))
    is_default = config.recompile_limit == config._config["recompile_limit"].default  # type: ignore[attr-defined]
    entries = cache_size.num_cache_entries_with_same_id_matched_objs
    is_within = is_default or entries < config.recompile_limit * copies
    if (
        is_within
        and compile_id.frame_compile_id < config.accumulated_recompile_limit * copies
    ):
        return True
    for graph in graphs:  # nothing more will be compiled for them
        graph.keep_first_compile()
    warn_once(
        "A compiled function has reached Dynamo's recompile limit. Its graphs keep "
        "their first plans, and calls that run eagerly may be slowed by paging."
    )
    return False
