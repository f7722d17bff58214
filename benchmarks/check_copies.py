"""The rows of ``make bench-hiding``, and a sliced loss, for ``check_cuda``."""

import gc
from typing import Any

import torch
import torch.nn.functional as F
from torch._functorch import config
from torch._functorch._activation_checkpointing.memory.host import free_host_memory

from torch_knapsack import auto

from .devices.isolated import Device
from .streamed import Job, Shape, Tuning


# The first four steps measure the rates and learn the order.
STEPS = 5


def _shape(device: Device, rows: int) -> Shape:
    """As deep as the card and the host allow, with no limit and with all of it away."""
    if device.name != "cuda":
        return Shape(4, 64, 320, 64, rows, 4)
    room = min(torch.cuda.mem_get_info()[0], free_host_memory() or 2**34)
    # A block has 80 MB of parameters. With state and activations it takes up to 1.2 GB.
    return Shape(max(min(room // 1_200_000_000, 16), 6), 1024, 5120, 4000, rows, 512)


def _train(job: Job, device: Device, rival: str) -> tuple[Any, float, int]:
    """The losses, the last step's time on the device, and the parameters' bytes."""
    tuning = Tuning(job, device.name, rival)
    for _ in range(STEPS):
        start, end = (torch.Event(device.name, enable_timing=True) for _ in "se")
        start.record()
        list(tuning.step())
        end.record()
    end.synchronize()
    size = sum(p.nbytes for p in tuning.model.parameters())
    return torch.stack(tuning.losses).cpu(), start.elapsed_time(end), size


def streamed(job: Job, times: float | None, device: Device) -> tuple[str, bool]:
    """On a device of that many ``times`` the parameters, or of checkpointing's peak."""
    job = job._replace(shape=_shape(device, job.shape.rows))
    want, unit, size = _train(job, device, "checkpointing")
    limit = device.take_peak() if times is None else int(times * size)
    gc.collect()
    device.resize(limit)
    device.take_peak()
    config.step_memory_limit = limit  # type: ignore[attr-defined]
    got, seconds, _ = _train(job, device, "")
    error, peak = float((got / want - 1).abs().max()), device.take_peak() / limit
    text = f"losses differ by {error:.0e}, peak {peak:.2f} of the limit"
    text += f", {seconds / unit:.2f} of checkpointing's time with no limit"
    return text, error < 1e-4 and peak <= 1


def a_sliced_loss(device: Device) -> tuple[str, bool]:
    """Under autocast, with a limit of the logits' own size."""
    rows, width, words = (8192, 512, 50257) if device.name == "cuda" else (512, 8, 999)

    def gradient() -> torch.Tensor:
        torch.manual_seed(0)
        head = torch.nn.Linear(width, words).to(device.name)
        x, labels = torch.randn(rows, width), torch.randint(words, (rows,))
        with torch.autocast(device.name, torch.bfloat16):
            logits = head(x.to(device.name))
            loss = F.cross_entropy(logits, labels.to(device.name))
        loss.backward()
        return head.weight.grad.cpu()  # type: ignore[union-attr]

    want, eager = gradient(), device.take_peak()
    config.step_memory_limit = rows * words * 2  # type: ignore[attr-defined]
    auto.install()
    device.take_peak()
    error, peak = float((gradient() - want).norm() / want.norm()), device.take_peak()
    text = f"gradient error {error:.0e}, peak {peak / eager:.2f} of eager's"
    return text, error < 1e-2 and peak <= rows * words * 2
