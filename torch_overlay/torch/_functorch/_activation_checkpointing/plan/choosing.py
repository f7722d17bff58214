"""Choose the cheapest mix of recomputing and paging.

Each number of bytes that is left to the pager gives one knapsack over the graphs'
plans, which ``sharing`` solves. A few such numbers are tried, and the fastest is kept.
"""

import math

from .planning import as_running, Evidence, StepPlan
from .sharing import Share


# A recompile has to save at least this share of the graphs' time.
_LEAST_GAIN = 0.01
# The price of paging is rough, so paging that is not needed has to save this much.
_LEAST_GAIN_OF_PAGING = 0.03
_TRIES = 8


def _fastest(evidence: Evidence, running: StepPlan) -> StepPlan:
    """The fastest shares that fit. If none do, the pager gets the rest."""
    options = {
        graph: [share, *map(Share, evidence.frontiers[graph].plans)]
        for graph, share in running.shares.items()
    }
    sharing = running.sharing()
    sharing.lower(options)
    if (paged := sharing.peak_with_calls() - running.target) > running.paged:
        running = running._replace(paged=paged)
        sharing = running._replace(shares=sharing.shares).sharing()
    sharing.spend(options, running.calls)
    for graph, shares in options.items():
        if first := evidence.frontiers[graph].first:
            sharing.mix(graph, [s.plan for s in shares if s.mix is None], first)
    best = running._replace(shares=sharing.shares)
    is_as_fast = running.time() * (1 - _LEAST_GAIN) <= best.time()
    fits = running.sharing().peak_with_calls() <= running.target + running.paged
    return running if is_as_fast and fits else best


def plan_step(evidence: Evidence, target: int) -> StepPlan:
    """The fastest plan for ``target``. With a target of 0, the lowest."""
    running, price = as_running(evidence, target), evidence.seconds_per_byte
    least = _fastest(evidence, running)
    if price == math.inf or not target:
        return least
    richest = _fastest(evidence, running._replace(paged=2**62))
    most = richest.sharing().peak_with_calls() - target
    most = min(most, least.paged + int((least.time() - richest.time()) / price))
    sizes = {
        least.paged + (most - least.paged) * n // _TRIES for n in range(1, _TRIES + 1)
    }
    # The graphs may already run a plan that pages, such as one from an earlier run.
    sizes.add(running.sharing().peak_with_calls() - target)
    others = (
        running._replace(paged=size) for size in sorted(sizes) if size > least.paged
    )

    def seconds(plan: StepPlan) -> float:
        share = 1 - _LEAST_GAIN_OF_PAGING * (plan is least)
        return share * plan.time() + plan.paging_time(price)

    return min([least, *(_fastest(evidence, plan) for plan in others)], key=seconds)
