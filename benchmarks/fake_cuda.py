"""Trace and partition ``device="cuda"`` graphs on a machine with no GPU.

Import this before torch, in a process of its own: it cannot be undone. It needs Linux
and g++. Nothing can run, so ``partition`` stops once the partitioner has returned.
"""

import contextlib
import ctypes
import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock


def _load_stubs() -> ctypes.CDLL:
    """Autograd needs CUDA to be the accelerator, and to have a device guard."""
    if "torch" in sys.modules:
        raise RuntimeError("import fake_cuda before torch")
    root = Path(importlib.util.find_spec("torch").origin).parent  # type: ignore[arg-type, union-attr]
    libraries = (root / "lib").resolve()
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/stubs.so"
        command = ["g++", "-std=c++20", "-shared", "-fPIC", "-o", library]
        command += [str(Path(__file__).with_suffix(".cpp")), f"-I{root}/include"]
        command += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lc10", "-ltorch_cpu"]
        subprocess.run(command, check=True)
        return ctypes.CDLL(library)


_stubs = _load_stubs()

import torch  # noqa: E402
from torch._functorch import config, partitioners  # noqa: E402
from torch._inductor.fx_passes import pad_mm  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402


_stubs.install_device_guard()
torch.autograd.set_multithreading_enabled(False)
CAPABILITY = (9, 0)  # an H100's
torch.cuda.get_device_capability = lambda *_: CAPABILITY  # type: ignore[assignment]
_MODE = FakeTensorMode(allow_non_fake_inputs=True)


class _Stop(BaseException):
    """Not an Exception, which Dynamo would wrap."""


@contextlib.contextmanager
def fake_cuda() -> Iterator[None]:
    """New tensors are fake, and on the first GPU."""
    with _MODE, torch.device("cuda:0"):
        yield


def attention(kernel: str) -> Callable[..., torch.Tensor]:
    """With no card, ``scaled_dot_product_attention`` would pick the math kernel."""
    op = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")
    options = () if kernel == "flash" else (None, True)

    def run(q: Any, k: Any, v: Any, is_causal: bool = False, **_: Any) -> torch.Tensor:
        return op(q, k, v, *options, 0.0, is_causal)[0]

    return run


def partition(
    step: Callable[[], Any], backend: str = "aot_eager", **settings: Any
) -> list[Any]:
    """The forward and the backward module of ``step``."""
    # Trial lowerings must import the real ``raise_getitems``, and not ``collect``.
    importlib.import_module("torch._functorch._activation_checkpointing.planner")
    last_pass, modules = partitioners.raise_getitems, []

    def collect(module: Any) -> Any:
        modules.append(last_pass(module))
        if len(modules) == 2:
            raise _Stop
        return modules[-1]

    has_triton = next(name for name in vars(pad_mm) if name.startswith("has_triton"))
    torch._dynamo.reset()
    with (
        config.patch(enable_autograd_cache=False, **settings),
        # This runs real kernels.
        torch._inductor.config.patch(joint_graph_constant_folding=False),
        # As if padding each matmul had been timed, and had won.
        mock.patch.object(pad_mm, has_triton, lambda *_: True),
        mock.patch.object(pad_mm, "get_cached_should_pad", lambda key: True),
        mock.patch.object(pad_mm, "is_mm_compute_bound", lambda *_: True),
        mock.patch.object(partitioners, "raise_getitems", collect),
        contextlib.suppress(_Stop),
    ):
        torch.compile(step, backend=backend, fullgraph=True)()
    return modules
