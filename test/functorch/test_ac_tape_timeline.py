# Owner(s): ["oncall: pt2"]
import random
from unittest import mock

from torch._functorch._activation_checkpointing.plan import timeline
from torch._functorch._activation_checkpointing.plan.hiding import (
    Dropped,
    Pass,
    step_seconds,
)
from torch._functorch._activation_checkpointing.plan.timeline import Event, Timeline
from torch.testing._internal.common_utils import run_tests, TestCase


PASSES = [*range(100, 300), *range(299, 99, -1)]
STEP = [*PASSES, *PASSES, *range(1000, 1200)]


def share_foretold(line, labels):
    """Of the uses, each of which is asked about ten uses before it comes."""
    right = 0
    for label, later in zip(labels, labels[10:] + labels[:10]):
        line.use(label, 0)
        place, event = line.next_event(later)
        right += line.is_following and event == Event.USE and place < line.cursor + 30
    return right / len(labels)


class TestTimeline(TestCase):
    def test_it_tells_micro_batches_apart(self):
        line = Timeline()
        share_foretold(line, STEP)
        line.end_step()
        self.assertGreater(share_foretold(line, STEP), 0.98)

    def test_it_needs_no_steps(self):
        line, call = Timeline(), list(range(200))
        share_foretold(line, call * 2)
        self.assertEqual(share_foretold(line, call * 3), 1)

    def test_it_follows_steps_that_differ(self):
        line, rng = Timeline(), random.Random(0)
        for _ in range(4):
            labels = [n if rng.random() < 0.9 else -rng.randrange(10**6) for n in STEP]
            share = share_foretold(line, [n for n in labels if rng.random() < 0.95])
            line.end_step()
        self.assertGreater(share, 0.7)

    def test_a_long_step_keeps_its_update(self):
        line, step = Timeline(), [*PASSES * 12, *range(1000, 1200)]
        with mock.patch.object(timeline, "_MOST_USES", 2000):
            for _ in range(2):
                share_foretold(line, step[:-200])
                share = share_foretold(line, step[-200:])
                line.end_step()
        self.assertLessEqual(len(line), 2000)
        self.assertGreater(share, 0.85)

    def test_the_rise_of_the_demand(self):
        line, rng = Timeline(), random.Random(0)
        demands = [rng.randrange(10**6) for _ in range(500)]
        for label, demand in enumerate(demands):
            line.use(label, demand)
        for _ in range(200):
            line.cursor, end = sorted(rng.sample(range(1, 500), 2))
            rise = max(demands[line.cursor : end + 1]) - demands[line.cursor - 1]
            self.assertEqual(line.rise_until(end), max(rise, 0))

    def test_only_what_the_link_cannot_hide_is_recomputed(self):
        def best(rate):
            passes = Pass(1, 0, 100 / rate), Pass(2, 100 / rate, 0)

            def seconds(size):
                other = Dropped(size, size / 200)
                return step_seconds(*passes, (rate, rate), 1, Dropped(0, 0), other)

            return min(range(101), key=seconds)

        self.assertEqual([best(rate) for rate in (200, 40, 1)], [0, 60, 100])


if __name__ == "__main__":
    run_tests()
