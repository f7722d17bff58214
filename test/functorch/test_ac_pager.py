# Owner(s): ["module: functorch"]
import gc
import random
from fractions import Fraction
from unittest import mock

import torch
from ac_budget_utils import measured_peak
from torch import nn
from torch._functorch import config
from torch._functorch._activation_checkpointing.memory import host, limits
from torch._functorch._activation_checkpointing.memory.limits import Policy
from torch._functorch._activation_checkpointing.memory.pager import Pager
from torch._functorch._activation_checkpointing.session import session
from torch.testing._internal.common_utils import run_tests, TestCase


MIB, CPU, CUDA = 2**20, torch.device("cpu"), torch.device("cuda:1")


def train():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(128, 128), nn.GELU()) for _ in range(16))
    )
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    for _ in range(3):
        model(torch.randn(64, 128)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [
        (parameter.tolist(), parameter._version) for parameter in model.parameters()
    ]


class TestPager(TestCase):
    def test_a_model_larger_than_the_limit_trains_with_the_same_bits(self):
        want, got = train(), []
        gc.collect()
        with config.patch(step_memory_limit=MIB // 2):
            peak = measured_peak(lambda: got.append(train()))
        self.assertTrue(got == [want])
        self.assertLessEqual(peak, MIB // 2)
        self.assertIsNone(session.current())

    def test_the_ledger_counts_each_storage_once(self):
        gc.collect()
        with config.patch(step_memory_limit="1GiB"):
            pager = session.current().pagers.of(CPU)
            before = pager.level
            views = torch.empty(MIB, dtype=torch.uint8).chunk(4)
            weight = nn.Parameter(torch.ones(1000))
            weight.square().sum().backward()
            self.assertEqual(pager.level - before, MIB + 8000)
            del views, weight
            self.assertEqual(pager.level, before)

    def test_blocks_never_overlap_and_freed_ones_join(self):
        rng, memory, held = random.Random(0), host.MappedFiles(), []
        for _ in range(2000):
            if held and rng.random() < 0.48:
                memory.free(held.pop(rng.randrange(len(held))))
            else:
                held.append(memory.allocate(rng.randint(1, 2**16)))
            spans = sorted((b.slab, b.start, b.start + b.size) for b in held)
            self.assertTrue(
                all(a[0] < b[0] or a[2] <= b[1] for a, b in zip(spans, spans[1:]))
            )
        self.assertFalse(any(block.start % host.ALIGNMENT for block in held))
        for block in held:
            memory.free(block)
        self.assertEqual(len(memory._free), len(memory._slabs))

    def test_a_device_with_no_statistics(self):
        with self.assertRaisesRegex(RuntimeError, "torch.mps has none"):
            Pager(torch.device("mps"), Policy("auto"))

    def test_the_limit_and_the_target_on_an_accelerator(self):
        def read(value, expandable=True):
            memory = limits.DeviceMemory(capacity=950 * MIB, total=1000 * MIB)
            with mock.patch.multiple(
                limits,
                memory_of=lambda *_: memory,
                expand_segments=lambda _: expandable,
            ):
                limit = limits.read_limit(Policy(value), CUDA, 0)
            return [limit.size / MIB, limit.target / MIB]

        self.assertEqual(read(Fraction(9, 10)), [900, 855])
        for value in ("auto", "lowest", 2**30):
            self.assertEqual(read(value), [950, 902.5])
        self.assertEqual(read("auto", expandable=False), [950, 760])
        self.assertEqual(read(100 * MIB, expandable=False), [100, 95])


if __name__ == "__main__":
    run_tests()
