"""Refuse a limit: name one that works, what takes the room, and the remedy for it."""

import math
from typing import NamedTuple

import torch

from ..peak_limit import format_peak_limit
from .census import bytes_of, Census, take_census
from .errors import StepLimitError
from .observer import Observer
from .optimizers import needs_of
from .planning import Evidence, StepPlan
from .settings import FIRST_EAGER_SHARE, Limit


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


def break_down(evidence: Evidence, plan: StepPlan, census: Census) -> Breakdown:
    moment = plan.sharing().fullest()
    outside, _, gradients = plan.moments[moment]
    activations = plan.peak() - outside
    other = outside - census.parameters - census.optimizer_state - gradients
    if moment.running is not None and moment.in_backward:
        fresh = min(evidence.frontiers[moment.running].gradients_at_peak, activations)
        gradients, activations = gradients + fresh, activations - fresh
    sizes = census.parameters, gradients, census.optimizer_state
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
            "(LoRA), or use an optimizer with less state."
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


def first_steps_need(evidence: Evidence, plan: StepPlan) -> int:
    """A new run has to get through its first steps too, on lean plans."""
    lean = max(step.peak for step in evidence.steps)
    # With more room, those steps would offload less of what eager code saves.
    odds = FIRST_EAGER_SHARE / (1 - FIRST_EAGER_SHARE)
    return math.ceil(lean + min(plan.movable, odds * (lean - evidence.resident)))


def measured(
    evidence: Evidence, lowest: StepPlan, limit: Limit, floor: int, device: torch.device
) -> StepLimitError:
    """After a whole step was measured. ``floor`` is the least that its start needs."""
    parts = break_down(evidence, lowest, take_census(device.type))
    line = max(step.largest_line for step in evidence.steps)
    details = (
        f"\nWith the least activations, its fullest moment holds:\n{parts}\n"
        f"step_memory_reserve keeps another {limit.reserve:.0%} free.\n"
        f"{_remedy(parts, line, len(lowest.shares))}"
    )
    if floor > _UNMEASURED * lowest.peak():
        details += (
            f"\nIts first steps, or an evaluation, take {format_peak_limit(floor)}."
        )
    needed = limit.needed_for(max(floor, lowest.peak()))
    return StepLimitError(limit.size, needed, details)


def estimated(
    observer: Observer, limit: Limit, activations: int, floor: int, details: str
) -> StepLimitError:
    """When the device is too small to measure a step. It errs on the high side."""
    device, census = observer.device, take_census(observer.device.type)
    trainable = bytes_of(census.trainable, device.type)
    needs = [needs_of(optimizer, device, False) for optimizer in census.optimizers]
    # An optimizer that does not exist yet is taken to be Adam.
    state = sum(n.state for n in needs) if needs else 2 * trainable
    temporaries = max((n.temporaries for n in needs), default=trainable)
    gradients = bytes_of((p.grad for p in census.trainable), device.type)
    other = observer.level - census.parameters - census.optimizer_state - gradients
    if (step := observer.step) is not None:  # it may have been fuller earlier
        other = max(other, step.peak - observer.level - activations + other)
    parts = Breakdown(
        census.parameters,
        trainable,
        census.optimizer_state + state + max(temporaries - activations, 0),
        max(other, 0),
        activations,
    )
    details = (
        "\nThe device has no room to measure a whole step, so that is an estimate, "
        f"from:\n{parts}\n{_remedy(parts)}{details}"
    )
    needed = limit.needed_for(
        max(_UNMEASURED * max(sum(parts), limit.target), floor + state)
    )
    return StepLimitError(limit.size, needed, details)
