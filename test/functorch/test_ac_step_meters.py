# Owner(s): ["module: functorch"]
import gc
from unittest import mock

import torch
from torch._functorch._activation_checkpointing.step.census import take_census
from torch._functorch._activation_checkpointing.step.meters import (
    AcceleratorMeter,
    CpuMeter,
)
from torch._functorch._activation_checkpointing.step.settings import (
    read_step_limit,
    read_step_reserve,
)
from torch.testing._internal.common_utils import (
    run_tests,
    TestCase,
)


MIB, CUDA = 2**20, torch.device("cuda:1")


def block(size):
    return torch.empty(size, dtype=torch.uint8)


class TestMeters(TestCase):
    def setUp(self):
        super().setUp()
        gc.collect()

    def test_the_census_counts_each_storage_once(self):
        before = take_census("cpu")
        weight = torch.nn.Parameter(torch.ones(1000))
        optimizer = torch.optim.SGD([weight], momentum=0.9)
        weight.square().sum().backward()
        optimizer.step()
        views = block(MIB).chunk(4)
        after = take_census("cpu")
        grown = [after[field] - before[field] for field in range(3)]
        self.assertEqual(
            grown, [views[0].untyped_storage().nbytes() + 12_000, 4000, 4000]
        )

    def test_the_cpu_meter_sees_peaks_between_marks(self):
        meter = CpuMeter()
        self.assertTrue(meter.start(()))
        meter.mark(0)
        kept = block(MIB)
        block(3 * MIB)
        meter.mark(1)
        del kept
        meter.mark(2)
        readings = meter.stop()
        base = readings[0].level
        above = [(r.level - base, r.peak - base) for r in readings.values()]
        self.assertEqual(above, [(0, 0), (MIB, 4 * MIB), (0, MIB)])

    def test_the_cpu_meter_makes_way_for_the_users_profiler(self):
        meter = CpuMeter()
        meter.start(())
        with torch.profiler.profile() as profiler:
            self.assertFalse(CpuMeter().start(()))
            torch.ones(2).sin()
        self.assertIsNone(meter.stop())
        self.assertIn("aten::sin", [event.name for event in profiler.events()])

    def test_growth_on_the_cpu(self):
        meter = CpuMeter()
        meter._STEPS_PER_CENSUS = 1
        level = meter.level()
        self.assertIsNone(meter.grown_past(level + 4 * MIB))
        extra = block(8 * MIB)
        self.assertEqual(meter.grown_past(level + 4 * MIB), level + extra.nbytes)

    def test_the_accelerator_meter_resets_the_peak_only_while_it_records(self):
        backend = mock.Mock(**{"memory_allocated.return_value": 5})
        backend.max_memory_allocated.return_value = 9
        meter = AcceleratorMeter(backend, 1)
        self.assertEqual(
            [meter.new_peak(), meter.new_peak(), meter.grown_past(4)], [9, 0, 5]
        )
        backend.reset_peak_memory_stats.assert_not_called()
        meter.start(())
        meter.mark(3)
        self.assertEqual(meter.stop(), {3: (5, 9)})
        self.assertEqual({call.args for call in backend.method_calls}, {(1,)})

    def test_a_share_of_an_accelerator(self):
        card = mock.Mock(total_memory=1000 * MIB)
        with mock.patch.object(torch.cuda, "get_device_properties", return_value=card):
            self.assertEqual(read_step_limit(" 90 %", CUDA), 900 * MIB)
        with self.assertRaisesRegex(RuntimeError, "runs on the CPU"):
            read_step_limit("90%", torch.device("cpu"))
        with self.assertRaisesRegex(RuntimeError, "step_memory_limit must be.*'90%'"):
            read_step_limit(0.9, CUDA)

    def test_the_reserve(self):
        self.assertEqual(
            [read_step_reserve(v, CUDA) for v in (None, 0, 0.2)], [0.05, 0, 0.2]
        )
        for value in (1, -0.1, "5%"):
            with self.assertRaisesRegex(RuntimeError, "step_memory_reserve must be"):
                read_step_reserve(value, CUDA)


if __name__ == "__main__":
    run_tests()
