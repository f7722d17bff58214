"""Keep one value in the compile cache for each *job*, from one of its runs to the next.

A job is a script with its options, on one rank. What the script does between its
compiled calls decides the room that they have, and no graph shows that. So a value is
dropped as soon as any module or configuration file of the job has changed.
"""

import contextlib
import hashlib
import logging
import os
import pickle
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


log = logging.getLogger(__name__)

_CONFIGURATION = (".yaml", ".yml", ".toml", ".json", ".gin")
_DIGEST_BYTES = hashlib.sha256().digest_size


def _telling(words: Iterable[str]) -> Iterator[str | bytes]:
    """Paths, and the option to resume, differ between the runs of one job."""
    option = ""
    for word in words:
        name, _, value = word.partition("=") if "=" in word else ("", "", word)
        option = name or (word if word.startswith("-") else option)
        if value.endswith(_CONFIGURATION) and os.path.isfile(value):
            yield hashlib.sha256(Path(value).read_bytes()).digest()
        elif not (os.sep in value or option.lstrip("-").startswith("resume")):
            yield word


def _command() -> list[object] | None:
    """None if the script is not on disk, as in an interactive interpreter."""
    script = getattr(sys.modules["__main__"], "__file__", "")
    if os.path.isfile(script):
        source = Path(script).read_bytes()
    elif sys.argv[0] == "-c":
        source = os.fsencode(sys.orig_argv[-len(sys.argv)])
    else:
        return None
    if job_id := torch.compiler.config.job_id:
        return [source, job_id]
    # The script reads some of its options from the environment.
    variables = sorted(
        f"{name}={value}"
        for name, value in os.environ.items()
        if any(os.fsencode(f"{quote}{name}{quote}") in source for quote in "'\"")
    )
    return [source, *_telling(sys.argv[1:]), *_telling(variables)]


def _modules() -> dict[str, tuple[int, int]]:
    """The size and the time of each file that is imported."""
    found = {}
    for module in list(sys.modules.values()):
        # A plain ``getattr`` would wake a lazy module.
        with contextlib.suppress(OSError, TypeError, KeyError, AttributeError):
            path = object.__getattribute__(module, "__dict__")["__file__"]
            found[path] = (status := os.stat(path)).st_size, status.st_mtime_ns
    found.pop(getattr(sys.modules["__main__"], "__file__", ""), None)  # in the key
    return found


class JobFile:
    """No method raises: a value that cannot be read or written is just missing."""

    def __init__(self, settings: object) -> None:
        """A job with other ``settings`` has another file."""
        from torch._inductor.codecache import torch_key
        from torch._inductor.runtime.cache_dir_utils import cache_dir

        self._path, self._modules = None, _modules()
        is_distributed = dist.is_available() and dist.is_initialized()
        rank = (dist.get_rank(), dist.get_world_size()) if is_distributed else None
        with contextlib.suppress(OSError):
            if (command := _command()) is not None:
                key = repr((torch_key(), command, rank, settings)).encode()
                name = hashlib.sha256(key).hexdigest()
                self._path = Path(cache_dir(), "step_memory", name)

    def _digest(self, content: bytes) -> bytes:
        """It covers the file's name too, so another job's file fails it."""
        name = self._path.name if self._path else ""
        return hashlib.sha256(name.encode() + content).digest()

    def read(self) -> Any:
        try:
            data = self._path.read_bytes() if self._path else b""
            digest, content = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
            if digest != self._digest(content):
                return None
            modules, value = pickle.loads(content)
        except Exception:  # it may name a kind of device that this process lacks
            return None
        changed = [p for p, now in self._modules.items() if modules.get(p, now) != now]
        if changed:
            log.info("The cached plan is not used, since %s has changed", changed[0])
        return None if changed else value

    def write(self, value: object) -> None:
        from torch._inductor.codecache import write_atomic

        if self._path is not None:
            with contextlib.suppress(Exception):
                content = pickle.dumps((self._modules, value))
                data = self._digest(content) + content
                write_atomic(str(self._path), data, make_dirs=True)
