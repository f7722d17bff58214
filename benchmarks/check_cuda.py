"""Check the limits on a real GPU, within ten minutes: ``make check-cuda``.

It needs only the installed torch. Each check runs in a process of its own, on a card
that is capped to the size that it needs, and prints its row of a Markdown table as it
ends. ``--device sim`` runs them with no GPU.
"""

import argparse
import functools
import logging
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch_knapsack


torch_knapsack.activate()

import torch  # noqa: E402
from torch._dynamo.utils import counters  # noqa: E402
from torch._functorch import config  # noqa: E402

from . import architectures, long_runs  # noqa: E402
from .check_copies import a_sliced_loss, streamed  # noqa: E402
from .common import machine, paired_ratio, ratio_text  # noqa: E402
from .compiling import compiled_step, lowest_limit, taking_turns  # noqa: E402
from .cuda_assumptions import ASSUMPTIONS, Result  # noqa: E402
from .devices.isolated import Device, run_isolated  # noqa: E402
from .language_model import LanguageModel  # noqa: E402
from .streamed import ROWS  # noqa: E402


Workload = tuple[torch.nn.Module, Callable[[], Any]]
MOST_OVER_THE_LIMIT = 1.02
# In seconds: all checks together, and one of them.
DEADLINE, LONGEST = 600, 90
# The checks that are run again under Inductor, on a real card.
UNDER_INDUCTOR = ("auto", "a long run", "a graph's limit: llama")


def llama(device: str) -> Workload:
    width, length = (512, 4096) if device == "cuda" else (32, 128)
    # No multiple of 8, so that Inductor pads the head's matmuls.
    vocabulary = 32 * width + 1
    model = LanguageModel(
        2 if device == "cuda" else 1, width, vocabulary, heads=8, kv_heads=2
    ).bfloat16()
    tokens = torch.randint(vocabulary, (2, length))
    return model, lambda: model(tokens)


def small(build: Callable[[], architectures.Net]) -> Callable[[str], Workload]:
    return lambda device: (net := build(), net)


def one_graph(build: Callable[[str], Workload], device: Device, backend: str) -> Result:
    """Gradients, peak and time at a graph's lowest limit, against its default plan."""
    with torch.device(device.name):
        model, loss = build(device.name)
    limit = lowest_limit(torch.compile(lambda: loss(), backend=backend))
    steps, gradients, peaks = [], [], []

    def timed(step: Callable[[], None]) -> None:
        step()
        torch.accelerator.synchronize()

    def keep_gradients() -> None:
        parts = [
            p.grad.cpu().flatten() for p in model.parameters() if p.grad is not None
        ]
        gradients.append(torch.cat(parts).float())
        type(model).zero_grad(model)

    for settings in ({"activation_memory_peak_limit": limit}, {}):
        step = compiled_step(model, loss, backend, **settings)
        steps.append(functools.partial(timed, step))
        model.zero_grad = keep_gradients  # type: ignore[assignment, method-assign]
        torch.manual_seed(0)
        device.take_peak()
        held = device.take_peak()
        step()
        peaks.append(device.take_peak() - held)
        del model.zero_grad
    error = float((gradients[0] - gradients[1]).norm() / gradients[1].norm())
    slowdown = paired_ratio(*taking_turns(steps, 5, time.perf_counter))
    text = (
        f"gradient error {error:.0e}, peak {peaks[0] / limit:.3f} of the limit and "
        f"{peaks[0] / peaks[1]:.2f} of the default's, time {ratio_text(slowdown)}"
    )
    # Matmuls in bfloat16 or TF32 round differently once they are sliced or reordered.
    return text, error < 2e-2 and peaks[0] <= MOST_OVER_THE_LIMIT * limit


def loop_for(device: Device, **changes: Any) -> long_runs.Loop:
    """On a card it takes about 6 GiB, so that libraries' workspaces do not matter."""
    width, rows = (1024, 2**14) if device.name == "cuda" else (32, 512)
    return long_runs.Loop(0, 8, width, rows, True, {}, 0.3, False)._replace(**changes)


class Trial:
    """A loop's losses and peak in eager mode, and then the same loop under limits."""

    def __init__(self, device: Device, backend: str) -> None:
        self.device, self.backend, self.loop = device, backend, loop_for(device)
        self.want = long_runs.Run(self.loop, device, None).train(5)
        self.eager = device.take_peak()
        self.messages: list[str] = []
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: self.messages.append(record.getMessage())  # type: ignore[method-assign]
        logging.getLogger("torch._functorch._activation_checkpointing").addHandler(
            handler
        )

    def train(self, limit: int | str, size: int | None = None) -> int:
        """The peak, on a device of that ``size``. Raises if the losses are wrong."""
        config.step_memory_limit = limit  # type: ignore[attr-defined]
        self.run: long_runs.Run | None = None  # frees the last one first
        self.run = long_runs.Run(self.loop, self.device, self.backend)
        self.device.resize(size)
        self.device.take_peak()
        torch.testing.assert_close(self.run.train(5), self.want, rtol=1e-3, atol=0)
        return self.device.take_peak()

    def said(self, words: str) -> int:
        return sum(words in message for message in self.messages)


def auto(device: Device, backend: str) -> Result:
    trial = Trial(device, backend)
    share = trial.train("auto", size := int(0.6 * trial.eager)) / size
    is_expandable = trial.said("expandable_segments") == 1
    return f"peak {share:.2f} of the device", 0.8 <= share <= 1 and is_expandable


def lowered_and_fragmenting(device: Device, backend: str) -> Result:
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:False"
    trial = Trial(device, backend)
    share = trial.train(trial.eager, size := int(0.7 * trial.eager)) / size
    return f"peak {share:.2f} of the device", share <= 1 and trial.said("lowered") == 1


def lowest(device: Device, backend: str) -> Result:
    trial = Trial(device, backend)
    share = trial.train("lowest") / trial.eager
    return f"peak {share:.2f} of eager's", share < 0.5 and trial.said("would hold") > 0


def refusal(device: Device, backend: str) -> Result:
    trial = Trial(device, backend)
    config.step_memory_offload = False  # type: ignore[attr-defined]
    try:
        trial.train(trial.eager // 20)
    except torch.OutOfMemoryError as error:
        limit = error.lowest  # type: ignore[attr-defined]
    else:
        return "it was not refused", False
    share = trial.train(limit, limit) / limit
    return f"peak {share:.2f} of the limit that it names", share <= 1


def a_long_run(device: Device, backend: str) -> Result:
    events = {"skip": 4, "evaluate": 5, "second view": 6, "average": 7, "pile up": 3}
    return long_runs.check(loop_for(device, events=events), device, backend), True


def the_scripts_own_view(device: Device, backend: str) -> Result:
    """A peak over the limit gets one warning, and stays in the script's statistics."""
    trial = Trial(device, backend)
    trial.train(trial.eager // 2)
    run: Any = trial.run
    for _ in range(2):
        with torch._C._DisableTorchDispatch():  # as a library's own allocation is
            torch.empty(trial.eager, dtype=torch.uint8, device=device.name)
        with torch.profiler.profile() as profiler:
            run.train(2)
    warnings, peak = (
        trial.said("over the step"),
        torch.accelerator.max_memory_allocated(),
    )
    has_profile = any(event.name == "aten::mm" for event in profiler.events())
    text = (
        f"{warnings} warning; its peak is {peak / trial.eager:.2f} of that allocation"
    )
    return text, warnings == 1 and peak >= trial.eager and has_profile


def generous_limit(device: Device, backend: str) -> Result:
    """Any lengths, under the script's own recompile limit of 1."""
    config.step_memory_limit = "auto"  # type: ignore[attr-defined]
    torch._dynamo.config.recompile_limit = 1
    model = torch.nn.Linear(64, 256).to(device.name)
    run = torch.compile(
        lambda x: model(x).logsumexp(1).mean(), backend=backend, dynamic=True
    )
    optimizer = torch.optim.AdamW(model.parameters())
    for rows in (100, 90, 130, 900, 7, 2000):
        run(torch.randn(rows, 64, device=device.name)).backward()
        optimizer.step()
    count = counters["aot_autograd"]["total"]
    return f"{count} compiles, for stock's 1", count <= 2


COMPILED: dict[str, Callable[[Device, str], Result]] = {
    "auto": auto,
    "a limit above a card that fragments": lowered_and_fragmenting,
    "lowest": lowest,
    "a long run": a_long_run,
    "a refusal": refusal,
    "statistics and the profiler": the_scripts_own_view,
    "a generous limit": generous_limit,
    "a graph's limit: llama": functools.partial(one_graph, llama),
    "a graph's limit: convolutions": functools.partial(
        one_graph, small(architectures.depthwise_convolutions)
    ),
    "a graph's limit: dropout": functools.partial(
        one_graph, small(architectures.attention_written_out)
    ),
}


def checks_for(device: str) -> dict[str, Callable[[Device], Result]]:
    """First what we assume of a card, then eager scripts, then compiled ones."""
    checks: dict[str, Callable[..., Result]] = {
        check.__name__.replace("_", " "): check
        for check in (*ASSUMPTIONS, a_sliced_loss)
    }
    for name, row in ROWS.items():
        checks[f"hidden copies: {name}"] = functools.partial(streamed, *row)
    for backend, names in ("aot_eager", COMPILED), ("inductor", UNDER_INDUCTOR):
        for name in names if device == "cuda" or backend == "aot_eager" else ():
            checks[f"{backend}: {name}"] = functools.partial(_compiled, name, backend)
    return checks


def _compiled(name: str, backend: str, device: Device) -> Result:
    return COMPILED[name](device, backend)


def _quietly(name: str, device: Device) -> Result:
    """The limit's own lines would break the table."""
    log = logging.getLogger("torch._functorch._activation_checkpointing")
    log.addHandler(logging.NullHandler())
    log.propagate = False
    return checks_for(device.name)[name](device)


def _card(device: Device) -> str:
    if device.name != "cuda":
        return "a simulated accelerator"
    size = torch.cuda.mem_get_info()[1] / 2**30
    return f"{torch.cuda.get_device_name()}, {size:.0f} GiB, CUDA {torch.version.cuda}"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "sim"], default="cuda")
    parser.add_argument(
        "--only", default="", help="the checks with this in their names"
    )
    args, start, failures = parser.parse_args(arguments), time.monotonic(), []
    if args.device == "cuda" and not torch.cuda.device_count():
        sys.exit(
            "check-cuda needs a GPU, and this torch sees none. Try ARGS='--device sim'."
        )
    if not (names := [name for name in checks_for(args.device) if args.only in name]):
        sys.exit(f"no check has {args.only!r} in its name")
    print(f"{machine()}; {run_isolated(_card, args.device)}\n")
    print("| Check | Measured | Result |\n| --- | --- | --- |", flush=True)
    for name in names:
        text, result = "no time is left; run it with --only", "not run"
        try:
            if (left := start + DEADLINE - time.monotonic()) > 0:
                check, timeout = functools.partial(_quietly, name), min(left, LONGEST)
                text, passed = run_isolated(check, args.device, timeout=timeout)
                result = "ok" if passed else "FAILED"
        except RuntimeError as error:
            failures.append(f"\n{name}:\n```\n{str(error).rstrip()}\n```")
            text, result = "it did not finish; see below", "FAILED"
        failures += [""] * (result != "ok")
        print(f"| {name} | {text} | {result} |", flush=True)
    print(*filter(None, failures), sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
