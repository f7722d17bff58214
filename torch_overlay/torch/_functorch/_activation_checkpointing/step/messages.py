"""What the step limit tells its user of a plan, or of why there is none."""

from typing import NamedTuple

from ..peak_limit import format_peak_limit
from .census import Census
from .planning import Evidence, StepPlan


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


def describe_residents(census: Census) -> str:
    other = census.total - census.parameters - census.optimizer_state
    rows = {
        "parameters": census.parameters,
        "gradients, once all exist": census.trainable_bytes,
        "optimizer state so far": census.optimizer_state,
        "other tensors": other,
    }
    return "".join(
        f"\n  {name}: {format_peak_limit(size)}" for name, size in rows.items()
    )


def describe_plan(evidence: Evidence, plan: StepPlan, limit: int) -> str:
    text = (
        f"step_memory_limit: planned a peak of {format_peak_limit(plan.peak())} for "
        f"the limit of {format_peak_limit(limit)}, redoing "
        f"{plan.share_redone(evidence.frontiers):.0%} of the forward's FLOPs"
    )
    if plan.moved():
        moved = format_peak_limit(plan.moved())
        text += f", and moving {moved} of eager code's saved tensors off the device"
    return f"{text}."


def describe_lowest(
    evidence: Evidence, lowest: StepPlan, census: Census, reserve: float
) -> str:
    breakdown = break_down(evidence, lowest, census)
    text = (
        f"\nWith the least activations, its fullest moment holds:\n{breakdown}\n"
        f"step_memory_reserve keeps another {reserve:.0%} free."
    )
    if breakdown.other_tensors > breakdown.activations:
        text += (
            "\nOther tensors include what eager code holds for its backward. "
            "Compile more of the model, or checkpoint the parts that stay eager."
        )
    if len(lowest.shares) > 1:
        text += (
            f"\nThe step runs as {len(lowest.shares)} graphs, and what passes between "
            "them is kept whole. TORCH_LOGS=graph_breaks says why."
        )
    return text
