"""Check the gradients of a pretrained GPT-2 under budgets, with Inductor."""

import argparse
import sys
from typing import Any
from unittest import mock

import torch_knapsack


torch_knapsack.activate()

import torch  # noqa: E402
import transformers  # noqa: E402
from torch._functorch import config, partitioners  # noqa: E402


TEXT = "A budget is of no use to anyone until it is safe to turn on. " * 8
TOLERANCE = 1e-3


def gradients(model: Any, tokens: torch.Tensor, compiled: bool) -> torch.Tensor:
    torch._dynamo.reset()
    model.zero_grad()
    torch.manual_seed(0)
    step = torch.compile(model, fullgraph=True, disable=not compiled)
    step(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    name = parser.parse_args().model
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    model.loss_type = "ForCausalLM"  # unset, it logs a warning, which breaks the graph
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer([TEXT] * 8, return_tensors="pt").input_ids
    failed = False
    for dropout, settings in (
        (False, [("dp_knapsack_sliding_hirschberg", 0.1), ("exact", 0.1)]),
        (True, [("exact", 0.3), ("dp", 0.0)]),
    ):
        # Inductor draws other masks than eager, so it is then its own reference.
        model.train(dropout)
        want = gradients(model, tokens, compiled=dropout)
        for solver, budget in settings:
            solve = partitioners._optimize_runtime_with_given_memory
            with (
                config.patch(
                    activation_memory_budget=budget,
                    activation_memory_budget_solver=solver,
                    enable_autograd_cache=False,
                ),
                mock.patch.object(partitioners, solve.__name__, wraps=solve) as spy,
            ):
                error = (gradients(model, tokens, True) - want).norm() / want.norm()
            failed |= not error <= TOLERANCE
            print(
                f"{solver} at {budget}, dropout {'on' if dropout else 'off'}: solver "
                f"ran: {spy.called}; relative gradient error {error:.1e} against "
                f"{'budget 1' if dropout else 'eager'}",
                flush=True,
            )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
