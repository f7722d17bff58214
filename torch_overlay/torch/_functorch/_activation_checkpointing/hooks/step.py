"""Give the session a controller for its compiled graphs, and join that to Dynamo."""

import functools

import torch
from torch._functorch import config
from torch._guards import CompileContext

from ..session import session as sessions
from ..session.wrapping import listed
from ..units.compiled.controller import Controller
from .calls import is_being_traced
from .dynamo import may_recompile
from .waiting import CompileClock


_SETTINGS = (
    *("activation_memory_report_dir", "activation_memory_report_step"),
    *("activation_memory_slicing", "activation_memory_budget_runtime_estimator"),
)
# The config as it was when the controller was made, for the backward's own thread.
settings: dict[str, object] = {}
# The compiles that the controller has seen, by id. An id that comes back with another
# context shows that ``torch._dynamo.reset()`` was called.
_compile_ids: dict[str, CompileContext | None] = {}


def current() -> Controller | None:
    planner = (session := sessions.current()) and session.planner
    return planner if isinstance(planner, Controller) else None


def _purpose() -> str:
    if (controller := current()) is None or controller.plans.current is None:
        return "with the first plans, on which it measures two steps"
    return "with the faster plans that fit" if controller.has_limit else ""


clock = CompileClock(_purpose)


def _before_guards() -> None:
    if (controller := current()) is not None and not is_being_traced():
        controller.before_guards(may_recompile())


def controller_for(device: torch.device) -> Controller | None:
    """The session's controller; None if the step trains on another device."""
    session = sessions.current()
    if session is None or (pager := session.pagers.training_on(device)) is None:
        return None
    context, name = CompileContext.try_get(), str(CompileContext.current_trace_id())
    was_reset = _compile_ids.setdefault(name, context) is not context
    if (known := current()) and not was_reset and known.pager in session.pagers:
        return known if known.pager is pager else None
    _compile_ids.clear()
    _compile_ids[name] = context
    settings.update({name: getattr(config, name) for name in _SETTINGS})
    report = functools.partial(session.report, pager)
    session.set_planner(
        controller := Controller(pager, session.end_step_if_due, report)
    )
    if _before_guards not in (hooks := torch._dynamo.eval_frame.before_guards_hooks):
        session.undo.enter_context(listed(hooks, _before_guards))
    return controller
