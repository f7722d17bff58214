"""``torch-knapsack demo``. Import this only after ``activate()``."""

import copy
import gc
import importlib.util
import os
import timeit
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn, Tensor
from torch._functorch import config, partitioners
from torch._functorch._activation_checkpointing import knapsack
from torch._functorch._activation_checkpointing.memory.host import HostMemory
from torch._functorch._activation_checkpointing.memory.ledger import Ledger

from .measure import peak_bytes
from .report import size_text


SOLVER = "dp_knapsack_sliding_hirschberg"
BUDGET, STEPS, TOLERANCE = 0.2, 3, 1e-4
LAYERS, WIDTH, HEADS, VOCABULARY, BATCH, LENGTH = 6, 96, 4, 256, 16, 96


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1))
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU(),
            nn.Linear(4 * WIDTH, WIDTH),
            nn.Dropout(0.1),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).view(BATCH, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.embed(tokens[:, :-1])))
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


@dataclass
class Run:
    losses: list[float]
    gradients: Tensor
    saved: int
    peak: int


def train(model: nn.Module, tokens: Tensor, settings: dict[str, Any] | None) -> Run:
    """A few steps on a copy of ``model``; in eager mode if ``settings`` is None."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    torch._dynamo.reset()
    # aot_eager runs Inductor's partitioner, and needs no C++ compiler.
    forward = torch.compile(model, backend="aot_eager", disable=settings is None)
    losses, gradients = [], []
    torch.manual_seed(1)
    with config.patch(settings or {}):
        for _ in range(STEPS):
            loss = forward(tokens)
            kept = [
                t.untyped_storage() for t in getattr(loss.grad_fn, "saved_tensors", ())
            ]
            sizes = {storage.data_ptr(): storage.nbytes() for storage in kept}
            del kept
            loss.backward()
            losses.append(loss.item())
            gradients += [
                p.grad.flatten() for p in model.parameters() if p.grad is not None
            ]
            optimizer.step()
            optimizer.zero_grad()
    for given in (tokens, *model.parameters()):
        sizes.pop(given.data_ptr(), None)
    peak = peak_bytes(lambda: forward(tokens).backward())
    return Run(losses, torch.cat(gradients), sum(sizes.values()), peak)


def whole_step(
    model: Transformer, tokens: Tensor, limit: int | None
) -> tuple[int, float]:
    """The peak of all the process's tensors, and the last loss."""
    model = copy.deepcopy(model)
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    torch._dynamo.reset()
    for block in model.blocks:
        block.compile(backend="aot_eager")

    def step() -> None:
        loss = model(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    torch.manual_seed(1)
    with config.patch(step_memory_limit=limit):
        for _ in range(STEPS):
            step()
        gc.collect()
        ledger = Ledger(torch.device("cpu"), HostMemory())
        ledger.add_existing()
        return ledger.resident + peak_bytes(step), losses[-1]


def within_a_limit(model: Transformer, tokens: Tensor) -> bool:
    free, want = whole_step(model, tokens, None)
    print(
        f"\nA whole step, with AdamW and blocks compiled one by one, takes "
        f"{size_text(free)}.\nWith step_memory_limit at {size_text(free // 2)}:",
        flush=True,
    )
    peak, got = whole_step(model, tokens, free // 2)
    print(f"  measured peak {size_text(peak)}, loss {got:.4f} against {want:.4f}")
    return peak <= free // 2 and abs(got - want) <= TOLERANCE


def race(memory: list[float], runtime: list[float], max_memory: float) -> None:
    print(f"\n{SOLVER} ran on {len(memory)} tensors. On that knapsack:")
    solvers = {"ours": SOLVER, "dp": "dp_knapsack", "greedy": "greedy_knapsack"}
    solvers["stock Hirschberg"] = "_dp_knapsack_sliding_hirschberg_reference"
    if importlib.util.find_spec("scipy"):
        solvers["ilp"] = "ilp_knapsack"
    for label, name in solvers.items():
        if solver := getattr(knapsack, name, None):
            timer = timeit.Timer(lambda s=solver: s(memory, runtime, max_memory))  # type: ignore[misc]
            seconds = min(timer.repeat(5, 1))
            spared = sum(runtime[i] for i in solver(memory, runtime, max_memory)[1])
            work = f"{spared / 1e6:,.0f} MFLOP"
            print(f"  {label:<17}{seconds * 1e3:7.2f} ms, spares {work}")


def main() -> int:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs every start
    torch.manual_seed(0)
    model = Transformer()
    starts = torch.randint(VOCABULARY, (BATCH, 1))
    tokens = (starts + torch.arange(LENGTH + 1)) % VOCABULARY  # learn to count
    print(
        f"Training a {LAYERS}-layer transformer with dropout for {STEPS} steps, on "
        f"torch {torch.__version__}.\n\n{'':<26}{'saved':>10}{'measured peak':>15}"
        f"{'loss':>15}{'gradients vs eager':>20}"
    )
    eager = train(model, tokens, None)
    errors = []
    with mock.patch.object(
        partitioners, SOLVER, wraps=getattr(knapsack, SOLVER)
    ) as spy:
        for label, solver, budget in (
            ("no budget", "dp", 1.0),
            ("stock dp", "dp", BUDGET),
            ("our Hirschberg", SOLVER, BUDGET),
            ("peak planner", "peak", BUDGET),
        ):
            settings = {"activation_memory_budget_solver": solver}
            run = train(model, tokens, {**settings, "activation_memory_budget": budget})
            difference = (run.gradients - eager.gradients).norm()
            errors.append(float(difference / eager.gradients.norm()))
            label += f", budget {budget:g}" if budget < 1 else ""
            loss = f"{run.losses[0]:.2f} -> {run.losses[-1]:.2f}"
            print(
                f"{label:<26}{size_text(run.saved):>10}{size_text(run.peak):>15}"
                f"{loss:>15}{errors[-1]:>20.0e}",
                flush=True,
            )
    if not spy.called:
        print(f"\nFAILED: {SOLVER} never ran")
        return 1
    race(*spy.call_args.args)
    if not all(error <= TOLERANCE for error in errors):
        print(f"\nFAILED: gradients differ from eager's by more than {TOLERANCE}")
        return 1
    if not within_a_limit(model, tokens):
        print("\nFAILED: the step passed its limit, or its loss changed")
        return 1
    print(
        "\nGradients agree with eager. "
        "Next: torch-knapsack run --limit SIZE -- python train.py"
    )
    return 0
