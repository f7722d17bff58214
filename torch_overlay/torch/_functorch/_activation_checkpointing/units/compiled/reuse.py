"""Decide whether a compile from the cache can replace one that the planner would make.

A cached compile comes with a copy of its ``StepGraph``, so its frontier is known
without a search.

A restart needs nothing more. Until the step has a plan, a graph *resumes* the share
that it last had under the same limit, beside as many bytes of parameters. The script
may have changed since then, but the pager makes the first steps fit all the same, and
the plan that is made from them replaces a share that no longer suits.
"""

import dataclasses

from ...plan.sharing import Share
from .controller import Controller
from .graphs import Compile, StepGraph


# A compile may be this many times as slow as the share that it replaces.
_AS_FAST = 1.001
# A first compile may have been made for this many times the room that there is now.
_AS_ROOMY = 1.25
# A share is resumed if the target is within these factors of what it was.
_LESS_ROOM, _MORE_ROOM = 0.97, 1.05


def _suits_as_first(controller: Controller, old: Compile) -> bool:
    room = controller.first_room()
    if old.room >= old.ample_room:
        return _AS_ROOMY * room >= old.ample_room
    return room < old.ample_room and min(old.room, old.plan.peak) <= _AS_ROOMY * room


def _share_of(controller: Controller, graph: StepGraph, old: Compile) -> Share | None:
    """``old`` as the graph's share; None if it is slower, or its calls do not fit."""
    if (step_plan := controller.plans.current) is None or graph.shared_sizes is None:
        return None
    planned, mix = step_plan.shares[graph.name]
    ratio = graph.load(graph.shared_sizes) / graph.load(old.sizes)
    plan = graph.scaled(old.plan, ratio)
    fits = step_plan.excess_of(graph.name)(plan.footprint) <= 0
    is_as_good = fits and plan.time <= _AS_FAST * planned.time
    is_same = (plan.saved, plan.variant) == (planned.saved, planned.variant)
    return Share(plan, mix) if is_as_good or is_same else None


def _resumes(controller: Controller, graph: StepGraph, old: Compile) -> bool:
    # With moves off, a share that no longer fits would end the run.
    if controller.plans.current is not None or not controller.pager.policy.may_move:
        return False
    (target, parameters), before = controller.job, old.graph.job
    return (
        old.has_share
        and not graph.compiles
        and _LESS_ROOM * before.target <= target <= _MORE_ROOM * before.target
        and parameters == before.parameter_bytes
    )


def suits(controller: Controller, graph: StepGraph, old: Compile) -> bool:
    if _resumes(controller, graph, old):
        return True
    if old.has_share != graph.runs_share:
        return False
    if old.has_share:
        return _share_of(controller, graph, old) is not None
    return _suits_as_first(controller, old)


def reuse(controller: Controller, graph: StepGraph, old: Compile) -> Compile:
    """Make ``old``, which ``suits``, a compile of ``graph``."""
    compile, earlier = dataclasses.replace(old, graph=graph), old.graph
    graph.learn_from(earlier)
    if _resumes(controller, graph, old):
        graph.largest_before = earlier.largest_expected()
        graph.varying = earlier.varying
        graph.shared_sizes, graph.runs_share = earlier.shared_sizes, True
        graph.shared_calls = earlier.shared_calls
    elif old.has_share and (share := _share_of(controller, graph, old)):
        compile.mix = share.mix
        controller.plans.revise(graph.name, share)
    return compile
