"""The settings of the step limit, checked."""

import numbers
from typing import NamedTuple

from torch._functorch import config

from ..memory.limits import Policy
from ..peak_limit import parse_slowdown, parse_step_limit


_CONFIG = "torch._functorch.config"


class StepSettings(NamedTuple):
    policy: Policy
    max_slowdown: float | None


def _read_reserve(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, numbers.Real) and 0 <= float(value) < 1:
        return float(value)
    raise RuntimeError(
        f"{_CONFIG}.step_memory_reserve must be None, or a share of the limit from 0 "
        f"to under 1, such as 0.05; got {value!r}."
    )


def read_settings() -> StepSettings:
    limit, may_move = config.step_memory_limit, config.step_memory_offload
    if not isinstance(may_move, bool):
        raise RuntimeError(
            f"{_CONFIG}.step_memory_offload must be True or False, got {may_move!r}."
        )
    policy = Policy(
        None if limit is None else parse_step_limit(limit, "step_memory_limit"),
        _read_reserve(config.step_memory_reserve),
        may_move,
    )
    slowdown = config.step_memory_max_slowdown
    if slowdown is not None:
        slowdown = parse_slowdown(slowdown, f"{_CONFIG}.step_memory_max_slowdown")
    return StepSettings(policy, slowdown)
