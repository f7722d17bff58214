"""What the step limit tells its user of a plan, or of why there is none."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..peak_limit import format_peak_limit


if TYPE_CHECKING:
    from .census import Census
    from .planning import StepPlans
    from .sharing import Sharing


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


def describe_plan(plans: StepPlans, sharing: Sharing, limit: int) -> str:
    text = (
        f"step_memory_limit: planned a peak of {format_peak_limit(sharing.peak())} for "
        f"the limit of {format_peak_limit(limit)}, redoing "
        f"{plans.share_redone(sharing):.0%} of the forward's FLOPs"
    )
    if plans.moved():
        moved = format_peak_limit(plans.moved())
        text += f", and moving {moved} of eager code's saved tensors off the device"
    return f"{text}."


def describe_lowest(
    plans: StepPlans, lowest: Sharing, census: Census, reserve: float
) -> str:
    breakdown = plans.breakdown(lowest, census)
    text = (
        f"\nWith the least activations, its fullest moment holds:\n{breakdown}\n"
        f"step_memory_reserve keeps another {reserve:.0%} free."
    )
    if breakdown.other_tensors > breakdown.activations:
        text += (
            "\nOther tensors include what eager code holds for its backward. "
            "Compile more of the model, or checkpoint the parts that stay eager."
        )
    if len(lowest.chosen) > 1:
        text += (
            f"\nThe step runs as {len(lowest.chosen)} graphs, and what passes between "
            "them is kept whole. TORCH_LOGS=graph_breaks says why."
        )
    return text
