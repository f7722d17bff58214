"""What the user is told of the compiled graphs' plans."""

from ...memory.pager import Pager
from ...peak_limit import format_peak_limit
from ...plan.planning import Evidence, StepPlan
from ...warn import warn_once


# The least share of the room in which a plan could save enough to be notably faster.
_WORTH_USING = 0.1


def describe_plan(evidence: Evidence, plan: StepPlan, pager: Pager) -> str:
    is_lowest = pager.policy.limit == "lowest"
    peak = plan.peak() if is_lowest else min(plan.peak(), plan.target)
    aim = f"for the limit of {format_peak_limit(pager.limit.size)}"
    text = (
        f"step_memory_limit: planned a peak of {format_peak_limit(peak)} "
        f"{'on the lowest plans' if is_lowest else aim}, redoing "
        f"{plan.share_redone(evidence.frontiers):.0%} of the forward's FLOPs"
    )
    if plan.moved() and pager.policy.may_move and not is_lowest:
        size = format_peak_limit(plan.moved())
        if pager.has_dropped:  # which of the two it is shows only when the step runs
            text += f", and having eager code recompute or move {size} more"
        else:
            text += f", and moving {size} off the device"
    elif plan.freed_by_pieces():
        text += ", and stepping the optimizer in pieces"
    return f"{text}."


def suggest_no_checkpoints(plan: StepPlan) -> None:
    if plan.peak() < (1 - _WORTH_USING) * plan.target:
        warn_once(
            "step_memory_limit leaves room unused, since the script's own gradient "
            "checkpointing stays. It would be faster with that turned off."
        )


def warn_of_no_step() -> None:
    warn_once(
        "step_memory_limit holds, but cannot plan what the compiled graphs recompute, "
        "since no step was seen to end. Use a torch.optim optimizer, or call "
        "end_step() after each update of the parameters: from "
        "torch._functorch._activation_checkpointing.step_limit import end_step"
    )


def warn_of_stance() -> None:
    warn_once(
        "step_memory_limit has a faster plan, but Dynamo is set not to recompile. The "
        "graphs keep their present plans. Set its stance after the third step instead."
    )
