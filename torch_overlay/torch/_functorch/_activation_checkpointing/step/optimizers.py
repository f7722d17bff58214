"""What an optimizer will allocate, for a step that runs out of room before it does."""

from typing import NamedTuple

import torch

from .census import bytes_of


class OptimizerNeeds(NamedTuple):
    state: int
    temporaries: int
    # False for an optimizer that is only assumed to be like Adam.
    is_certain: bool


def needs_of(
    optimizer: torch.optim.Optimizer, device: torch.device, only_with_grad: bool
) -> OptimizerNeeds:
    """Beyond the state that it has already."""
    state = temporaries = 0
    is_sgd = type(optimizer) is torch.optim.SGD
    for group in getattr(optimizer, "param_groups", ()):
        params = [p for p in group["params"] if p.requires_grad]
        params = [p for p in params if p.grad is not None or not only_with_grad]
        copies = bool(group["momentum"]) if is_sgd else 2 + bool(group.get("amsgrad"))
        state += copies * bytes_of(
            (p for p in params if not optimizer.state.get(p)), device.type
        )
        if is_sgd or group.get("fused"):
            continue
        is_foreach = group.get("foreach") or (
            group.get("foreach") is None and device.type != "cpu"
        )
        sizes = [bytes_of([p], device.type) for p in params]
        temporaries = max(
            temporaries, sum(sizes) if is_foreach else 2 * max(sizes, default=0)
        )
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    return OptimizerNeeds(state, temporaries, is_sgd or is_adam)
