"""The one object that owns the step limit's pagers, mode and hooks."""

import atexit
import contextlib
import functools
import inspect
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import nn, optim
from torch._functorch import config
from torch.optim import optimizer as optimizer_module
from torch.utils.weak import WeakIdKeyDictionary

from ..graphs.autograd_nodes import in_backward
from ..memory.addresses import leases
from ..memory.autocast import noting_autocast
from ..memory.errors import HostFullError, StepLimitError
from ..memory.generators import draws
from ..memory.host import MappedFiles
from ..memory.ledger import existing
from ..memory.mode import (
    compiled_frames_callback,
    CPU,
    hidden_from_dynamo,
    Pagers,
    PagingMode,
)
from ..memory.modules import parameters_of
from ..memory.pager import Pager
from ..memory.pages import Kind, phase
from ..units.optimizers import kind_of, local
from ..units.streaming.switch import Guides
from ..units.tape.saved import register_hooks
from ..units.tape.taping import Taping
from ..units.updates import coming_update, run_update, Update
from .extensions import watch_extensions
from .inductor import watch_inductor
from .pace import Pace
from .settings import read_settings, StepSettings
from .unseen import Unseen
from .wrapping import listed, wrapped


log = logging.getLogger(__name__)

# Where no step ends, paging's cost is looked at after this many calls of a model.
_CALLS_OF_A_STRETCH = 32
# The second step shows what a run needs, and by the fourth its copies are hidden.
_REPORTED_STEPS = 2, 4
# With our wrappers, a call of a module takes up to this many times the Python frames.
_MORE_FRAMES = 4


class SessionPlanner(Protocol):
    """What makes a step faster than paging would, on one device."""

    pager: Pager

    def is_waiting(self, gives_up: bool) -> bool:
        """Whether a forward still awaits its backward, so that the step is not over."""

    def updating(
        self, update: Update | None
    ) -> contextlib.AbstractContextManager[None]:
        """An optimizer steps inside this."""

    def end_step(self) -> tuple[int, float | None, int]:
        """Returns the first, third and fourth argument of ``Pace.end_step``."""

    def has_measured(self, pager: Pager) -> bool:
        """Whether there is a step to report on."""

    def close(self) -> None: ...


@contextlib.contextmanager
def _making(kind: Kind) -> Iterator[None]:
    before, phase.kind = phase.kind, kind
    try:
        with leases.call():
            yield
    finally:
        phase.kind = before


class _Closure:
    """Stands in for an optimizer's closure, whose tensors are not optimizer state."""

    def __init__(self, closure: Callable[..., Any]) -> None:
        self.__wrapped__ = closure

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with _making(Kind.OTHER):
            return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("__wrapped__"), name)


class Session:
    """All that the limit does to a process, from its being set to its removal.

    A step ends when the first optimizer steps, and no forward awaits its backward.
    """

    def __init__(self, settings: StepSettings) -> None:
        self.settings, self.pagers = settings, Pagers(settings.policy)
        self.mode = PagingMode(self.pagers)
        self.planner: SessionPlanner | None = None
        self._paces: weakref.WeakKeyDictionary[Pager, Pace] = (
            weakref.WeakKeyDictionary()
        )
        self._optimizers: weakref.WeakSet[optim.Optimizer] = weakref.WeakSet()
        self._models = WeakIdKeyDictionary()
        # The optimizers that have stepped since the step began, and the one whose step
        # ends it.
        self._stepped: weakref.WeakSet[optim.Optimizer] = weakref.WeakSet()
        self._leader: Callable[[], optim.Optimizer | None] = lambda: None
        self._is_step_due = self._has_trained = self._has_reported = False
        # The calls of outermost modules in this stretch.
        self._calls = 0
        self.on_model_call: list[Callable[[Pager], None]] = []
        # These are called with the pager, and with whether the stretch was a step.
        self.on_stretch_end: list[Callable[[Pager, bool], None]] = []
        # Whoever adds a hook for the step limit also adds here what removes it.
        self.undo = undo = contextlib.ExitStack()
        Unseen(self.pagers, self.mode).install(undo)
        watch_inductor(self.pagers, undo)
        watch_extensions(undo)
        undo.enter_context(noting_autocast(hidden_from_dynamo))
        undo.enter_context(listed(nn.modules.module._call_wrappers, self._call_module))
        taping, guides = Taping(self.pagers), Guides()
        undo.enter_context(listed(nn.modules.module._call_wrappers, taping.call))
        saved_tensor = torch._C._autograd.SavedTensor
        undo.enter_context(wrapped(saved_tensor, "register_hooks", register_hooks))
        self.on_model_call.append(guides.switch)
        self.on_stretch_end.append(guides.end_stretch)
        undo.enter_context(listed(optimizer_module._step_wrappers, self._run_step))
        undo.enter_context(self.mode.in_this_thread())
        undo.callback(sys.setrecursionlimit, sys.getrecursionlimit())
        sys.setrecursionlimit(min(_MORE_FRAMES * sys.getrecursionlimit(), 2**31 - 1))
        atexit.register(self._at_exit)
        undo.callback(atexit.unregister, self._at_exit)

    def close(self) -> None:
        """Remove every hook, and bring back what the device has room for."""
        self.set_planner(None)
        for pager in self.pagers:
            pager.close()
        self.mode.pagers = None
        self.undo.close()

    def follow(self, settings: StepSettings) -> None:
        if settings.policy != self.settings.policy:
            self.set_planner(None)
            self.pagers.follow(settings.policy)
            self._paces.clear()
        self.settings = settings

    def set_planner(self, planner: SessionPlanner | None) -> None:
        if self.planner is not None:
            self.planner.close()
        self.planner = planner

    def pace_of(self, pager: Pager) -> Pace:
        if pager not in self._paces:
            self._paces[pager] = Pace(pager)
        return self._paces[pager]

    def _is_capturing(self) -> bool:
        """Whether a CUDA graph is being captured. Nothing may then be awaited."""
        return any(pager.link.note_stream() for pager in self.pagers)

    # Modules

    def _before_model(self, module: nn.Module) -> None:
        """Runs before each call of an outermost module, outside any backward."""
        if self._is_capturing():
            return
        self.end_step_if_due()
        if not self._has_trained and torch.is_grad_enabled():
            trained = (p for p in parameters_of(module) if p.requires_grad)
            if (parameter := next(trained, None)) is not None:
                self._has_trained = True
                self.pagers.training_on(parameter.device)
        self._calls += not torch.is_grad_enabled()
        is_new, self._models[module] = module not in self._models, True
        for pager in self.pagers:
            with pager.lock:  # most ops get only a view of a parameter
                for page in pager.pages_of(parameters_of(module)) if is_new else ():
                    pager.ledger.change(page, kind=Kind.PARAMETERS)
            pace = self.pace_of(pager)
            _renew_files(pager)
            if self._calls > _CALLS_OF_A_STRETCH:
                if pace.needs_moves() and not existing(optim.Optimizer):
                    error = pace.refusal_of_moves()
                    pace.forget()
                    raise error
                pace.end_stretch("the model")
                for tell in self.on_stretch_end:
                    tell(pager, False)
            for prepare in self.on_model_call:
                prepare(pager)
        self._calls %= _CALLS_OF_A_STRETCH + 1

    @functools.partial(hidden_from_dynamo, with_callees=False)
    def _call_module(
        self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any
    ) -> Any:
        if not (phase.kind is Kind.ACTIVATIONS or in_backward()):
            self._before_model(module)
        with _making(Kind.ACTIVATIONS):
            return call(module, args, kwargs)

    # Optimizers

    def _meet(self, optimizer: optim.Optimizer, pager: Pager) -> None:
        """Note a new optimizer, and label the state that it may have loaded."""
        self._optimizers.add(optimizer)
        states = (s for s in optimizer.state.values() if isinstance(s, dict))
        with pager.lock:
            for page in pager.pages_of(local(v) for s in states for v in s.values()):
                pager.ledger.change(page, kind=Kind.OPTIMIZER_STATE)
        if not self._stepped and not in_backward():
            self.pace_of(pager).start_again()

    def _update(self, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        optimizer, closures = args[0], [*args[1:], *kwargs.values()]
        params = (p for group in optimizer.param_groups for p in group["params"])
        device = next((p.device for p in params if p.requires_grad), None)
        if (pager := device and self.pagers.training_on(device)) is None:
            return step(*args, **kwargs)
        if optimizer not in self._optimizers:
            self._meet(optimizer, pager)
        # A step that the script compiles stays whole, so that it keeps its bits.
        is_known = kind_of(optimizer) and compiled_frames_callback() is None
        if not (is_known and len(closures) < 2 and set(kwargs) <= {"closure"}):
            if callable(closure := kwargs.get("closure")):
                kwargs = {**kwargs, "closure": _Closure(closure)}
            elif len(args) == 2 and inspect.isroutine(args[1]):
                args = optimizer, _Closure(args[1])
            with _making(Kind.OPTIMIZER_STATE):
                return step(*args, **kwargs)
        # What the step needs is known only once its closure has made the gradients.
        loss = None
        if closures and closures[0] is not None:
            with torch.enable_grad():
                loss = closures[0]()
        update, planner = coming_update(optimizer, pager), self.planner
        with (
            planner.updating(update) if planner else contextlib.nullcontext(),
            _making(Kind.OPTIMIZER_STATE),
        ):
            if update is None:
                step(optimizer)
            else:
                run_update(optimizer, step, pager, update)
        return loss

    @functools.partial(hidden_from_dynamo, with_callees=False)
    def _run_step(self, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Wraps each optimizer's own ``step``, inside that optimizer's hooks."""
        optimizer, is_inner = args[0], phase.kind is Kind.OPTIMIZER_STATE
        result = self._update(step, args, kwargs)
        if not is_inner:
            if self._leader() is None or optimizer in self._stepped:
                self._leader = weakref.ref(optimizer)
            self._stepped.add(optimizer)
            if optimizer is self._leader():
                self.end_step()
        return result

    # Steps

    def end_step(self) -> None:
        was_due, self._is_step_due = self._is_step_due, True
        self.end_step_if_due(gives_up=was_due)

    def end_step_if_due(self, gives_up: bool = False) -> None:
        """End a step that is due. Unless it ``gives_up``, it awaits any backward."""
        planner = self.planner
        if not self._is_step_due or in_backward() or self._is_capturing():
            return
        if planner is not None and planner.is_waiting(gives_up):
            return
        self._is_step_due, self._calls = False, 0
        self._stepped.clear()
        for pager in self.pagers:
            _renew_files(pager)
            pace = self.pace_of(pager)
            pace.level = level = pager.take_level()
            if planner is not None and planner.pager is pager:
                demand, recomputing, spare = planner.end_step()
            else:
                demand, recomputing, spare = pager.take_demand(), 1.0, 0
            if pager.dropper is not None:
                with pager.lock:
                    is_reported = config.activation_memory_report_dir is not None
                    pace.note_recomputing(pager.dropper.end_step(is_reported))
            pace.upkeep.end_step(pager, pace.steps + 1, level)
            try:
                pace.end_step(demand, self.settings.max_slowdown, recomputing, spare)
            except StepLimitError:
                self.report(pager)
                pace.forget()
                self.set_planner(None)  # its plans are for the refused batch size
                raise
            finally:
                for tell in self.on_stretch_end:
                    tell(pager, True)
            if pace.steps in _REPORTED_STEPS and planner is None:
                self.report(pager)

    def report(self, pager: Pager) -> None:
        """Write the step's report, if ``activation_memory_report_dir`` asks for one."""
        if config.activation_memory_report_dir is not None:
            from ..report.step_report import write_step_report

            pace, self._has_reported = self.pace_of(pager), True
            level = pace.level or pager.take_level()
            facts = pace.steps, level, pace.slowdown, pace.recomputed
            write_step_report(pager, self.planner, *facts)

    def _at_exit(self) -> None:
        # The script may have died of an error that leaves the device unusable.
        with contextlib.suppress(RuntimeError):
            for pager in self.pagers:
                has_step = self.planner is not None and self.planner.has_measured(pager)
                if not self._has_reported and (self._has_trained or has_step):
                    self.report(pager)
                pager.set_guide(None)  # which awaits the copies that are in flight
                pager.take_level()
                if (pace := self.pace_of(pager)).needs_moves():
                    log.warning("%s", pace.refusal_of_moves())
                else:
                    pace.end_run()
            self.set_planner(None)
        # Tensors stay where they are. Bringing them back would only take time.
        self.mode.pagers = None
        self.undo.close()

    # Forks

    def before_fork(self) -> None:
        if (pager := self.pagers.by_device.get(CPU)) is not None:
            pager.lock.acquire()
            files: Any = pager.link.host
            files.before_fork()

    def after_fork(self, is_child: bool) -> None:
        if is_child and self.pagers.leave_to_the_parent():
            self.planner, self._planner_of_the_parent = None, self.planner
        if (pager := self.pagers.by_device.get(CPU)) is None:
            return
        if is_child:
            files: Any = pager.link.host
            files.in_child()
            pager.lock, pager.promised = threading.RLock(), 0
        else:
            pager.lock.release()


def _renew_files(pager: Pager) -> None:
    """Give the pages new files after a fork. On a full disk they stay in memory."""
    if isinstance(files := pager.link.host, MappedFiles) and files.has_forked:
        with pager.lock, contextlib.suppress(HostFullError, OSError):
            if not any(page.pins for page in pager.ledger.live() if page.block):
                files.after_fork()


_session: Session | None = None


def current() -> Session | None:
    return _session


@functools.cache
def _watch_forks() -> None:
    """Register the fork handlers. They cannot be removed, so they serve any session."""

    def tell(name: str, *args: bool) -> None:
        if _session is not None:
            getattr(_session, name)(*args)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=functools.partial(tell, "before_fork"),
            after_in_parent=functools.partial(tell, "after_fork", False),
            after_in_child=functools.partial(tell, "after_fork", True),
        )
        os.register_at_fork(after_in_child=draws._at_fork_reinit)  # type: ignore[attr-defined]


def follow_config() -> None:
    """Start, change or close the session, as ``torch._functorch.config`` says."""
    global _session
    # A compile sets the config to a copy of itself, in a thread that may lack it.
    if in_backward() or torch._guards.TracingContext.try_get() is not None:
        return
    is_wanted = config.step_memory_limit is not None
    is_wanted |= config.activation_memory_report_step
    if not is_wanted:
        if (closing := _session) is not None:
            _session = None
            closing.close()
    elif _session is None:
        _watch_forks()
        _session = Session(read_settings())
    else:
        _session.follow(read_settings())


def end_step() -> None:
    """Mark the end of a training step, in a loop with no ``torch.optim`` optimizer.

    Call it after the parameters are updated. Without ``step_memory_limit`` it does
    nothing. It raises ``StepLimitError`` where an optimizer's step would.
    """
    if _session is not None:
        _session.end_step()
