"""The settings of the step limit, and the limit that they come to on a device."""

import logging
import math
import numbers
from fractions import Fraction
from typing import NamedTuple

import torch
from torch._functorch import config

from ..peak_limit import format_peak_limit, parse_step_limit
from . import allocator


log = logging.getLogger(__name__)

# What an allocator with expandable segments commonly loses to rounding. A CPU loses
# nothing, but blocks that a kernel's worker threads allocate are not seen there.
_ACCELERATOR_RESERVE, _CPU_RESERVE = 0.05, 0.01
# Without expandable segments, at least this share of the device is lost to gaps.
_FRAGMENTATION = 0.2
# Until a step is measured, loose tensors get this share of the free room.
FIRST_EAGER_SHARE = 0.1
# Until there is a plan, a step is allowed this much more than the one before it took,
# for what a script keeps from one step to the next.
UNMEASURED_SHARE = 0.02
_NAMES = (
    *("step_memory_limit", "step_memory_reserve", "step_memory_offload"),
    *("activation_memory_report_dir", "activation_memory_report_step"),
    *("activation_memory_slicing", "activation_memory_budget_runtime_estimator"),
)


def read_step_settings() -> dict[str, object]:
    """All that a compile for the step reads. Another thread does not see them."""
    settings = {name: getattr(config, name) for name in _NAMES}
    if not isinstance(offload := settings["step_memory_offload"], bool):
        raise RuntimeError(
            "torch._functorch.config.step_memory_offload must be True or False, got "
            f"{offload!r}."
        )
    return settings


def read_step_reserve(value: object, device: torch.device) -> float:
    if value is None:
        return _CPU_RESERVE if device.type == "cpu" else _ACCELERATOR_RESERVE
    if isinstance(value, numbers.Real) and 0 <= float(value) < 1:
        return float(value)
    raise RuntimeError(
        "torch._functorch.config.step_memory_reserve must be None, or a share of the "
        f"limit from 0 to under 1, such as 0.05; got {value!r}."
    )


class Limit(NamedTuple):
    # With no limit, this is more than any device has.
    size: int
    target: int
    reserve: float
    # Whether the user asked for the lowest plans, and not for the fastest that fit.
    wants_lowest: bool = False
    is_set: bool = True
    # Whether fragmentation, and not the reserve, sets the target.
    fragments: bool = False

    def needed_for(self, peak: float) -> int:
        """The limit at which a new run could take ``peak``."""
        return math.ceil(
            peak / (1 - (2 * _FRAGMENTATION if self.fragments else self.reserve))
        )


class LimitReader:
    """What the device has free changes, so the limit is worked out for each plan."""

    def __init__(self, value: object, reserve: object, device: torch.device) -> None:
        self._asked = (
            None if value is None else parse_step_limit(value, "step_memory_limit")
        )
        self._device = device
        self._reserve = read_step_reserve(reserve, device)
        self._is_reserve_given, self._lowered_to = reserve is not None, 0
        if device.type == "cpu" and isinstance(self._asked, Fraction):
            raise RuntimeError(
                f"step_memory_limit = {value!r} is a share of an accelerator, but this "
                "graph runs on the CPU. Give a size, such as '6GiB', or 'auto'."
            )
        is_pooled = value is not None and device.type != "cpu"
        self._fragments = is_pooled and not allocator.expand_segments(device)

    def read(self, level: int, cached: int = 0) -> Limit:
        """``cached`` is the most that the allocator has reserved beyond its tensors."""
        asked, device = self._asked, self._device
        if asked is None:
            return Limit(2**62, 0, self._reserve, is_set=False)
        # A CPU can swap, and its page cache comes and goes, so a size is not lowered.
        is_sized = device.type == "cpu" and isinstance(asked, int)
        memory = None if is_sized else allocator.memory_of(device, level)
        if isinstance(asked, int):
            size = asked
        elif memory is None:
            raise RuntimeError(
                f"step_memory_limit cannot tell how much memory is free on {device}. "
                "Give a size, such as '6GiB'."
            )
        else:
            size = (
                memory.capacity if isinstance(asked, str) else int(asked * memory.total)
            )
        if memory is not None and size > memory.capacity:
            if abs(memory.capacity - self._lowered_to) > self._reserve * size:
                log.warning(
                    "step_memory_limit is lowered from %s to %s, which is all that "
                    "this process can hold on %s.",
                    *(*map(format_peak_limit, (size, memory.capacity)), device),
                )
            size = self._lowered_to = memory.capacity
        target, reserve = int(size * (1 - self._reserve)), self._reserve
        if memory is not None and self._fragments and not self._is_reserve_given:
            lost = min(
                max(cached / memory.capacity, _FRAGMENTATION), 2 * _FRAGMENTATION
            )
            if (usable := int(memory.capacity * (1 - lost))) < target:
                target, reserve = usable, 1 - usable / size
        return Limit(
            size, target, reserve, asked == "lowest", True, reserve > self._reserve
        )
