"""What the step limit costs a settled step, against the same plans with no watching."""

from unittest import mock

import torch_knapsack


torch_knapsack.activate()

import torch  # noqa: E402
from torch._functorch import config  # noqa: E402
from torch._functorch._activation_checkpointing.hooks import (  # noqa: E402
    step as hooks,
    step_calls,
)

from .common import machine, paired_ratio, ratio_text  # noqa: E402
from .compiling import taking_turns  # noqa: E402
from .language_model import LanguageModel  # noqa: E402


def main() -> None:
    torch.set_num_threads(1)
    config.step_memory_limit = "1GiB"  # type: ignore[attr-defined]
    # The cost is for each compiled call, so small blocks, one by one, show it best.
    model, tokens = LanguageModel(vocabulary=512), torch.randint(512, (1, 512))
    for layer in model.layers:
        layer.compile(backend="aot_eager")
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        model(tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    def unwatched() -> None:
        with (
            # With a limit set, the optimizer's step would start a new controller.
            config.patch(step_memory_limit=None),
            mock.patch.object(hooks, "_controller", None),
            mock.patch.object(step_calls, "is_being_traced", lambda: True),
        ):
            step()

    for _ in range(5):
        step()
    with torch.compiler.set_stance("fail_on_recompile"):
        ratio = paired_ratio(*taking_turns([step, unwatched], 200))
    print(f"{machine()}, one thread: {ratio_text(ratio, 3)}")


if __name__ == "__main__":
    main()
