from pathlib import Path

from torch_knapsack.report import load_report
from torch_knapsack.report_text import render


def test_stock_is_compared_by_time_where_the_report_has_it():
    report = load_report(Path(__file__).with_name("report_v1.json"))
    assert "% redone at budget" in render(report)
    for plan in report["stock"]:  # the fewest FLOPs need not be the fastest
        is_fastest = plan["budget"] == 0.3
        plan.update(
            peak_bytes=0, share_redone=is_fastest, slowdown=0.5 - is_fastest / 4
        )
    assert "25% slower at budget 0.3" in render(report)
