import json
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import pytest
from torch._functorch._activation_checkpointing.units.tape.saved import IS_SUPPORTED

from torch_knapsack import cli, report_plots
from torch_knapsack.report import load_report


STORED = Path(__file__).with_name("report_v1.json")
ODD_NAME = "caf\xe9 $\\frac{$ <b>\x1b[2J\n"
TRAIN = f"""
import sys
import torch
from torch import nn

def layer():
    return nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))

model = nn.Sequential()
model.add_module("layers", nn.Sequential(*(layer() for _ in range(4))))
model.add_module({ODD_NAME!r}, layer())
step = torch.compile(model, backend="aot_eager", dynamic=False)
for batch in (512, 256):
    step(torch.ones(batch, 32)).sum().backward()
    print("stepped", flush=True)
sys.exit(3)
"""


@pytest.fixture
def explain(tool, tmp_path):
    def run(script, *options):
        (tmp_path / "train.py").write_text(script, encoding="utf-8")
        return tool("explain", *options, "--", "python", "train.py", cwd=tmp_path)

    return run


def test_a_script_that_trains_and_then_fails(explain, tmp_path):
    result = explain(TRAIN, "--out", "out")
    assert result.returncode == 3
    assert "exited with status 3; its reports so far are kept" in result.stdout
    step, first, _ = result.stdout.split("== Graph ")
    assert "== The step" in step and "[512, 32]" in step and "Fewer than two" in step
    assert len(first.splitlines()) <= 50
    for text in ("none ran: a budget of 1", "layers.*.1 (x4)", "peak_limit = "):
        assert text in first
    assert "caf\xe9 $\\frac{$ <b>\\x1b[2J\\n" in first and "\x1b" not in result.stdout

    reports = [load_report(file) for file in (tmp_path / "out").glob("*.json")]
    assert sorted(report["graph"] for report in reports) == ["0/0", "0/1", "step"]
    assert ODD_NAME + ".1" in {
        tensor["module"] for tensor in min(reports, key=lambda r: r["graph"])["tensors"]
    }
    assert len(list((tmp_path / "out").glob("*.png"))) == 6


def test_plan_only_stops_early_and_keeps_older_reports(explain, tmp_path):
    (tmp_path / "knapsack-reports").mkdir()
    shutil.copy(STORED, tmp_path / "knapsack-reports/graph-old.json")
    result = explain(TRAIN, "--plan-only")
    assert (result.returncode, result.stdout.count("== Graph")) == (0, 1)
    assert "stepped" not in result.stdout and "Only the first graph" in result.stdout
    assert len(list(tmp_path.glob("knapsack-reports/*.json"))) == 2


EAGER = """
import torch
from torch import nn
def block():
    return nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))
model = nn.Sequential(*(block() for _ in range(8)))
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    model(torch.ones(1024, 32)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.skipif(not IS_SUPPORTED, reason="torch 2.9")
def test_a_script_that_does_not_compile_gets_other_sizes(explain, tmp_path):
    def report(*options):
        assert explain(EAGER, *options).returncode == 0
        file = max(tmp_path.glob("knapsack-reports/*.json"), key=os.path.getmtime)
        return json.loads(file.read_text())

    smallest, middle, *_, largest = report()["sizes"]
    assert smallest["limit_bytes"] < largest["limit_bytes"] / 2
    assert smallest["share_redone"] > largest["share_redone"] == 0
    plan, step = map(report("--limit", middle["limit"]).get, ("plan", "time_axis"))
    times, *kinds = zip(*step["memory"])
    assert step["compute"] and not step["to_host"] and list(times) == sorted(times)
    assert 0.5 < max(map(sum, zip(*kinds))) / middle["limit_bytes"] <= 1
    assert plan["share_redone"] == pytest.approx(middle["share_redone"], abs=0.15)
    assert plan["moved_bytes"] == 0


def test_scripts_with_nothing_to_report(explain):
    result = explain("print('hello')")
    assert result.returncode == 0 and "trained nothing" in result.stdout
    result = explain(
        "import torch; torch.compile(torch.sin, backend='aot_eager')(torch.ones(2))"
    )
    assert result.returncode == 0 and "none has a backward pass" in result.stdout
    result = explain("import os; os.kill(os.getpid(), 9)")
    assert result.returncode == 128 + signal.SIGKILL and "signal 9" in result.stdout


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copy(STORED, tmp_path / "graph0.0-rank0.json"))


def test_a_version_1_report_still_opens(stored, capsys):
    assert cli.main(["show", str(stored)]) == 0
    out = capsys.readouterr().out
    for row in load_report(stored)["limits"]:
        assert f'activation_memory_peak_limit = "{row["limit"]}"' in out
    assert len(list(stored.parent.glob("*.png"))) == 2


def test_ranks_with_one_plan_are_shown_once(stored, capsys):
    other = {**load_report(stored), "rank": 1}
    stored.with_name("graph0.0-rank1.json").write_text(json.dumps(other))
    assert cli.main(["show", str(stored.parent)]) == 0
    out = capsys.readouterr().out
    assert out.count("By module") == 1 and "rank 1: the same plan as rank 0" in out


def test_without_matplotlib(stored, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert cli.main(["show", str(stored)]) == 0
    assert "pip install matplotlib" in capsys.readouterr().out


def test_module_names_are_not_typeset(stored):
    report = load_report(stored)
    report["at_peak"]["module"] = ODD_NAME
    figure = report_plots.timeline_figure(report)
    figure.savefig(stored.with_suffix(".png"))  # mathtext would raise on this name
    assert "$\\frac{$ <b>\\x1b" in figure.legends[0].get_texts()[-1].get_text()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:100], "is not a memory report"),
        (
            lambda text: text.replace('"format_version": 1', '"format_version": 2'),
            "newer",
        ),
        (
            lambda text: text.replace('"tensors"', '"other"'),
            "is a damaged memory report",
        ),
    ],
)
def test_unreadable_reports(stored, capsys, damage, cause):
    stored.write_text(damage(stored.read_text()))
    assert cli.main(["show", str(stored)]) == 1
    assert cause in capsys.readouterr().err


def test_one_damaged_report_does_not_hide_the_others(stored, capsys):
    cut, null = (stored.with_name(f"graph-{name}.json") for name in ("cut", "null"))
    cut.write_text(stored.read_text()[:100])
    null.write_text(json.dumps({**load_report(stored), "settings": None}))
    assert cli.main(["show", str(stored.parent)]) == 1
    captured = capsys.readouterr()
    assert captured.out.count("By module") == 1
    assert str(cut) in captured.err and str(null) in captured.err


def test_any_damage_to_a_report_is_shown_or_named(stored, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    rng, text, statuses = random.Random(0), stored.read_text(), set()
    junk = [None, True, -1, 0, 1e999, 10**400, "", "x\x1b", [], [None], {}, {"a": 1}]
    for _ in range(400):
        holder = report = json.loads(text)
        while True:
            key = rng.choice(
                list(holder) if isinstance(holder, dict) else range(len(holder))
            )
            if not (
                isinstance(holder[key], (dict, list))
                and holder[key]
                and rng.random() < 0.7
            ):
                break
            holder = holder[key]
        holder[key] = rng.choice(junk)
        stored.write_text(json.dumps(report))
        statuses.add(status := cli.main(["show", str(stored)]))
        captured = capsys.readouterr()
        assert "\x1b" not in captured.out and (
            status == 0 or stored.name in captured.err
        )
    assert statuses == {0, 1}


STEPS = """
import torch
from torch import nn

def layer():
    return nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32))

layers = nn.ModuleList(layer() for _ in range(6))
block = torch.compile(lambda layer, x: x + layer(x), backend="aot_eager")
optimizer = torch.optim.Adam(layers.parameters())
for _ in range(4):
    x = torch.ones(1024, 32, requires_grad=True)
    for layer in layers:
        x = block(layer, x)
    x.mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_the_step_comes_first_and_its_sizes_can_be_used(explain, tmp_path):
    def step_report(*options):
        result = explain(STEPS, "--out", options[-1], *options[:-1])
        assert result.returncode == 0, result.stderr
        assert result.stdout.lstrip().startswith("== The step")
        assert result.stdout.count("== Graph") == 1
        (file,) = (tmp_path / options[-1]).glob("graphstep*.json")
        return load_report(file)

    free = step_report("free")
    assert [(g["calls"], g["input_shapes"]) for g in free["graphs"]] == [
        (6, "[1024, 32]")
    ]
    assert free["breakdown"]["parameters"] == 6 * 4 * (2 * 32 * 256 + 256 + 32)
    assert sum(free["breakdown"].values()) == pytest.approx(
        free["measured_peak_bytes"], rel=0.01
    )
    row = free["sizes"][-2]
    limited = step_report("--limit", row["limit"], "limited")
    assert (
        limited["measured_peak_bytes"]
        <= row["limit_bytes"]
        < free["measured_peak_bytes"]
    )
    assert limited["plan"]["share_redone"] <= row["share_redone"]
