# Owner(s): ["module: functorch"]
import math
import random

from torch._functorch._activation_checkpointing.peak_limit import (
    format_peak_limit,
    parse_peak_limit,
)
from torch.testing._internal.common_utils import run_tests, TestCase


class TestPeakLimit(TestCase):
    def error(self, value):
        with self.assertRaises(RuntimeError, msg=repr(value)) as caught:
            parse_peak_limit(value)
        return str(caught.exception)

    def test_accepted_forms(self):
        for value, size in (
            (6 * 2**30, 6 * 2**30),
            (6e9, 6 * 10**9),
            ("6GiB", 6 * 2**30),
            ("6 gb", 6 * 10**9),
            (" 512MiB\n", 2**29),
            ("1.5\N{NO-BREAK SPACE}KiB", 1536),
            (".5TB", 5 * 10**11),
            ("6e9", 6 * 10**9),
            ("6000000000", 6 * 10**9),
            ("100 B", 100),
        ):
            self.assertTrue(parse_peak_limit(value) == size, value)

    def test_refused_forms_show_the_accepted_ones(self):
        for value in (
            *("", "lots", "6", "6G", "1,5GiB", "6,000MB", "-1GiB", "0GiB", "50%"),
            *(
                "6 Gbit",
                "6GiB 512MiB",
                "nan",
                0,
                -1,
                0.5,
                True,
                math.nan,
                math.inf,
                [6],
            ),
        ):
            self.assertIn("such as '6GiB' or '6 gb'", self.error(value))

    def test_hints(self):
        self.assertIn("could mean 6GB or 6GiB", self.error("6g"))
        self.assertIn("no unit", self.error("24"))
        self.assertIn("set activation_memory_budget", self.error(0.5))

    def test_a_formatted_size_is_a_limit_that_admits_it(self):
        self.assertEqual(format_peak_limit(41 * 2**20 + 1), "41.1MiB")
        rng = random.Random(0)
        for _ in range(2000):
            size = int(2 ** rng.uniform(1, 45))
            self.assertTrue(
                size <= parse_peak_limit(format_peak_limit(size)) <= 1.01 * size
            )


if __name__ == "__main__":
    run_tests()
