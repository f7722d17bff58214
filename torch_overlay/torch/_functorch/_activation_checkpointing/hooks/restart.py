"""Hand a job's settled plan, and the sizes that were found to vary, to its next run."""

import dataclasses
import functools
import os
import stat
import tempfile
from typing import Any, NamedTuple

import torch
from torch._functorch import config

from ..units.compiled.controller import Controller
from ..units.compiled.job import JobFile
from ..units.compiled.plans import SettledPlan
from ..warn import warn_once


# A frame's file, line and name, with the name of one of its inputs.
_Input = tuple[str, int, str, str]
_SETTINGS = (
    *("step_memory_limit", "step_memory_reserve", "step_memory_offload"),
    *("activation_memory_report_dir", "activation_memory_report_step"),
    *("activation_memory_slicing", "activation_memory_budget_runtime_estimator"),
)


class _StoredRun(NamedTuple):
    plan: SettledPlan
    retains_graphs: bool
    # For each input that varies, those of its dimensions. A number has none.
    varying: dict[_Input, list[int]]


def read_step_settings() -> dict[str, object]:
    """All that a compile for the step reads. Another thread does not see them."""
    return {name: getattr(config, name) for name in _SETTINGS}


@functools.cache
def _leave_an_unsafe_cache() -> object:
    """Its files are pickles and code, and its default place is one that anyone can
    make.

    Returns what has to stay alive.
    """
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    if os.name != "posix" or (folder := cache_dir()) != default_cache_dir():
        return None
    found = os.stat(folder)
    if found.st_uid == os.getuid() and not found.st_mode & stat.S_IWOTH:
        return None
    warn_once(
        f"Other users can write to {folder}, so this run caches its compiles in a "
        "temporary folder. Set TORCHINDUCTOR_CACHE_DIR to one of your own."
    )
    own = tempfile.TemporaryDirectory(prefix="torchinductor-")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = own.name
    return own


def caches_are_on() -> bool:
    """A report describes what the planner did, so it has to run."""
    _leave_an_unsafe_cache()
    return (
        config.enable_autograd_cache
        and not torch.compiler.config.force_disable_caches
        and config.activation_memory_report_dir is None
    )


def _input(code: Any, name: str) -> _Input:
    return code.filename, code.firstlineno, code.name, name


def _varying() -> dict[_Input, list[int]]:
    from torch._dynamo.pgo import auto_dynamic, get_code_state

    found = {}
    for code, state in list(get_code_state().items()):
        for name, entry in list(state.automatic_dynamic.items()):
            sizes = entry.size if isinstance(entry.size, tuple) else ()
            dims = [dim for dim, size in enumerate(sizes) if size is auto_dynamic]
            if dims or entry.size is entry.scalar is auto_dynamic:
                found[_input(code, name)] = dims
    return found


class Restart:
    def __init__(self) -> None:
        self._settings = read_step_settings()
        # With moves off a stale plan could end the run, so each run makes its own.
        is_kept = caches_are_on() and config.step_memory_offload
        self._file = JobFile(self._settings) if is_kept else None
        self.earlier: _StoredRun | None = self._file.read() if self._file else None
        self._devices: set[torch.device] = set()

    def hand_to(self, controller: Controller) -> None:
        """A later controller of the same device is for another part of the script."""
        device, earlier = controller.pager.device, self.earlier
        if read_step_settings() != self._settings or device in self._devices:
            return
        self._devices.add(device)
        controller.plans.listeners.append(functools.partial(self._keep, controller))
        if earlier is not None and earlier.plan.device == device:
            controller.plans.inherit(earlier.plan)
            controller.retains_graphs = earlier.retains_graphs
            graphs = earlier.plan.graphs.values()
            controller.accumulates = any(graph.hands_over for graph in graphs)

    def _keep(self, controller: Controller) -> None:
        if self._file is not None and (plan := controller.plans.settled()) is not None:
            self._file.write(_StoredRun(plan, controller.retains_graphs, _varying()))


@functools.cache
def this_restart() -> Restart:
    """It is for the first limit that the process sets."""
    return Restart()


def with_varying_sizes(code: Any, name: str, entry: Any) -> Any:
    """Dynamo's note of an input, with what varied in the run before marked as dynamic.

    The settled plan is for those graphs. Dynamo would first compile static ones. Its
    own profile is not used: that also makes a size dynamic which the user has edited.
    """
    from torch._dynamo.pgo import auto_dynamic

    earlier = this_restart().earlier
    if earlier is None or (dims := earlier.varying.get(_input(code, name))) is None:
        return entry
    if not isinstance(entry.size, tuple):
        return entry if dims else dataclasses.replace(entry, scalar=auto_dynamic)
    sizes = (auto_dynamic if d in dims else size for d, size in enumerate(entry.size))
    return dataclasses.replace(entry, size=tuple(sizes))
