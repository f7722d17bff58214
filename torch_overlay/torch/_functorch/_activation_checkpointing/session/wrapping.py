"""Change one of PyTorch's objects for as long as a context lasts."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from ..memory.mode import hidden_from_dynamo


_MISSING = object()
Change = contextlib.AbstractContextManager[None]


@contextlib.contextmanager
def listed(items: list[Any], item: object) -> Iterator[None]:
    items.append(item)
    try:
        yield
    finally:
        items.remove(item)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name) is value:  # or else a library has wrapped ours
            delattr(owner, name) if own is _MISSING else setattr(owner, name, own)


def calling(wrapper: Callable[..., Any], original: Any) -> Callable[..., Any]:
    @functools.wraps(original)
    @hidden_from_dynamo
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return call


def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Change:
    """``wrapper`` is called with the original function, and then with its arguments."""
    call = calling(wrapper, getattr(owner, name))
    is_static = name in ("__new__", "_make_subclass")
    return replaced(owner, name, staticmethod(call) if is_static else call)


class _Property(property):
    """Has a ``__name__``, which a ``__torch_function__`` may read to identify it."""

    __name__ = ""


def wrapped_setter(owner: type, name: str, wrapper: Callable[..., Any]) -> Change:
    """Like ``wrapped``, for assignments to a property."""
    original = getattr(owner, name)
    changed = _Property(original.__get__, calling(wrapper, original.__set__))
    changed.__name__ = name
    return replaced(owner, name, changed)
