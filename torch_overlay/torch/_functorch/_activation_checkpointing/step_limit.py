"""What a training script may import for ``step_memory_limit``."""

from .memory.errors import StepLimitError
from .session.session import end_step


__all__ = ["end_step", "StepLimitError"]
