"""Replace the tensors in a call's arguments or results, and keep all else the same.

``pytree`` would rebuild lists and dicts, and the script may still hold the old ones.
"""

from collections.abc import Callable
from typing import Any


def mapped(function: Callable[[Any], Any], value: Any, edits: bool = False) -> Any:
    """Tuples are rebuilt. If it ``edits``, lists and dicts are changed in place."""
    if type(value) is tuple:
        return tuple(mapped(function, item, edits) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(mapped(function, item, edits) for item in value)
    if not (edits and isinstance(value, list | dict)):
        return function(value)
    for key, item in list(
        value.items() if isinstance(value, dict) else enumerate(value)
    ):
        if (new := mapped(function, item, edits)) is not item:
            value[key] = new
    return value


def leaves(value: Any, edits: bool = False) -> list[Any]:
    """What ``mapped`` would call its function on."""
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    mapped(note, value, edits)
    return found
