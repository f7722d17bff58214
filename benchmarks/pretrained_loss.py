"""Fine-tune a pretrained GPT-2 with and without slicing, and compare the losses."""

import argparse
import sys

import torch_knapsack


torch_knapsack.activate()

import torch  # noqa: E402
import transformers  # noqa: E402
from torch._functorch import config  # noqa: E402

from torch_knapsack.measure import peak_bytes  # noqa: E402

from .pretrained import TEXT, TOLERANCE  # noqa: E402


def train(name: str, steps: int) -> tuple[list[float], int]:
    """The loss of each step, and the peak of the last. Only the last block learns."""
    torch._dynamo.reset()
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    model.loss_type = "ForCausalLM"  # unset, it logs a warning, which breaks the graph
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer([TEXT] * 2, return_tensors="pt").input_ids
    model.requires_grad_(False)
    block = model.transformer.h[-1].requires_grad_()
    optimizer = torch.optim.AdamW(block.parameters(), lr=1e-4)
    losses = []

    @torch.compile(backend="aot_eager", fullgraph=True)
    def forward() -> torch.Tensor:
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    def step() -> None:
        loss = forward()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    for _ in range(steps - 1):
        step()
    return losses, peak_bytes(step)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    config.activation_memory_budget_solver = "peak"
    config.activation_memory_budget = 0.0
    runs = []
    for slicing in (False, True):
        with config.patch(activation_memory_slicing=slicing):
            losses, peak = train(args.model, args.steps)
        runs.append(losses)
        summary = f"loss {losses[0]:.4f} to {losses[-1]:.4f}, {peak / 2**20:.0f} MiB"
        print(f"Slicing {'on' if slicing else 'off'}: {summary}")
    drift = max(abs(a / b - 1) for a, b in zip(*runs))
    print(f"The losses differ by at most {drift:.0e}")
    return int(not drift <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
