"""What a step's plan expects at each call, to tell a surprise before it is too late."""

from .measured import MeasuredStep, Moment, Waiting
from .planning import StepPlan


class Forecast:
    def __init__(self, plan: StepPlan, steps: list[MeasuredStep], limit: int) -> None:
        sharing = plan.sharing()
        peak = sharing.peak_with_calls()
        # False if even the lowest plans pass the limit, unless more is offloaded.
        self.fits = peak <= limit
        # By this much the device may be fuller than planned. The other half of what is
        # free covers the allocator's rounding, and larger batches.
        self.slack = max(limit - peak, 0) // 2
        self.moves = plan.moved() > 0
        self.most_waiting = max(step.most_waiting for step in steps)
        self._inference = {call for step in steps for call in step.inference}
        # The level at the start of each forward, by the waiting calls and the graph.
        self._levels: dict[Waiting, dict[str | None, int]] = {}
        for moment in plan.moments:
            if moment.running is not None and not moment.in_backward:
                levels = self._levels.setdefault(moment.waiting, {})
                levels[moment.running] = sharing.level_before(moment)
        # The level before it is known which graph comes next. What eager code has saved
        # last is offloaded only after that.
        for waiting, levels in self._levels.items():
            before = sharing.level_at(Moment(waiting)) if self.moves else 0
            levels[None] = max(before, *levels.values())

    def expects(
        self, waiting: Waiting, graph: str | None = None, level: int = 0
    ) -> bool:
        """Whether a forward of ``graph``, or of any graph, may start at ``level``."""
        planned = self._levels.get(waiting, {}).get(graph)
        return planned is not None and level <= planned + self.slack

    def expects_inference(self, waiting: Waiting, graph: str) -> bool:
        """With no call waiting, no plan has any say in the room that it finds."""
        return not waiting or (waiting, graph) in self._inference
