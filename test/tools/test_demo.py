import re


def test_demo_runs_the_solver_and_lowers_the_peak(tool, tmp_path):
    result = tool("demo", cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "dp_knapsack_sliding_hirschberg ran on" in result.stdout
    rows = re.findall(r"^(.+?) +([\d.]+) MiB +([\d.]+) MiB", result.stdout, flags=re.M)
    saved = {label: float(size) for label, size, _ in rows}
    peak = {label: float(size) for label, _, size in rows}
    assert saved["our Hirschberg, budget 0.2"] < 0.25 * saved["no budget"]
    assert peak["peak planner, budget 0.2"] < peak["stock dp, budget 0.2"]
    assert "step_memory_limit: planned a peak" in result.stderr
