"""How much of the copying is hidden, on the simulated device: ``make bench-hiding``.

Each figure is a settled step's simulated time, over that of per-block checkpointing on
a device with room. ``sim.py`` names the variables that set the device's rates.
"""

import argparse
import functools
import hashlib
import logging
import os
import re
import sys
from typing import Any, NamedTuple

import torch_knapsack


torch_knapsack.activate()

from torch._functorch import config  # noqa: E402
from torch._functorch._activation_checkpointing.memory.pager import Pager  # noqa: E402

from .common import markdown_table  # noqa: E402
from .devices import sim  # noqa: E402
from .devices.isolated import Device, run_isolated  # noqa: E402
from .streamed import Job, RIVALS, ROWS, Shape, Tuning  # noqa: E402


# With SIM_SCALE=32, these are as large as Llamas of 8B, 32B and 70B parameters, with
# 8,192 tokens. In float32, all sizes and times are twice those in 16 bits.
LARGE = {
    "8B": Shape(32, 128, 448, 4008),
    "32B": Shape(64, 160, 800, 4752),
    "70B": Shape(80, 256, 832, 4008),
}
CARD = 2 * 24 * 2**20
STEPS = 6


class Run(NamedTuple):
    peak: int
    parameters: int
    trained: int
    # Of the last step: each phase's name and counts.
    phases: list[tuple[str, sim.Counts]]
    bits: list[str]
    # The slowdown that the limit has logged last, and the most bytes that were away.
    announced: float
    away: int

    @property
    def seconds(self) -> float:
        return sum(counts.seconds for _, counts in self.phases)

    def total(self, name: str) -> int:
        return sum(getattr(counts, name) for _, counts in self.phases)


def _train(
    job: Job, steps: int, size: int | None, rival: str | None, device: Device
) -> Run:
    """With no ``rival`` it runs under the limit."""
    said: list[str] = []
    log = logging.getLogger("torch._functorch._activation_checkpointing")
    log.addHandler(handler := logging.Handler())
    handler.emit, log.propagate = lambda record: said.append(record.getMessage()), False  # type: ignore[method-assign]
    device.resize(size)
    if rival is None:
        config.step_memory_limit = size  # type: ignore[attr-defined]
    away, evict = [0], Pager.evict_page

    def evict_and_count(pager: Pager, page: Any) -> None:
        evict(pager, page)
        away[0] = max(away[0], pager.ledger.evicted)

    Pager.evict_page = evict_and_count  # type: ignore[method-assign, assignment]
    tuning, peak = Tuning(job, "sim", rival or ""), 0
    for _ in range(steps):
        phases = []
        for phase in tuning.step():
            phases.append((phase, sim.take_counts()))
        peak = max(peak, *(counts.peak for _, counts in phases))
    weights = b"".join(p.detach().cpu().numpy().tobytes() for p in tuning.trained)
    bits = [*(float(loss).hex() for loss in tuning.losses)]
    figures = re.findall(r"([\d.]+) times as slow", " ".join(said))
    return Run(
        peak,
        sum(p.nbytes for p in tuning.model.parameters()),
        sum(p.nbytes for p in tuning.trained),
        phases,
        [*bits, hashlib.sha1(weights).hexdigest()],
        float(figures[-1]) if figures else 1,
        away[0],
    )


@functools.cache
def train(job: Job, steps: int, size: int | None, rival: str | None) -> Run:
    return run_isolated(functools.partial(_train, job, steps, size, rival), "sim")


def bound(job: Job, eager: Run, size: int) -> float:
    """No phase beats its kernels, or the link's time for what it uses beyond the
    device.

    That counts parameters, gradients and state, and takes activations to be free.
    """
    rate = float(os.environ.get("SIM_LINK_GBS", 25)) * 1e9
    rate /= float(os.environ.get("SIM_SCALE", 1)) ** 2
    weights, gradients = eager.parameters, eager.trained
    state = gradients * (1 if job.kind == "lion" else 2)
    used = {"forward": weights, "clipping": gradients, "update": 2 * gradients + state}
    seconds, used["backward"] = 0.0, weights
    for phase, counts in eager.phases:
        seconds += max(counts.seconds, (used[phase] - size) / rate)
        if phase == "backward":  # the next one adds to the gradients
            used[phase] = weights + gradients
    return seconds


def best_rival(job: Job, size: int) -> tuple[str, float] | None:
    times = {}
    for rival in RIVALS:
        if rival != "by hand" or job.kind == "lora":
            try:
                run = train(job, 2, None, rival)
            except RuntimeError as error:  # such as a race
                print(rival, str(error).splitlines()[-1], file=sys.stderr)
                continue
            if run.peak <= size:
                times[rival] = run.seconds
    return min(times.items(), key=lambda pair: pair[1], default=None)


def measure(name: str, autocast: bool, with_rivals: bool) -> list[str]:
    job, times = ROWS[name]
    job = job._replace(autocast=autocast)
    eager, unit = train(job, STEPS, None, ""), train(job, 2, None, "checkpointing")
    size = unit.peak if times is None else int(times * unit.parameters)
    ours, rival = train(job, STEPS, size, None), with_rivals and best_rival(job, size)
    for phase, counts in ours.phases:
        print(name, phase, counts, file=sys.stderr)
    seconds: Any = ours.seconds, bound(job, eager, size)
    return [
        name,
        *(f"{each / unit.seconds:.2f}" for each in seconds),
        f"{rival[1] / unit.seconds:.2f}, {rival[0]}" if rival else "none",
        f"{ours.announced:.2f} / {ours.seconds / eager.seconds:.2f}",
        f"{ours.phases[-1][1].pinned / ours.away:.2f}" if ours.away else "",
        str(ours.total("waits") - eager.total("waits")),
        "the same" if ours.bits == eager.bits else "differ",
    ]


def measure_large(name: str, kind: str) -> list[str]:
    """Sizes are given at full scale, and in 16 bits."""
    job = Job(kind, LARGE[name])
    eager, ours = train(job, 2, None, ""), train(job, STEPS - 1, CARD, None)
    sizes = eager.parameters, eager.peak, ours.phases[-1][1].pinned
    cells = [name, kind, *(f"{size / 2**21:.0f}" for size in sizes)]
    return [*cells, f"{ours.seconds / eager.seconds:.2f}"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--autocast", action="store_true", help="in bfloat16")
    parser.add_argument("--no-rivals", action="store_true")
    parser.add_argument(
        "--large", nargs="+", choices=LARGE, help="in place of the rows"
    )
    args, rows = parser.parse_args(), []
    os.environ.setdefault("SIM_SCALE", "32")
    if args.large:
        header = ["Shape", "Trained", "Parameters, GiB", "With no limit", "Pinned"]
        rows = [
            measure_large(n, kind) for n in args.large for kind in ("lora", "adamw")
        ]
        print(markdown_table([*header, "Slowdown"], rows))
        return 0
    for name in args.rows:
        rows.append(measure(name, args.autocast, not args.no_rivals))
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    header = ["Work", "Time", "Bound", "Best rival that fits"]
    header += ["Slowdown: said / simulated", "Pinned / away", "Added waits", "Bits"]
    print(markdown_table(header, rows))
    return any(row[-1] == "differ" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
