"""What a training script may import for ``step_memory_limit``."""

from .hooks.step import end_step
from .step.planning import StepLimitError


__all__ = ["end_step", "StepLimitError"]
