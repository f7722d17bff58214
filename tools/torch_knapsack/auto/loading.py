"""Let a run load its own checkpoint, whose optimizer state may not fit the device.

``torch.load(map_location=device)`` puts every tensor there. Those for which there is no
room stay on the host, where ``load_state_dict`` takes them just as well.
"""

import functools

import torch

from .process import say


# This share of the device stays free, for what the script does before its first step.
_FREE_SHARE = 0.1


def _if_no_room(storage: torch.UntypedStorage, location: str) -> object:
    """None leaves the storage to PyTorch."""
    accelerator = torch.accelerator.current_accelerator(check_available=False)
    if accelerator is None or location.partition(":")[0] != accelerator.type:
        return None
    from torch._functorch._activation_checkpointing.step.allocator import memory_of

    device = torch.device(location)
    if (memory := memory_of(device, 0)) is None:
        return None
    level = torch.get_device_module(device).memory_allocated(device.index)
    if level + storage.nbytes() <= (1 - _FREE_SHARE) * memory.capacity:
        return None
    say(f"torch.load leaves some tensors on the CPU, since {location} has no room.")
    return storage


@functools.cache
def install() -> None:
    # PyTorch's own devices have priorities of 10 and up.
    torch.serialization.register_package(9, lambda storage: None, _if_no_room)  # type: ignore[arg-type]
