"""Read ``step_memory_limit`` and ``step_memory_reserve``."""

import numbers

import torch

from ..peak_limit import parse_size


# What a caching allocator commonly loses to fragmentation. A CPU has none, but blocks
# that a kernel's worker threads allocate are not seen there.
_ACCELERATOR_RESERVE, _CPU_RESERVE = 0.05, 0.01


def read_step_limit(value: object, device: torch.device) -> int | None:
    if value is None:
        return None
    limit = parse_size(value, "step_memory_limit", allow_share=True)
    if isinstance(limit, int):
        return limit
    if device.type == "cpu":
        raise RuntimeError(
            f"step_memory_limit = {value!r} is a share of an accelerator, but this "
            "graph runs on the CPU. Give a size, such as '6GiB'."
        )
    return int(
        limit
        * torch.get_device_module(device).get_device_properties(device).total_memory
    )


def read_step_reserve(value: object, device: torch.device) -> float:
    if value is None:
        return _CPU_RESERVE if device.type == "cpu" else _ACCELERATOR_RESERVE
    if isinstance(value, numbers.Real) and 0 <= float(value) < 1:
        return float(value)
    raise RuntimeError(
        "torch._functorch.config.step_memory_reserve must be None, or a share of the "
        f"limit from 0 to under 1, such as 0.05; got {value!r}."
    )
