"""Where ``PeakLimitError`` is imported from. The planner itself is in ``peak``."""

from .peak_limit import PeakLimitError


__all__ = ["PeakLimitError"]
