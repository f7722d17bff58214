"""Save a random generator's state, so that an op can draw the same numbers again."""

import threading
from collections.abc import Iterable
from typing import Any

import torch


# Each random op runs under this lock, so that whoever holds it can set a generator back
# without another thread drawing from that meanwhile.
draws = threading.RLock()


class GeneratorState:
    """The state of the generator among ``arguments``, or else of the device's own."""

    def __init__(self, device: torch.device, arguments: Iterable[Any]) -> None:
        default = torch.default_generator if device.type == "cpu" else None
        given = (value for value in arguments if isinstance(value, torch.Generator))
        self._device, self._generator = device, next(given, default)
        if self._generator is None:
            self._state = torch.get_device_module(device).get_rng_state(device)
        else:  # unlike ``get_state``, a clone takes no room in a CPU's tensors
            self._state = self._generator.clone_state()

    def current(self) -> "GeneratorState":
        return GeneratorState(self._device, [self._generator])

    def restore(self) -> None:
        if self._generator is None:
            backend = torch.get_device_module(self._device)
            backend.set_rng_state(self._state, self._device)
        else:
            self._generator.set_state(self._state.get_state())
