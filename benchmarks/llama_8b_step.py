"""Estimate the plan for a full fine-tune of a Llama 3 8B shape, in bfloat16 with AdamW.

The frontiers of a block and of the loss come from their real graphs, on fake CUDA
tensors. Nothing runs, so the step that would be measured is written out by hand.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch_knapsack


torch_knapsack.activate()

from . import fake_cuda  # noqa: E402


# isort: split

import torch  # noqa: E402
from torch._functorch._activation_checkpointing.graphs.sizes import Sizes  # noqa: E402
from torch._functorch._activation_checkpointing.peak.space import MANY_CALLS, PlanSpace  # noqa: E402
from torch._functorch._activation_checkpointing.planner import Planner  # noqa: E402
from torch._functorch._activation_checkpointing.step import measured, pieces  # noqa: E402
from torch._functorch._activation_checkpointing.step.choosing import plan_step  # noqa: E402
from torch._functorch._activation_checkpointing.step.planning import Evidence, Frontier  # noqa: E402
from torch._functorch._activation_checkpointing.step.prices import ACCELERATOR_LINK  # noqa: E402
from torch._functorch._activation_checkpointing.step.sharing import Share  # noqa: E402

from .common import markdown_table  # noqa: E402
from .language_model import LanguageModel  # noqa: E402


GIB, RESERVE = 2**30, 0.05


def frontier_of(forward: Callable[[], Any]) -> Frontier:
    found, choose = [], Planner.choose

    def survey(planner: Any) -> Any:
        saved = choose(planner)
        space = PlanSpace(planner.joint, Sizes(planner.joint.graph), 0, False)
        plans = list(dict.fromkeys(space.frontier() + space.frontier(MANY_CALLS)))
        flops = space.forward_flops
        found.append(Frontier(plans, Share(plans[0]), None, 1, flops, can_move=True))
        return saved

    with mock.patch.object(Planner, "choose", survey):
        fake_cuda.partition(forward)
    return found[0]


def size_of(module: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def evidence_for(model: Any, length: int) -> Evidence:
    with fake_cuda.fake_cuda():
        x = torch.zeros(1, length, model.embed.embedding_dim, requires_grad=True)
        tokens = torch.zeros(1, length, dtype=torch.long)
    frontiers = {
        "block": frontier_of(lambda: model.layers[0](x)),
        "loss": frontier_of(lambda: model.summed_loss(x, tokens)),
    }
    size, layers = size_of(model), len(model.layers)
    step = measured.MeasuredStep(3 * size, calls=Counter(block=layers, loss=1))

    def add(waiting: int, graph: str, in_backward: bool, gradients: int) -> None:
        """Each waiting block's input is loose. The running call's own has to stay."""
        moment = measured.Moment((("block", waiting),), graph, in_backward)
        outside = step.resident + gradients + x.nbytes
        step.add(moment, measured.Sample(outside, gradients, 0, waiting * x.nbytes))

    for in_backward in (False, True):
        add(layers, "loss", in_backward, 0)
        for waiting in range(layers):
            later = size_of(model.head) + size_of(model.layers[waiting + 1 :])
            add(waiting, "block", in_backward, later * in_backward)
    least = pieces.least_needs(torch.optim.AdamW(model.parameters()), moves=True)
    update = measured.Sample(4 * size + least, size, if_whole=size - least)
    step.add(measured.Moment(), update)
    return Evidence([step], frontiers, step.resident, 2 * size, ACCELERATOR_LINK)


def row(evidence: Evidence, device: int) -> list[str]:
    plan = plan_step(evidence, target := int(device * GIB * (1 - RESERVE)))
    fastest = plan_step(evidence, 2**62).time()
    peak = f"{plan.peak() / GIB:.1f}" + ", too much" * (plan.peak() > target)
    return [
        peak,
        f"{plan.share_redone(evidence.frontiers):.0%}",
        *(f"{size / GIB:.1f}" for size in (plan.moved(), plan.parked)),
        f"{fastest:.2f}",
        f"{plan.seconds(evidence.link) / fastest - 1:.0%}",
    ]


def main() -> None:
    torch.set_default_dtype(torch.bfloat16)
    torch.nn.functional.scaled_dot_product_attention = fake_cuda.attention("flash")
    with fake_cuda.fake_cuda():
        model = LanguageModel(32, 4096, 128_256, heads=32, kv_heads=8)
    rows = []
    for length in (4096, 32_768):
        evidence = evidence_for(model, length)
        rows += [[str(length), str(size), *row(evidence, size)] for size in (40, 80)]
    header = ["Tokens", "Device, GiB", "Peak", "Redone", "Saved tensors moved"]
    header += ["State parked", "Seconds with no limit", "Slower"]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
