import json
import subprocess
import sys
from pathlib import Path

from benchmarks import instances, solvers


ROOT = Path(__file__).parents[2]


def race(env, out, *options):
    command = [sys.executable, "-m", "benchmarks.solvers", "--out", out, *options]
    status = subprocess.run(command, cwd=ROOT, env=env, capture_output=True).returncode
    results = json.loads((out / "solvers.json").read_text())["results"]
    return status, {result["solver"]: result for result in results}


def test_a_report_can_be_replayed(plain_env, tmp_path):
    report = Path(__file__).with_name("report_v1.json")
    options = [
        "--suites",
        "graphs",
        "--graphs",
        report,
        "--solvers",
        "ours",
        "ours exact",
    ]
    status, results = race(plain_env, tmp_path, *options)
    assert status == 0 and results["ours"]["optimal"] and results["ours exact"]["fits"]
    assert "| ours exact | 1 of 1 | 1 | 0 |" in (tmp_path / "solvers.md").read_text(
        "utf-8"
    )


def test_a_cap_is_a_result_and_a_wrong_answer_fails(plain_env, tmp_path):
    file = tmp_path / "instance.json"
    instance = {
        "weights": [10**8] * 2,
        "values": [3, 4],
        "capacity": 10**8,
        "optimum": 5,
    }
    file.write_text(json.dumps(instance))
    options = ["--suites", "published", "--published", file, "--gib", "0.05"]
    status, results = race(plain_env, tmp_path, *options, "--solvers", "ours", "dp")
    assert (status, results["ours"]["value"]) == (1, 4)
    assert results["dp"]["failure"] == "memory"


def test_answers_are_checked_for_fit():
    instance = instances.from_integers("paper", "", [2, 3], [5, 7], capacity=4)
    assert solvers.judge(solvers.Job(instance, "dp"), [1]) == {"value": 7, "fits": True}
    for saved in ([0, 1], [0, 0]):
        assert not solvers.judge(solvers.Job(instance, "ilp"), saved)["fits"]
