"""Give the session a controller for its compiled graphs, and join that to Dynamo."""

import weakref

import torch
from torch._functorch import config
from torch._guards import CompileContext

from ..session import session as sessions
from ..session.session import listed, Session
from ..units.compiled.controller import Controller
from ..units.compiled.hand_over import abandon_backward
from .calls import is_being_traced
from .dynamo import allows_recompile, in_compiled_autograd, may_recompile
from .garbage import compile_garbage
from .restart import read_step_settings, this_restart
from .waiting import CompileClock


# The config as it was when the controller was made, for the backward's own thread.
settings: dict[str, object] = {}
# The compiles that the controller has seen, by id. An id that comes back with another
# context shows that ``torch._dynamo.reset()`` was called.
_compile_ids: dict[str, CompileContext | None] = {}
_joined: weakref.WeakSet[Session] = weakref.WeakSet()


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
        compile_garbage.collect()
        controller.before_guards(may_recompile())


def _allows_recompile(cache_size: object, compile_id: object) -> bool:
    graphs = () if (controller := current()) is None else controller.graphs.values()
    return allows_recompile(graphs, cache_size, compile_id)


def _join(session: Session) -> None:
    for hooks, hook in (
        (torch._dynamo.eval_frame.before_guards_hooks, _before_guards),
        (torch._dynamo.cache_size.recompile_hooks, _allows_recompile),
        (torch.autograd.graph._backward_error_hooks, lambda _: abandon_backward()),
    ):
        session.undo.enter_context(listed(hooks, hook))
    session.undo.callback(compile_garbage.collect)
    _joined.add(session)


def controller_for(device: torch.device) -> Controller | None:
    """None for a graph on the CPU, or on a second accelerator, beside the step's."""
    session = sessions.current()
    if session is None or (pager := session.pagers.training_on(device)) is None:
        return None
    context, name = CompileContext.try_get(), str(CompileContext.current_trace_id())
    was_reset = _compile_ids.setdefault(name, context) is not context
    if (known := current()) and not was_reset and known.pager in session.pagers:
        return known if known.pager is pager else None
    _compile_ids.clear()
    _compile_ids[name] = context
    settings.update(read_step_settings())
    session.set_planner(controller := Controller(pager, session.end_step_if_due))
    controller.uses_compiled_autograd = (
        torch._dynamo.config.compiled_autograd or in_compiled_autograd()
    )
    controller.plans.listeners.append(lambda: session.report(pager))
    if controller.has_limit:
        this_restart().hand_to(controller)
    if session not in _joined:
        _join(session)
    compile_garbage.watch()
    return controller


def retains_graphs() -> bool:
    """Whether a backward has kept its graph, in this run or in the one before."""
    if (controller := current()) is not None:
        return controller.retains_graphs
    earlier = config.step_memory_limit is not None and this_restart().earlier
    return bool(earlier and earlier.retains_graphs)
