"""Logits that nothing reads take no memory, on a device too small to hold them."""

import pytest
import torch
import torch.nn.functional as F
from driving import lines_if_all_is_the_same, stack, train
from loops import complaints, MIB, set_limit
from torch import nn
from torch._functorch._activation_checkpointing.memory.calls import OpCall

from benchmarks.language_model import LanguageModel
from torch_knapsack import auto


TOKENS, WORDS, LIMIT = (4, 256), 1024, 3 * MIB


class Model(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.tokens, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS)
        self.blocks = stack(device, count=2)
        self.to(device.name)

    def forward(self, ids, has_loss=False):
        logits = self.head(self.blocks(self.tokens(ids)))
        if not has_loss:
            return logits
        return logits, F.cross_entropy(logits.flatten(0, 1), ids.flatten())


def fits(device, script):
    assert 4 * TOKENS[0] * TOKENS[1] * WORDS > LIMIT
    lines, messages = lines_if_all_is_the_same(script, LIMIT, device)
    assert complaints(messages) == [] and not any("eager," in line for line in lines)


def ids_on(device):
    return torch.randint(WORDS, TOKENS).to(device.name)


def test_the_loss_and_the_accuracy_are_in_the_loop(device):
    def script():
        model, kept, right = Model(device), [], []

        def loss_of(step):
            for logits, ids in kept:  # from before the update
                right.append((logits.argmax(-1) == ids).sum().item())
            kept[:] = [(logits := model(ids := ids_on(device)), ids)]
            shifted = logits[:, :-1].float().contiguous()
            return F.cross_entropy(shifted.view(-1, WORDS), ids[:, 1:].flatten())

        return train(model, loss_of), right

    fits(device, script)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_model_returns_them_beside_its_loss_and_evaluates_first(
    device, is_compiled
):
    runs = []

    def script():
        model = run = Model(device)
        if is_compiled and runs:
            run = torch.compile(model, backend="aot_eager")
        with torch.inference_mode():
            runs.append(run(ids_on(device), True)[1].item())
        kept = [None]

        def loss_of(step):
            kept[0], loss = run(ids_on(device), True)
            return loss

        trained, last = train(model, loss_of), kept[0][:, -1].detach()
        return runs[-1], trained, last[0].tolist(), torch.tensor(last.cpu().tolist())

    fits(device, script)


@pytest.mark.only_on("cpu")
def test_the_backward_of_attention_runs_once(device):
    def counting(call):
        if "attention_for_cpu_backward" in call.op.name():
            elements.append(call.args[0].numel())
        return on_device(call)

    elements, on_device = [], OpCall._on_device
    OpCall._on_device = counting
    set_limit(5 * MIB // 2)
    auto.install()
    LanguageModel(2, 64, 256)(torch.randint(256, (1, 1024))).backward()
    assert sum(elements) == 2 * 1024 * 64
