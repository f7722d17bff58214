"""Start a command against the patched torch."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from . import shadow
from .autostart import drive_scripts
from .errors import KnapsackError
from .install import patched_sources
from .target import find_target


_FORWARDED = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
    if hasattr(signal, name)
]


def limit_variables(
    limit: str | None, max_slowdown: str | None = None, as_options: bool = True
) -> dict[str, str]:
    """The environment for a step limit. It is checked now, before a model is loaded."""
    names = ("--limit", "--max-slowdown") if as_options else ("limit", "max_slowdown")
    if limit is None:
        if max_slowdown is not None:
            raise KnapsackError(f"{names[1]} has no meaning without {names[0]}", 2)
        return {}
    # The patches' own parsers, which need no torch.
    path = "torch/_functorch/_activation_checkpointing/peak_limit.py"
    parsers: dict[str, Any] = {}
    exec(patched_sources(find_target())[1][path], parsers)
    variables = {"TORCH_STEP_MEMORY_LIMIT": limit}
    try:
        parsers["parse_step_limit"](limit, names[0])
        if max_slowdown is not None:
            parsers["parse_slowdown"](max_slowdown, names[1])
            variables["TORCH_STEP_MEMORY_MAX_SLOWDOWN"] = max_slowdown
    except RuntimeError as error:
        raise KnapsackError(str(error), 2) from error
    return variables


def activate(
    limit: str | int | None = None,
    compile: str | None = None,
    max_slowdown: float | None = None,
) -> None:
    """Make ``import torch`` load the patched torch, here and in child processes.

    Call it before torch is imported. The installed files do not change. With a
    ``limit``, it does what ``torch-knapsack run`` does with the same options.

    Raises:
        KnapsackError: An unpatched torch is already imported, or cannot be patched;
            or an argument is not valid.
    """
    texts = [None if value is None else str(value) for value in (limit, max_slowdown)]
    variables = limit_variables(texts[0], texts[1], as_options=False)
    shadow.activate()
    if limit is None:
        return
    drive_scripts(compile)
    os.environ.update(variables)
    if "torch" in sys.modules:  # and patched, so only its config is out of date
        from torch._functorch import config

        from .auto import install

        config.step_memory_max_slowdown = max_slowdown  # type: ignore[attr-defined]
        config.step_memory_limit = str(limit)  # type: ignore[attr-defined]
        install()


def _prepare(command: Sequence[str]) -> list[str]:
    if not command:
        raise KnapsackError("no command given; add one after --, as in: -- python x.py")
    shadow.activate()
    # `python` has to mean the interpreter whose torch was patched, even if its
    # environment is not activated.
    path = os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), path])
    if shutil.which(command[0]) is None:
        if os.path.isfile(command[0]):
            hint = (
                f"; try: -- python {command[0]}" if command[0].endswith(".py") else ""
            )
            raise KnapsackError(f"{command[0]} is not an executable{hint}", 126)
        raise KnapsackError(f"command not found: {command[0]}", 127)
    return list(command)


def run(command: Sequence[str]) -> int:
    """Become ``command``, so that its exit status and its signals are its own."""
    if sys.platform == "win32":
        return run_and_wait(command, {})
    arguments = _prepare(command)
    # Python ignores these at start-up, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execvp(arguments[0], arguments)


def run_and_wait(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Run ``command`` as a child. A negative status is the signal that ended it."""
    arguments = _prepare(command)
    # A shell's `<(...)` is an inherited descriptor.
    child = subprocess.Popen(
        arguments, env={**os.environ, **environment}, close_fds=False
    )

    def forward(number: int, _frame: object) -> None:
        # Ctrl-C in a terminal reaches the whole process group by itself.
        if number != signal.SIGINT or not (os.isatty(0) or sys.platform == "win32"):
            child.send_signal(number)

    previous = {n: signal.signal(n, forward) for n in _FORWARDED}
    try:
        return child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
