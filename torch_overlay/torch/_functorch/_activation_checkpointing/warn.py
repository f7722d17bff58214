"""Warn of what the user should know, without ending the run."""

import contextlib
import functools
import logging
from collections.abc import Iterator


log = logging.getLogger(__name__)


@functools.cache
def warn_once(message: str) -> None:
    log.warning("%s", message)


def warnings_so_far() -> int:
    """The calls of ``warn_once``, with those that were repeats."""
    calls = warn_once.cache_info()
    return calls.hits + calls.misses


@contextlib.contextmanager
def logging_failure() -> Iterator[None]:
    """A report must not stop a run that would otherwise train."""
    try:
        yield
    except Exception:
        log.warning("A memory report could not be made", exc_info=True)
