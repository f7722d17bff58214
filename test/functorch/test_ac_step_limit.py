# Owner(s): ["module: functorch"]
import gc
import subprocess
import sys

import torch
from ac_budget_utils import measured_peak
from ac_planner_utils import planner_warnings
from torch import nn
from torch._functorch import config
from torch._functorch._activation_checkpointing.session import session
from torch.testing._internal.common_utils import run_tests, TestCase


def train(backend):
    """The parameters after five steps, and the bytes that the last one allocated."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    layers = (
        nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)) for _ in "abcd"
    )
    model = nn.Sequential(*layers)
    run = nn.Sequential(*(torch.compile(layer, backend=backend) for layer in model))
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        run(torch.randn(1024, 32, requires_grad=True)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(4):
        step()
    peak = measured_peak(step)
    return list(model.parameters()), peak


@config.patch(enable_autograd_cache=False)
class TestStepLimit(TestCase):
    def test_a_step_takes_less_and_trains_the_same(self):
        want, default = train("aot_eager")
        gc.collect()
        room = int(0.75 * default)
        # Other tests may have left tensors behind, which the limit counts too.
        with config.patch(step_memory_limit="1GiB"):
            limit = session.current().pagers.of(torch.device("cpu")).level + room
        with config.patch(step_memory_limit=limit), planner_warnings() as messages:
            got, peak = train("aot_eager")
        self.assertEqual(got, want)
        self.assertTrue(0.7 * room < peak < room, (peak, room))
        self.assertRegex(messages[-1], r"planned a peak of .*, redoing \d+%")

    def test_a_loop_in_which_no_step_ends(self):
        code = (
            "import torch, torch._functorch.config as c; c.step_memory_limit = '1GB';"
            "model = torch.compile(torch.nn.Linear(2, 2), backend='aot_eager');"
            "model(torch.ones(2)).sum().backward()"
        )
        command = [sys.executable, "-c", code]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        self.assertRegex(result.stderr, "no step was seen to end.*end_step")


if __name__ == "__main__":
    run_tests()
