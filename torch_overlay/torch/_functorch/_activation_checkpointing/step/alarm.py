"""Call a function in the main thread now and then, with no signal handler."""

import ctypes
import threading
from collections.abc import Callable

import torch


_Callback = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)


class Alarm:
    def __init__(self, function: Callable[[], object], seconds: float) -> None:
        @torch._dynamo.disable
        def call(_: object) -> int:
            function()
            return 0

        self._callback, self._seconds = _Callback(call), seconds
        self._stopped = threading.Event()

    def start(self) -> None:
        def ring(stopped: threading.Event) -> None:
            while not stopped.wait(self._seconds):
                # The interpreter makes the call between two bytecodes.
                ctypes.pythonapi.Py_AddPendingCall(self._callback, None)

        self._stopped = threading.Event()
        threading.Thread(target=ring, args=(self._stopped,), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
