"""The error that refuses a step limit."""

import torch

from ..peak_limit import format_peak_limit, PeakLimitError


# The batch-size searches of accelerate and Lightning try again with a smaller batch
# only if an error has one argument, and that has an allocator's own words in it.
_ALLOCATORS_WORDS = (
    "\nThis stands for: CUDA out of memory. DefaultCPUAllocator: can't allocate memory"
)


class StepLimitError(PeakLimitError, torch.OutOfMemoryError):
    """The run cannot go on within ``step_memory_limit``.

    ``lowest`` is a limit, in bytes, at which the run so far would have moved nothing.
    """

    def __init__(self, limit: int, lowest: int, details: str = "") -> None:
        super().__init__(limit, lowest, details)
        self.args = (f"{self}{_ALLOCATORS_WORDS}",)

    def __reduce__(self) -> tuple[type, tuple[int, int, str]]:
        return type(self), (self.limit, self.lowest, self.details)

    def __str__(self) -> str:
        limit, lowest = format_peak_limit(self.limit), format_peak_limit(self.lowest)
        return (
            f"step_memory_limit is {limit} ({self.limit} bytes), and the lowest limit "
            f"at which nothing has to move is {lowest} ({self.lowest} bytes)."
            f"{self.details}"
        )


class HostFullError(RuntimeError):
    """The host's memory, or a CPU's temporary folder, cannot take another page."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocator has run out. A CPU's raises a plain ``RuntimeError``."""
    is_full = isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    )
    return is_full and not isinstance(error, StepLimitError)
