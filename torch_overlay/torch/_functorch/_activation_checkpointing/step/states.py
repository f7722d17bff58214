"""The states of the controller, and what moves it from one to another."""

import enum


class State(enum.Enum):
    LEAN = "There is no plan yet. Calls run lean, and steps are measured."
    WATCHING = "Calls run the plan, and steps are measured in case it does not hold."
    SETTLED = "Calls run the plan. Only the level before each call is read."
    SURPRISED = "The rest of this step runs lean, and offloads if it has to."

    @property
    def runs_the_plan(self) -> bool:
        return self in (State.WATCHING, State.SETTLED)


class Cause(enum.Enum):
    PLANNED = "A plan was made."
    QUIET = "Enough steps in a row went as planned."
    SURPRISE = "A call is not as the plan foresaw it."
    STEP_ENDED = "A step ended."
    INHERITED = "An earlier run's plan was found."
    DISINHERITED = "The earlier run's plan does not hold."
    LIMIT_PASSED = "The limit was passed."


# A pair that is not listed leaves the state as it is.
TRANSITIONS = {
    **{(state, Cause.PLANNED): State.WATCHING for state in State},
    **{(state, Cause.DISINHERITED): State.LEAN for state in State},
    (State.LEAN, Cause.INHERITED): State.WATCHING,
    (State.WATCHING, Cause.QUIET): State.SETTLED,
    (State.WATCHING, Cause.SURPRISE): State.SURPRISED,
    (State.SETTLED, Cause.SURPRISE): State.SURPRISED,
    (State.SETTLED, Cause.LIMIT_PASSED): State.WATCHING,
    (State.SURPRISED, Cause.STEP_ENDED): State.WATCHING,
}
