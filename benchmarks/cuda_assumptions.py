"""What the step limit assumes of a card, one check each. ``check_cuda`` runs them.

Each returns what it has measured, and whether that passes.
"""

import ctypes
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn, Tensor
from torch._functorch import config
from torch._functorch._activation_checkpointing.memory.allocator import expand_segments
from torch._functorch._activation_checkpointing.memory.link import Access
from torch._functorch._activation_checkpointing.memory.pages import Place, plainly
from torch._functorch._activation_checkpointing.session import session

from .devices.isolated import Device


Result = tuple[str, bool]


def _pager(device: Device) -> Any:
    config.step_memory_limit = "auto"  # type: ignore[attr-defined]
    return session.current().pagers.of(torch.device(device.name))  # type: ignore[union-attr]


def _on_the_host(pager: Any, tensor: Tensor) -> Tensor:
    (page,) = pager.pages_of([copy := tensor.clone()])
    with pager.lock, plainly():
        pager.evict_page(page)
    return copy


def _square(device: Device) -> Tensor:
    size = 4096 if device.name == "cuda" else 128
    return torch.randn(size, size, device=device.name)


def _seconds(work: Callable[[], object]) -> float:
    work()
    torch.accelerator.synchronize()
    start = time.perf_counter()
    work()
    torch.accelerator.synchronize()
    return time.perf_counter() - start


def kernels_use_pinned_memory(device: Device) -> Result:
    access = _pager(device).link.access
    return access.value, access is Access.IN_PLACE


def views_follow_a_swap(device: Device) -> Result:
    pager, x = _pager(device), _square(device)
    view = (away := _on_the_host(pager, x)).T[1:]
    with plainly():
        view.mul_(2)
    (page,) = pager.pages_of([away])
    is_back = pager.fetch(page) and page.place is Place.RESIDENT
    x.T[1:].mul_(2)
    is_same = torch.equal(away, x)
    return f"fetched: {is_back}; the same values: {is_same}", is_back and is_same


def a_matmul_on_the_host(device: Device) -> Result:
    pager, x = _pager(device), _square(device)
    away = _on_the_host(pager, x)
    with plainly():
        slowdown = _seconds(lambda: x @ away) / _seconds(lambda: x @ x)
        is_same = torch.equal(x @ away, x @ x)
    return f"the same bits: {is_same}; {slowdown:.1f} times as slow", is_same


def atomic_adds_on_the_host(device: Device) -> Result:
    pager = _pager(device)
    counts = _on_the_host(pager, torch.zeros(4096, device=device.name))
    places = torch.arange(2**16, device=device.name) % 4096
    with plainly():
        counts.index_add_(0, places, torch.ones(2**16, device=device.name))
    lost = int(2**16 - counts.sum().item())
    return f"{lost} of {2**16} were lost", not lost


def only_a_write_spoils_a_copy(device: Device) -> Result:
    """PyTorch's copy-on-write flag stands in for a dirty bit."""
    pager, x = _pager(device), _square(device)
    (page,), valid = pager.pages_of([x]), []
    with pager.lock, plainly():
        pager.copies.send(page, x.untyped_storage())
    valid.append(pager.copies.is_valid(page))
    x @ x
    valid.append(pager.copies.is_valid(page))
    with plainly():
        pager.copies.finish_all()
        x.data.mul_(2)
    valid.append(pager.copies.is_valid(page))
    text = "valid at first: {}; after a matmul: {}; after an unseen write: {}".format(
        *valid
    )
    return text, valid == [True, True, False]


def copies_run_beside_kernels(device: Device) -> Result:
    link, x = _pager(device).link, _square(device)
    with plainly():
        hosts, other = [x.cpu().pin_memory() for _ in "io"], x.clone()

        def stream_seconds(directions: tuple[int, ...], products: int) -> float:
            start = link.mark()
            for direction in directions:
                link.copy_beside(*((other, hosts[0]), (hosts[1], x))[direction])
            for _ in range(products):
                x @ x
            link.await_side_streams()
            return link.seconds_between(start, link.mark())

        stream_seconds((0, 1), 1)
        alone = [stream_seconds((0,), 0), stream_seconds((1,), 0)]
        count = max(round(max(alone) / stream_seconds((), 1)), 1)
        share = stream_seconds((0, 1), count) / (sum(alone) + stream_seconds((), count))
    rates = "{:.1f} GB/s in and {:.1f} out".format(*(x.nbytes / s / 1e9 for s in alone))
    return f"{rates}; together with matmuls, {share:.2f} of the sum", share < 0.75


def expandable_segments(device: Device) -> Result:
    is_on = expand_segments(_pager(device).device)
    return "they are on" if is_on else "they are off", is_on


def an_address_stays_usable(device: Device) -> Result:
    """As Triton and bitsandbytes use it: ``data_ptr()``, and then a launch."""
    pager, x = _pager(device), _square(device)
    away = _on_the_host(pager, x)
    if device.name == "cuda":
        compiled = torch.compile(lambda t: t.mul_(2).sin().sum(1))
        is_same = torch.equal(compiled(away), compiled(x)) and torch.equal(away, x)
    else:
        torch.accelerator.synchronize()
        is_same = ctypes.c_float.from_address(away.data_ptr()).value == x[0, 0].item()
    return f"the same values: {is_same}", is_same


class _Mixed(nn.Module):
    """It has cuDNN's kernels and attention, with dropout."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolve = nn.Sequential(
            nn.Conv1d(width, width, 3, padding=1), nn.BatchNorm1d(width), nn.Dropout()
        )
        self.attend = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        # The simulated device has no kernel for it.
        self.recur = nn.LSTM(width, width, batch_first=True) if width > 16 else None

    def forward(self, x: Tensor) -> Tensor:
        x = self.attend(x + self.convolve(x.mT).mT)
        return x if self.recur is None else x + self.recur(x)[0]


def _gradient_error(device: Device, wrap: Callable[[nn.Module], nn.Module]) -> Result:
    width, rows = (512, 64) if device.name == "cuda" else (16, 8)

    def gradients() -> tuple[Tensor, Tensor]:
        torch.manual_seed(0)
        model = nn.Sequential(*(_Mixed(width) for _ in range(6))).to(device.name)
        run, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            x = torch.randn(rows, 8 * rows, width, device=device.name)
            run(x).square().mean().backward()
            optimizer.step()
        found = [
            p.grad.cpu().flatten() for p in model.parameters() if p.grad is not None
        ]
        return torch.cat(found), torch.rand(4, device=device.name).cpu()

    want, draws = gradients()
    limit = config.step_memory_limit = int(0.35 * device.take_peak())  # type: ignore[attr-defined]
    device.resize(limit)
    got, own_draws = gradients()
    error, is_same = float((got - want).norm() / want.norm()), draws.equal(own_draws)
    text = f"gradient error {error:.0e}; the same next draws: {is_same}"
    # Attention's backward adds in no fixed order, and cuDNN may take another algorithm.
    return text, error < 1e-3 and is_same


def replays_of_random_ops_and_cudnn(device: Device) -> Result:
    return _gradient_error(device, lambda model: model)


def _with_ddp(model: nn.Module) -> nn.Module:
    def reduce(_: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        dist.all_reduce(bucket.buffer())
        (result := torch.futures.Future[Tensor]()).set_result(bucket.buffer())
        return result

    is_real = dist.get_backend() == "nccl"
    wrapped = nn.parallel.DistributedDataParallel(model, init_sync=is_real)
    if not is_real:  # the fake backend returns nothing
        wrapped.register_comm_hook(None, reduce)
    return wrapped


def collectives(device: Device) -> Result:
    """DDP with one rank, whose collectives still run on a stream of their own."""
    with tempfile.TemporaryDirectory() as folder:
        if device.name == "cuda":
            backend, store = "nccl", dist.FileStore(f"{folder}/store", 1)
        else:
            from torch.testing._internal.distributed.fake_pg import FakeStore

            backend, store = "sim:fake", FakeStore()  # type: ignore[assignment]
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
        return _gradient_error(device, _with_ddp)


ASSUMPTIONS: tuple[Callable[[Device], Result], ...] = (
    kernels_use_pinned_memory,
    views_follow_a_swap,
    a_matmul_on_the_host,
    atomic_adds_on_the_host,
    only_a_write_spoils_a_copy,
    copies_run_beside_kernels,
    expandable_segments,
    an_address_stays_usable,
    replays_of_random_ops_and_cudnn,
    collectives,
)
