"""The error that refuses a step limit."""

import torch

from ..peak_limit import format_peak_limit, PeakLimitError


# The batch-size searches of accelerate and Lightning try again with a smaller batch
# only if an error has one argument, and that has an allocator's own words in it.
_ALLOCATORS_WORDS = (
    "\nThis stands for: CUDA out of memory. DefaultCPUAllocator: can't allocate memory"
)


class StepLimitError(PeakLimitError, torch.OutOfMemoryError):
    """No plans that were found fit ``step_memory_limit``."""

    def __init__(self, limit: int, lowest: int, details: str = "") -> None:
        super().__init__(limit, lowest, details)
        self.args = (f"{self}{_ALLOCATORS_WORDS}",)

    def __reduce__(self) -> tuple[type, tuple[int, int, str]]:
        return type(self), (self.limit, self.lowest, self.details)

    def __str__(self) -> str:
        limit, lowest = format_peak_limit(self.limit), format_peak_limit(self.lowest)
        return (
            f"step_memory_limit is {limit} ({self.limit} bytes), but the lowest limit "
            f"that this step can meet is {lowest} ({self.lowest} bytes). Set the limit "
            f"to '{lowest}' or more, or make the step smaller.{self.details}"
        )


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error)
