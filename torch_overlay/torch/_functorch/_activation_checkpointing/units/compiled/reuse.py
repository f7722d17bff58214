"""Tell whether a compile from the cache can stand for one that the planner would make.

Such a compile comes with a copy of its graph as it was then, which knows its frontier.
"""

import dataclasses

from ...plan.sharing import Share
from .controller import Controller
from .graphs import Compile, StepGraph


# A compile may be this many times as slow as the share that it stands for.
_AS_FAST = 1.001
# A first compile may have been made for this many times the room that there is now.
_AS_ROOMY = 1.25


def _suits_as_first(controller: Controller, old: Compile) -> bool:
    room = controller.first_room()
    if old.room >= old.ample_room:
        return _AS_ROOMY * room >= old.ample_room
    return room < old.ample_room and min(old.room, old.plan.peak) <= _AS_ROOMY * room


def _share_of(controller: Controller, graph: StepGraph, old: Compile) -> Share | None:
    """None unless it is as fast as the graph's share, and all its calls fit."""
    if (step_plan := controller.plans.current) is None or graph.shared_sizes is None:
        return None
    planned, mix = step_plan.shares[graph.name]
    priced = graph.load(graph.with_headroom(graph.shared_sizes))
    plan = graph.scaled(old.plan, priced / graph.load(old.sizes))
    fits = step_plan.excess_of(graph.name)(plan.footprint) <= 0
    is_as_good = fits and plan.time <= _AS_FAST * planned.time
    is_same = (plan.saved, plan.variant) == (planned.saved, planned.variant)
    return Share(plan, mix) if is_as_good or is_same else None


def suits(controller: Controller, graph: StepGraph, old: Compile) -> bool:
    if old.graph.hands_over != graph.hands_over or old.has_share != graph.runs_share:
        return False
    if old.has_share:
        return _share_of(controller, graph, old) is not None
    return _suits_as_first(controller, old)


def reuse(controller: Controller, graph: StepGraph, old: Compile) -> Compile:
    """``old``, which ``suits``, as a compile of ``graph``."""
    compile = dataclasses.replace(old, graph=graph, mix=None)
    graph.learn_from(old.graph)
    if old.has_share and (share := _share_of(controller, graph, old)):
        compile.mix = share.mix
        controller.plans.revise(graph.name, share)
    return compile
