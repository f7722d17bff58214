"""Mark each line of the script's own code, to find the one that allocates the most.

This slows a step down, so it is used only for one that is about to be refused.
"""

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from .calls import is_being_traced


_MOST_LINES = 50_000
_SKIPPED = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.__file__) + os.sep,
    "<",
)


def _is_the_users(file: str) -> bool:
    is_library = "site-packages" in file and not file.startswith(_SKIPPED[0])
    return is_library or not file.startswith(_SKIPPED)


def trace_lines(on_line: Callable[[str], None]) -> Callable[[], None]:
    """Returns the function that stops it. It does nothing under a debugger."""
    if sys.gettrace() is not None:
        return lambda: None
    left = _MOST_LINES

    @torch._dynamo.disable
    def trace(frame: FrameType, event: str, _: object) -> Any:
        nonlocal left
        if not left or is_being_traced() or not _is_the_users(frame.f_code.co_filename):
            return None
        if event == "line":
            left -= 1
            code = frame.f_code
            on_line(f"{code.co_filename}:{frame.f_lineno}, in {code.co_name}")
        return trace

    frame: FrameType | None = sys._getframe()
    while frame is not None:  # those that are running already
        frame.f_trace, frame = trace, frame.f_back
    sys.settrace(trace)
    return lambda: sys.settrace(None)
