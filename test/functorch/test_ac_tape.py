# Owner(s): ["module: functorch"]
import contextlib
import gc
import unittest

import torch
import torch.nn.functional as F
from ac_budget_utils import measured_peak
from torch import nn
from torch._functorch import config
from torch._functorch._activation_checkpointing.memory_model.graph import (
    MemoryGraph,
    Op,
    Phase,
)
from torch._functorch._activation_checkpointing.search.ladder import ladder_of
from torch._functorch._activation_checkpointing.units.tape import saved
from torch._functorch._activation_checkpointing.units.tape.blocks import (
    find_blocks,
)
from torch.testing._internal.common_utils import run_tests, TestCase
from torch.utils.checkpoint import checkpoint


LOWEST = {"step_memory_offload": False, "step_memory_limit": "lowest"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 128), nn.Linear(128, 32)
        self.norm, self.calls = nn.BatchNorm1d(32), 0

    def forward(self, x):
        self.calls += 1
        return x + self.down(F.dropout(F.gelu(self.up(self.norm(x))), 0.1))


def train(run=lambda model, x: model(x)):
    """The peak of a forward and a backward, and all that they leave."""
    torch.manual_seed(0)
    gc.collect()
    model = nn.Sequential(*(Block() for _ in range(8)))
    peak = measured_peak(lambda: run(model, torch.randn(512, 32)).sum().backward())
    tensors = *(p.grad for p in model.parameters()), *model.buffers(), torch.rand(1)
    return peak, [t.tolist() for t in tensors], [block.calls for block in model]


def checkpointed(model, x):
    for block in model:
        x = checkpoint(block, x, use_reentrant=False)
    return x


@unittest.skipUnless(saved.IS_SUPPORTED, "needs SavedTensor.unpack_hook")
class TestTape(TestCase):
    def test_it_has_eager_modes_bits_at_checkpointings_peak(self):
        (eager, *want), (rival, *_) = train(), train(checkpointed)
        with config.patch(LOWEST):
            peak, *got = train()
        self.assertTrue(got == want)
        self.assertLessEqual(peak, min(1.01 * rival, eager / 2))

    def test_an_edit_in_place_is_still_rejected(self):
        for settings in ({}, LOWEST):
            model, hidden = nn.Sequential(Block(), Block()), []
            model[0].up.register_forward_hook(lambda *call: hidden.append(call[-1]))  # noqa: B023
            with config.patch(settings):
                loss = model(torch.randn(512, 32)).sum()
                hidden[0].detach().zero_()
                with self.assertRaisesRegex(RuntimeError, "an inplace operation"):
                    loss.backward()

    def test_a_backward_after_the_limit_is_gone(self):
        def run(settings, model, x):
            with config.patch(settings) if settings else contextlib.nullcontext():
                y = model(x)
            model[0].up.bias.data.add_(1)
            return y

        want = train(lambda *call: run({}, *call))
        self.assertTrue(train(lambda *call: run(LOWEST, *call))[1:] == want[1:])


class TestBlocks(TestCase):
    def test_containers_are_looked_through_and_rows_inside_blocks_are_found(self):
        class Stack(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.ModuleList([Block(), Block(), Block()])

        stages = nn.Sequential(*(nn.Sequential(Block(), Block()) for _ in "ab"))
        stacks = [Stack(), Stack()]
        model = nn.ModuleDict({"stages": stages, "a": stacks[0], "b": stacks[1]})
        outer, inner = find_blocks(model)
        self.assertEqual(outer, set(map(id, (*stages[0], *stages[1], *stacks))))
        self.assertEqual(inner, {id(b): 2 for s in stacks for b in s.layers})


class TestLadder(TestCase):
    def test_what_takes_no_flops_goes_first_and_results_of_one_op_together(self):
        graph, last = MemoryGraph(), ()
        for sizes, flops, cost in (([8, 1], 90, 1), ([8], 0, 5), ([2], 10, 1)):
            outputs = graph.add_outputs(sizes)
            graph.ops.append(Op(Phase.FORWARD, last, outputs, flops=flops, cost=cost))
            last = outputs[:1]
        graph.savable = frozenset(range(4))
        graph.ops += (Op(Phase.BACKWARD, (buffer,), ()) for buffer in (3, 2, 1, 0))
        self.assertEqual(
            list(map(tuple, ladder_of(graph))),
            [((2,), 8, 0, 5), ((3,), 2, 10, 1), ((0, 1), 9, 90, 1)],
        )


if __name__ == "__main__":
    run_tests()
