"""Start a command against the patched torch."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from .errors import KnapsackError
from .shadow import activate


def _prepare(command: Sequence[str]) -> list[str]:
    if not command:
        raise KnapsackError("no command given; add one after --, as in: -- python x.py")
    activate()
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
    child = subprocess.Popen(arguments, env={**os.environ, **environment})

    def forward(number: int, _frame: object) -> None:
        # Ctrl-C in a terminal reaches the whole process group by itself.
        if number != signal.SIGINT or not os.isatty(0):
            child.send_signal(number)

    previous = {n: signal.signal(n, forward) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        return child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
