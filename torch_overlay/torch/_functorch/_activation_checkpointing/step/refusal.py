"""Refuse a limit: name one that works, what takes the room, and the remedy for it."""

import math
from typing import NamedTuple

import torch

from ..peak_limit import format_peak_limit
from .census import bytes_of, Census, take_census
from .errors import StepLimitError
from .observer import Observer
from .optimizers import needs_of, OptimizerNeeds, why_indivisible
from .pieces import least_needs
from .planning import Evidence, StepPlan
from .settings import FIRST_EAGER_SHARE, Limit, UNMEASURED_SHARE


# An estimate leaves out the eager code that has not run yet. This allows for some.
_UNMEASURED = 1.15


class Breakdown(NamedTuple):
    """The bytes at the step's fullest moment."""

    parameters: int
    gradients: int
    optimizer_state: int
    other_tensors: int
    activations: int

    def __str__(self) -> str:
        rows = zip(self._fields, map(format_peak_limit, self))
        return "\n".join(
            f"  {name.replace('_', ' '):<16}{size:>10}" for name, size in rows
        )


def break_down(evidence: Evidence, plan: StepPlan, observer: Observer) -> Breakdown:
    census, parked_now = (
        take_census(observer.device.type),
        observer.store.parked(),
    )
    moment = plan.sharing().fullest()
    if plan.peak() > plan.sharing().peak():
        moment = max(plan.moments, key=lambda m: plan.moments[m].optional)
    outside, _, gradients, _ = plan.moments[moment]
    activations = plan.sharing().level_at(moment) - outside
    # The census has what is on the device now, of which the plan may park more or less.
    state = max(census.optimizer_state + parked_now - plan.parked, 0)
    other = outside - census.parameters - state - gradients
    if moment.running is not None and moment.in_backward:
        fresh = min(evidence.frontiers[moment.running].gradients_at_peak, activations)
        gradients, activations = gradients + fresh, activations - fresh
    state += plan.peak() - plan.sharing().level_at(
        moment
    )  # the optimizer's temporaries
    sizes = census.parameters, gradients, state
    return Breakdown(*sizes, max(other, 0), activations)


def describe_residents(census: Census, device: torch.device) -> str:
    other = census.total - census.parameters - census.optimizer_state
    rows = {
        "parameters": census.parameters,
        "gradients, once all exist": bytes_of(census.trainable, device.type),
        "optimizer state so far": census.optimizer_state,
        "other tensors": other,
    }
    return "".join(
        f"\n  {name}: {format_peak_limit(size)}" for name, size in rows.items()
    )


def _remedy(parts: Breakdown, line: tuple[int, str] = (0, ""), graphs: int = 1) -> str:
    """For the largest item. Parameters, gradients and state shrink together."""
    model, other, activations = sum(parts[:3]), parts.other_tensors, parts.activations
    if model >= max(other, activations):
        return (
            f"Parameters, gradients and optimizer state are {model / sum(parts):.0%} "
            "of that, at any batch size. Shard them (FSDP2), train fewer parameters "
            "(LoRA), or use a smaller data type."
        )
    text = (
        "Activations are the largest part. Shrink the batch, and accumulate gradients."
    )
    if other > activations:
        where = f", with {format_peak_limit(line[0])} at {line[1]}"
        text = (
            "Other tensors are the data, what the script keeps, and what eager code "
            f"allocates{where * (line[0] > other / 4)}. Compile that code, checkpoint "
            "it, or shrink the batch."
        )
    if graphs > 1:
        text += (
            f" The step runs as {graphs} graphs, and what passes between them is kept "
            "whole. TORCH_LOGS=graph_breaks says why."
        )
    return text


def _what_stays(observer: Observer) -> str:
    """Why an optimizer's state and temporaries were not made smaller."""
    lines = set()
    for optimizer in list(observer.optimizers):
        if reason := why_indivisible(optimizer, observer.device):
            name = type(optimizer).__name__
            lines.add(f"\n{name} steps whole and keeps its state, since it {reason}.")
    return "".join(sorted(lines))


def first_steps_need(evidence: Evidence, plan: StepPlan) -> int:
    """A new run has to get through its first steps too, on lean plans."""
    # With less room, they would have parked more state, and stepped in smaller pieces.
    lean = max(step.stateless_peak for step in evidence.steps)
    lean += int(lean * UNMEASURED_SHARE * bool(evidence.state))
    # With more room, those steps would offload less of what eager code saves.
    odds = FIRST_EAGER_SHARE / (1 - FIRST_EAGER_SHARE)
    return math.ceil(
        lean + min(plan.movable, odds * (lean - evidence.resident + evidence.state))
    )


def measured(
    evidence: Evidence, lowest: StepPlan, limit: Limit, floor: int, observer: Observer
) -> StepLimitError:
    """After a whole step was measured. ``floor`` is the least that its start needs."""
    parts = break_down(evidence, lowest, observer)
    line = max(step.largest_line for step in evidence.steps)
    details = (
        f"\nWith the least activations, its fullest moment holds:\n{parts}\n"
        f"step_memory_reserve keeps another {limit.reserve:.0%} free.\n"
        f"{_remedy(parts, line, len(lowest.shares))}{_what_stays(observer)}"
    )
    if floor > _UNMEASURED * lowest.peak():
        details += (
            f"\nIts first steps, or an evaluation, take {format_peak_limit(floor)}."
        )
    needed = limit.needed_for(max(floor, lowest.peak()))
    return StepLimitError(limit.size, needed, details)


def _least_needs(
    optimizer: torch.optim.Optimizer, observer: Observer
) -> OptimizerNeeds:
    needs, may_park = (
        needs_of(optimizer, observer.device, False),
        observer.store.may_park,
    )
    if why_indivisible(optimizer, observer.device) is not None:
        return needs
    return OptimizerNeeds(
        needs.state * (not may_park), least_needs(optimizer, may_park)
    )


def estimated(
    observer: Observer, limit: Limit, activations: int, floor: int, details: str
) -> StepLimitError:
    """When the device is too small to measure a step. It errs on the high side."""
    device, census = observer.device, take_census(observer.device.type)
    trainable = bytes_of(census.trainable, device.type)
    needs = [_least_needs(optimizer, observer) for optimizer in census.optimizers]
    # An optimizer that does not exist yet is taken to be like Adam, and indivisible.
    state = sum(n.state for n in needs) if needs else 2 * trainable
    temporaries = max((n.temporaries for n in needs), default=trainable)
    kept = max(census.optimizer_state - observer.store.count().on_device, 0)
    gradients = bytes_of((p.grad for p in census.trainable), device.type)
    other = observer.level - census.parameters - census.optimizer_state - gradients
    if (step := observer.step) is not None:  # it may have been fuller earlier
        other = max(other, step.peak - observer.level - activations + other)
    parts = Breakdown(
        census.parameters,
        trainable,
        kept + state + max(temporaries - activations, 0),
        max(other, 0),
        activations,
    )
    details = (
        "\nThe device has no room to measure a whole step, so that is an estimate, "
        f"from:\n{parts}\n{_remedy(parts)}{_what_stays(observer)}{details}"
    )
    needed = limit.needed_for(
        max(_UNMEASURED * max(sum(parts), limit.target), floor + state)
    )
    return StepLimitError(limit.size, needed, details)
