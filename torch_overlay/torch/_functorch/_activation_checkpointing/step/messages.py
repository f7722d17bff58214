"""What the step limit tells its user of a run that goes on."""

from ..peak_limit import format_peak_limit
from ..warn import warn_once
from .planning import Evidence, StepPlan
from .settings import Limit


# The least share of the room in which a plan could save enough to be notably faster.
_WORTH_USING = 0.1


def describe_plan(evidence: Evidence, plan: StepPlan, limit: Limit, floor: int) -> str:
    """``floor`` is the least that the first steps need."""
    # If what runs between the calls passes the limit, that has had its own warning.
    peak = (
        plan.peak() if plan.peak() <= limit.size else plan.sharing().peak_with_calls()
    )
    aim = f"for the limit of {format_peak_limit(limit.size)}"
    if peak > limit.size:
        return (
            f"step_memory_limit: no plan fits {format_peak_limit(limit.size)} by "
            "itself, so each step offloads what it can."
        )
    text = (
        f"step_memory_limit: planned a peak of {format_peak_limit(peak)} "
        f"{'on the lowest plans' if limit.wants_lowest else aim}, redoing "
        f"{plan.share_redone(evidence.frontiers):.0%} of the forward's FLOPs"
    )
    ways = []
    if plan.moved():
        moved = format_peak_limit(plan.moved())
        ways.append(f"moving {moved} of saved tensors off the device")
    if plan.parked:
        parked, state = map(format_peak_limit, (plan.parked, evidence.state))
        ways.append(f"keeping {parked} of the optimizer's {state} off the device")
    elif plan.freed_by_pieces():
        ways.append("stepping the optimizer in pieces")
    if ways:
        text += f"{''.join(f', {way}' for way in ways[:-1])}, and {ways[-1]}"
    if limit.wants_lowest:
        needed = limit.needed_for(max(floor, peak))
        text += f". A limit of '{format_peak_limit(needed)}' would hold this step"
    return f"{text}."


def suggest_no_checkpoints(plan: StepPlan) -> None:
    if plan.peak() < (1 - _WORTH_USING) * plan.target:
        warn_once(
            "step_memory_limit leaves room unused, since the script's own gradient "
            "checkpointing stays. It would be faster with that turned off."
        )


def warn_of_a_full_host(what: str, error: Exception) -> None:
    warn_once(f"step_memory_limit can be passed, since {what} cannot be moved: {error}")


def warn_of_held_state() -> None:
    warn_once(
        "step_memory_limit cannot move some of the optimizer's state off the device, "
        "since the script, or a compiled step of the optimizer, holds those tensors."
    )


def warn_of_no_graph() -> None:
    warn_once(
        "step_memory_limit has had no effect on activations, since no graph with a "
        "backward was compiled. Wrap the model in torch.compile, with any backend but "
        "'eager'."
    )


def warn_of_no_step() -> None:
    warn_once(
        "step_memory_limit has had no effect beyond giving each graph a lean plan, "
        "since no step was seen to end. Use a torch.optim optimizer, or call "
        "end_step() after each update of the parameters: from "
        "torch._functorch._activation_checkpointing.step_limit import end_step"
    )


def warn_of_profiler() -> None:
    warn_once(
        "step_memory_limit cannot measure a CPU step while a profiler runs, or from a "
        "second thread. Until that stops, the graphs keep their lean plans."
    )


def warn_of_stance() -> None:
    warn_once(
        "step_memory_limit has a faster plan, but Dynamo is set not to recompile. The "
        "graphs stay lean. Set its stance after the third step instead."
    )
