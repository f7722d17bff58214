"""Tell whether a compile from the cache can stand for one that the planner would make.

Such a compile comes with a copy of its graph as it was then, which knows its frontier.
"""

import dataclasses
from typing import Any

import sympy
from torch._guards import TracingContext

from .controller import Controller
from .graphs import Compile, StepGraph
from .lean import LEAN_GROWTH
from .request import StepRequest
from .sharing import Share


# A compile may be this many times as slow as the share that it stands for.
_AS_FAST = 1.001
# A lean one may take this many times what a new one could. The room is never quite the
# same twice, and a lean plan leaves most of it free.
_AS_LEAN = 1.25


def _beyond_the_share(request: StepRequest, graph: StepGraph) -> sympy.Basic | None:
    """A guard that the call meets, and that no call of the share's compile does."""
    shared = graph.live_compiles(has_share=True)
    if graph.shared_sizes is None or not shared or any(c.growth > 1 for c in shared):
        return None
    most = graph.with_headroom(graph.shared_sizes)
    known = (e for e in graph.growth if e.free_symbols <= request.sizes.keys() & most)
    guards = (sympy.Gt(expr, expr.xreplace(most)) for expr in known)
    return next((guard for guard in guards if guard.xreplace(request.sizes)), None)


def _suits_as_lean(
    request: StepRequest, controller: Controller, graph: StepGraph, old: Compile
) -> bool:
    planned = controller.lean.planned_for(graph)
    if planned is not None and not graph.runs_share:
        return (old.plan, old.sizes) == (planned.plan, planned.sizes)
    is_dynamic = bool(old.graph.growth)
    room = controller.lean.room_for(graph, is_dynamic, request.is_checkpointed)
    if room.is_short_for(old.plan, old.graph.gradient_bytes) and not old.is_squeezed:
        return False
    growth = old.growth
    if old.is_lowest:  # a longer batch could be cut into more slices
        growth = old.graph.load(request.sizes) / old.graph.load(old.sizes)
        has_held = controller.plans.current and controller.plans.inherited is None
        if growth <= (_AS_LEAN if has_held else 1):
            return True
    most = _AS_LEAN * room.peak * (LEAN_GROWTH if is_dynamic else 1)
    return old.plan.peak * growth <= most


def _share_of(controller: Controller, graph: StepGraph, old: Compile) -> Share | None:
    """None unless it is as fast as the graph's share, and all its calls fit."""
    if (step_plan := controller.plans.current) is None or graph.shared_sizes is None:
        return None
    planned, mix, moves = step_plan.shares[graph.name]
    wanted, load = graph.load(graph.shared_sizes), graph.load(old.sizes)
    if not wanted <= load * old.growth:
        return None
    priced = graph.load(graph.with_headroom(graph.shared_sizes))
    if old.growth > 1:  # the default plan, with room to grow
        most = wanted * step_plan.room_to_grow(controller.plans.resident)
        plan = graph.scaled(old.plan, priced / load)
        return Share(plan, mix, moves) if load * old.growth <= most else None
    plan = graph.scaled(old.plan, 1)
    if load > priced or plan.time * priced / load > _AS_FAST * planned.time:
        return None if plan != planned else Share(plan, mix, moves)
    fits = step_plan.excess_of(graph.name)(plan.footprint) <= 0
    return Share(plan, mix, moves) if fits or plan == planned else None


def suits(
    request: StepRequest, controller: Controller, graph: StepGraph, old: Compile
) -> bool:
    if old.graph.hands_over != graph.hands_over or old.is_for_larger_calls:
        return False
    if old.has_share:
        return graph.runs_share and _share_of(controller, graph, old) is not None
    if graph.runs_share and _beyond_the_share(request, graph) is None:
        return False
    return _suits_as_lean(request, controller, graph, old)


def reuse(
    request: StepRequest, controller: Controller, graph: StepGraph, old: Compile
) -> Compile:
    """``old``, which ``suits``, as a compile of ``graph``."""
    compile = dataclasses.replace(old, graph=graph, mix=None)
    if graph.runs_share and not old.has_share:
        mode: Any = TracingContext.get().fake_mode
        mode.shape_env.evaluate_expr(_beyond_the_share(request, graph))
        compile.is_for_larger_calls = True
    graph.learn_from(old.graph)
    if not old.has_share:
        controller.lean.compiled(compile)
    elif old.growth == 1 and (share := _share_of(controller, graph, old)):
        compile.mix = share.mix
        controller.plans.revise(graph.name, share)
    return compile
