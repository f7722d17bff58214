"""Read a limit as people type it, and write sizes that read back as one."""

import math
import numbers
import re
from fractions import Fraction


_UNITS = {
    "b": 1,
    **{f"{prefix}b": 1000 ** (i + 1) for i, prefix in enumerate("kmgt")},
    **{f"{prefix}ib": 1024 ** (i + 1) for i, prefix in enumerate("kmgt")},
}
# Below this, a number with no unit was more likely meant as gigabytes than as bytes.
_SMALLEST_BARE_NUMBER = 1024
_SIZE = re.compile(
    r"((?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:e\+?\d{1,2})?)\s*([a-z]*|%)"
)


def parse_size(value: object, name: str, allow_share: bool = False) -> int | Fraction:
    """Bytes, or a share such as "90%". Raises RuntimeError on what needs a guess."""
    size: float | Fraction | None = None
    hint = ""
    if isinstance(value, str):
        if match := _SIZE.fullmatch(value.strip().lower()):
            number, unit = match[1], match[2] or "b"
            if unit in _UNITS:
                size = Fraction(number) * _UNITS[unit]
            elif unit in tuple("kmgt"):
                prefix = number + unit.upper()
                hint = f" That could mean {prefix}B or {prefix}iB."
            elif unit == "%" and allow_share and 0 < Fraction(number) <= 100:
                return Fraction(number) / 100
            if size is not None and not match[2] and size < _SMALLEST_BARE_NUMBER:
                size, hint = None, " It has no unit."
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = value if isinstance(value, int) else float(value)
        if 0 < size <= 1 and not allow_share:
            size = None
            hint = " For a share of the peak, set activation_memory_budget instead."
        elif 0 < size < _SMALLEST_BARE_NUMBER:
            size, hint = None, " It has no unit."
    if size is None or not 1 <= size < math.inf:
        share = ", a share of the accelerator such as '90%', 'auto' or 'lowest'"
        share *= allow_share
        raise RuntimeError(
            f"{name} must be a positive number of bytes such as 6e9, or a size with "
            "one of the units B, KB, MB, GB, TB (powers of 1000) or KiB, MiB, GiB, TiB "
            f"(powers of 1024), such as '6GiB' or '6 gb'{share}; got {value!r}.{hint}"
        )
    return math.floor(size)


def parse_peak_limit(value: object) -> int | None:
    name = "torch._functorch.config.activation_memory_peak_limit"
    return None if value is None else int(parse_size(value, name))


def parse_step_limit(value: object, name: str) -> int | Fraction | str:
    """Bytes, a share of the device, "auto" or "lowest"."""
    if isinstance(value, str) and (word := value.strip().lower()) in ("auto", "lowest"):
        return word
    return parse_size(value, name, allow_share=True)


def parse_slowdown(value: object, name: str) -> float:
    """How many times as long a step may take: a number, or text such as "1.5x"."""
    text = (
        str(value)
        .strip()
        .lower()
        .removesuffix("x")
        .removesuffix("\N{MULTIPLICATION SIGN}")
    )
    match = _SIZE.fullmatch(text.strip())
    if match is None or match[2] or float(match[1]) < 1:
        raise RuntimeError(
            f"{name} must be how many times as long a step may take: a number from 1 "
            f"up, such as 1.5 for 50% slower; got {value!r}."
        )
    return float(match[1])


def format_peak_limit(size: int) -> str:
    """Three or four digits, rounded up: as a limit, the text still admits ``size``."""
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        scale = _UNITS[unit.lower()]
        if size >= scale:
            digits = max(3 - len(str(size // scale)), 0)
            return f"{-(-size * 10**digits // scale) / 10**digits:.{digits}f}{unit}"
    return f"{size}B"


class PeakLimitError(RuntimeError):
    """No plan that was found fits. ``limit`` and ``lowest`` are in bytes."""

    def __init__(self, limit: int, lowest: int, details: str = "") -> None:
        super().__init__(limit, lowest, details)
        self.limit, self.lowest, self.details = limit, lowest, details

    def __str__(self) -> str:
        limit, lowest = format_peak_limit(self.limit), format_peak_limit(self.lowest)
        return (
            f"activation_memory_peak_limit is {limit} ({self.limit} bytes), but the "
            f"lowest peak that the planner can reach for this graph is {lowest} "
            f"({self.lowest} bytes), gradients included. Set the limit to '{lowest}' "
            f"or more, or shrink the batch.{self.details}"
        )
