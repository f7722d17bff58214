# Owner(s): ["module: functorch"]
import math
import pickle
import random

from torch._functorch._activation_checkpointing.peak_limit import (
    format_peak_limit,
    parse_peak_limit,
    parse_size,
    PeakLimitError,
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
        for bare in ("24", 24, 6.5):
            self.assertIn("no unit", self.error(bare))
        self.assertIn("set activation_memory_budget", self.error(0.5))

    def test_any_text_is_read_or_refused(self):
        rng = random.Random(1)
        pieces = [*"0123456789..,e+- %_\n", "GiB", "mb", "b", "G", "\u0663", "9" * 5000]
        outcomes = set()
        for _ in range(5000):
            text = "".join(rng.choices(pieces, k=rng.randint(1, 5)))
            try:
                size = parse_size(text, "the limit", allow_share=True)
            except RuntimeError as error:
                self.assertTrue(str(error).startswith("the limit must be"))
                size = None
            else:
                self.assertTrue(0 < size <= 1 if "%" in text else size >= 1, text)
            outcomes.add(type(size).__name__)
        self.assertEqual(outcomes, {"int", "Fraction", "NoneType"})

    def test_numbers_with_units_read_exactly(self):
        rng = random.Random(2)
        for _ in range(1000):
            cents, power = rng.randint(1, 10**6), rng.randint(1, 4)
            base, unit = rng.choice([(1000, "B"), (1024, "iB")])
            unit = rng.choice(["", " "]) + "KMGT"[power - 1] + unit
            text = f"{cents // 100}.{cents % 100:02}{unit}"
            text = rng.choice([str.upper, str.lower, str])(text)
            self.assertTrue(parse_peak_limit(text) == cents * base**power // 100, text)

    def test_the_error_crosses_processes(self):
        error = PeakLimitError(1000, 2000, " More.")
        copy = pickle.loads(pickle.dumps(error))
        self.assertEqual((copy.limit, copy.lowest, str(copy)), (1000, 2000, str(error)))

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
