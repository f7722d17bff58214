# Owner(s): ["module: functorch"]
import gc
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from torch._functorch import config
from torch._functorch._activation_checkpointing.step import allocator, meters
from torch._functorch._activation_checkpointing.step.census import take_census
from torch._functorch._activation_checkpointing.step.meters import CpuMeter, meter_for
from torch._functorch._activation_checkpointing.step.settings import (
    LimitReader,
    read_step_reserve,
    read_step_settings,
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

    def started(self):
        meter = CpuMeter()
        self.addCleanup(meter.stop)
        return meter, meter.read()[0].level

    def test_the_cpu_meter_sees_peaks_between_marks(self):
        meter, base = self.started()
        kept = block(MIB)
        block(3 * MIB)
        meter.mark()
        del kept
        above = [(level - base, peak - base) for level, peak in meter.read()]
        self.assertEqual(above, [(MIB, 4 * MIB), (0, MIB)])

    def test_the_cpu_meter_sees_an_older_tensor_freed(self):
        older = block(MIB)
        meter, base = self.started()
        del older
        self.assertEqual(meter.read()[0].level, base - MIB)

    def test_an_older_tensor_counts_in_the_marks_before_it_is_freed(self):
        older = block(MIB)
        meter, base = self.started()
        meter.mark()
        del older
        self.assertEqual([level - base for level, _ in meter.read()], [0, -MIB])

    def test_an_older_storage_that_is_emptied_is_freed_once(self):
        older = block(MIB)
        meter, base = self.started()
        meters.free_storage(older.untyped_storage())
        meter.mark()
        del older
        self.assertEqual([level - base for level, _ in meter.read()], [-MIB, -MIB])

    def test_events_do_not_pile_up_between_readings(self):
        with mock.patch.object(meters, "_DRAIN_SECONDS", 0.001):
            meter, base = self.started()
        kept = block(MIB)
        block(2 * MIB)
        for _ in range(10_000):
            if meter._peak == base + 3 * MIB:
                break
            time.sleep(0.001)
        self.assertEqual(meter._peak, base + 3 * MIB)
        self.assertEqual(meter.read(), [(base + kept.nbytes, base + 3 * MIB)])

    def test_a_recount_finds_what_another_thread_did(self):
        meter, base = self.started()
        with ThreadPoolExecutor(1) as thread:
            kept = thread.submit(block, MIB).result()
        self.assertEqual((meter.read()[0].level, meter.recount()), (base, -kept.nbytes))

    def test_the_cpu_meter_makes_way_for_the_users_profiler(self):
        meter, _ = self.started()
        meter.mark()
        with torch.profiler.profile() as profiler:
            self.assertIsNone(meter.read())
            torch.ones(2).sin()
        self.assertEqual(len(meter.read()), 1)  # the mark is lost, which says so
        self.assertIn("aten::sin", [event.name for event in profiler.events()])

    def test_a_device_with_no_statistics(self):
        with self.assertRaisesRegex(RuntimeError, "torch.mps has none"):
            meter_for(torch.device("mps"))

    def limit(self, value, expandable=True, cached=0):
        memory = allocator.DeviceMemory(capacity=950 * MIB, total=1000 * MIB)
        with mock.patch.multiple(
            allocator, memory_of=lambda *_: memory, expand_segments=lambda _: expandable
        ):
            return [
                size / MIB
                for size in LimitReader(value, None, CUDA).read(0, cached)[:2]
            ]

    def test_the_limit_and_the_target_on_an_accelerator(self):
        self.assertEqual(self.limit(" 90 %"), [900, 855])
        for value in (" Auto", "lowest", "1GiB"):
            self.assertEqual(self.limit(value), [950, 902.5])
        self.assertEqual(self.limit("auto", expandable=False), [950, 760])
        self.assertEqual(self.limit("auto", False, cached=285 * MIB), [950, 665])
        self.assertEqual(self.limit("100MiB", expandable=False), [100, 95])

    def test_settings_that_are_refused(self):
        with self.assertRaisesRegex(RuntimeError, "runs on the CPU"):
            LimitReader("90%", None, torch.device("cpu"))
        with self.assertRaisesRegex(RuntimeError, "step_memory_limit must be.*'auto'"):
            LimitReader(0.9, None, CUDA)
        with (
            config.patch(step_memory_offload="False"),
            self.assertRaisesRegex(RuntimeError, "must be True or False"),
        ):
            read_step_settings()

    def test_the_reserve(self):
        self.assertEqual(
            [read_step_reserve(v, CUDA) for v in (None, 0, 0.2)], [0.05, 0, 0.2]
        )
        for value in (1, -0.1, "5%"):
            with self.assertRaisesRegex(RuntimeError, "step_memory_reserve must be"):
                read_step_reserve(value, CUDA)


if __name__ == "__main__":
    run_tests()
