"""Replace the tensors in a call's arguments or results, and keep all else the same.

``pytree`` would rebuild lists and dicts, and the script may still hold the old ones.
"""

from collections.abc import Callable
from typing import Any


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Tuples are rebuilt. Anything else is a leaf."""
    if type(value) is tuple:
        return tuple(mapped(function, item) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(mapped(function, item) for item in value)
    return function(value)


def leaves(value: Any) -> list[Any]:
    """What ``mapped`` would call its function on."""
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    mapped(note, value)
    return found
