"""What ``torch.optim.Optimizer`` calls under a step limit, to step and to load."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import optim, Tensor
from torch._functorch import config

from ..graphs.autograd_nodes import in_backward
from ..step.controller import Controller
from ..step.link import moving_frees_memory
from ..step.optimizers import kind_of, size_of, why_indivisible
from ..step.parking import (
    elementwise,
    load_parked,
    note_checkpoint,
    ParkedState,
    watch_saving,
)
from ..step.updates import explaining_a_full_host
from . import step as step_hooks


def _device_of(optimizer: optim.Optimizer) -> torch.device | None:
    params = (p for group in optimizer.param_groups for p in group["params"])
    return next((param.device for param in params if param.requires_grad), None)


@torch._dynamo.disable
def _controller_of(optimizer: optim.Optimizer) -> Controller | None:
    device = _device_of(optimizer)
    watch_saving(optimizer)
    return None if device is None else step_hooks.controller_on(device)


@torch._dynamo.disable
def _steps_in_pieces(
    controller: Controller, optimizer: optim.Optimizer, step: Callable[..., Any]
) -> bool:
    return controller.update(optimizer, step)


@torch._dynamo.disable
def _finish(controller: Controller, optimizer: optim.Optimizer) -> None:
    controller.updates.finish(optimizer)


def _run_step(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    optimizer, *closures = *args, *kwargs.values()
    is_known = kind_of(optimizer) and len(closures) < 2 and set(kwargs) <= {"closure"}
    if not is_known:
        return step(*args, **kwargs)
    # What the step needs is known only once its closure has made the gradients.
    loss = None
    if closures and closures[0] is not None:
        with torch.enable_grad():
            loss = closures[0]()
    if (controller := _controller_of(optimizer)) is None:
        step(optimizer)
        return loss
    try:
        if not _steps_in_pieces(controller, optimizer, step):
            step(optimizer)
    finally:
        _finish(controller, optimizer)
    return loss


def within_the_limit(step: Callable[..., Any]) -> Callable[..., Any]:
    """For an optimizer's ``step``, which runs between its hooks."""
    step_hooks.watch_optimizers()
    return functools.partial(_run_step, step)


def is_in_a_watched_backward() -> bool:
    """The backward's own thread does not see the config that the script has set."""
    return in_backward() and step_hooks.is_watching()


def loading(optimizer: optim.Optimizer, cast: Callable[..., Any]) -> Callable[..., Any]:
    """For ``load_state_dict``, whose ``cast`` converts one parameter's state."""
    device = _device_of(optimizer)
    if (
        device is None
        or config.step_memory_limit is None
        or not (config.step_memory_offload and step_hooks.can_limit(device))
        or why_indivisible(optimizer, device) is not None
        or not moving_frees_memory(device)
    ):
        return cast

    # What stays on the device leaves room for the gradients, and as much again.
    params = (p for group in optimizer.param_groups for p in group["params"])
    room = step_hooks.limit_and_room(device)[1] - 2 * sum(map(size_of, params))

    def load(param: Tensor, saved: Any, **options: Any) -> Any:
        nonlocal room
        note_checkpoint(saved)
        room -= sum(size_of(value) for _, value in elementwise(param, saved))
        with explaining_a_full_host():
            parked = {} if room >= 0 else load_parked(param, saved)
        if not parked:
            return cast(param, saved, **options)
        rest = cast(
            param, {k: v for k, v in saved.items() if k not in parked}, **options
        )
        watch_saving(optimizer)
        return ParkedState({key: (rest | parked)[key] for key in saved}, param.device)

    return load
