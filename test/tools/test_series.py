import shutil
import subprocess
from collections import Counter

import pytest
from test_layout import PACKAGE, relative_imports

import check_patches
import make_patches
import overlay_stages
from torch_knapsack import cli
from torch_knapsack.install import is_current, patched_sources
from torch_knapsack.series import read_edits, series_for
from torch_knapsack.target import find_target


def git(tree, *args):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run(["git", *identity, *args], cwd=tree, check=True)


@pytest.mark.parametrize("route", ["git am", "patch"])
def test_every_route_installs_the_same_bytes(tree, tmp_path, installed, route):
    (tree / "test/functorch").mkdir(parents=True)
    target = find_target(tree)
    wanted = patched_sources(target)[1]
    assert (
        cli.main(["export", str(tmp_path / "out"), "--torch", installed.version]) == 0
    )
    patches = sorted((tmp_path / "out").iterdir())
    if route == "git am":
        git(tree, "init", "-q")
        git(tree, "add", ".")
        git(tree, "commit", "-qm", "stock")
        git(tree, "am", "-q", *patches)
    else:
        for patch in patches:
            subprocess.run(["patch", "-p1", "-sF0", "-i", patch], cwd=tree, check=True)
    assert is_current(target, wanted)


def test_each_patch_imports_with_only_what_it_requires(installed, tmp_path):
    """``make test-releases`` also runs each patch's own tests in this way."""
    series = series_for(installed.version).name
    for source in make_patches.read_sources():
        if source.belongs_to(series):
            view = tmp_path / source.name
            assert check_patches.stage(installed, source.name, view)
            package = view / PACKAGE
            for file in package.rglob("*.py"):
                for module in relative_imports(file):
                    assert module.with_suffix(".py").exists() or module.is_dir(), (
                        f"{source.name}: {file.name} imports {module.name}"
                    )


def test_the_papers_solver_comes_first_and_passes_alone(installed, monkeypatch):
    monkeypatch.setenv("CI", "true")
    sources = make_patches.read_sources()
    first = [source.name for source in sources[:2]]
    assert first == ["hirschberg-off-by-one", "hirschberg-solver"]
    assert make_patches.needs(sources, first[1]) == set(first)
    assert check_patches.check(installed, first[1], run_tests=True)


def test_the_planner_comes_in_patches_that_can_be_reviewed(installed):
    added = Counter()
    for edit in read_edits(series_for(installed.version)):
        if edit.path.startswith("torch/") and "hirschberg" not in edit.patch:
            added[edit.patch] += len(list(filter(None, edit.after.splitlines())))
    assert {patch: lines for patch, lines in added.items() if lines > 620} == {}


def test_a_patch_owns_whole_statements():
    text = (
        "a = 1\n\n# why\nif b:\n    c(\n        1,\n    )\n\nd = (\n    b,\n    2,\n)\n"
    )
    rest = overlay_stages.without(text.splitlines(keepends=True), r"\bb\b")
    assert "".join(rest) == "a = 1\n\nd = (\n    2,\n)\n"


def test_export_refuses_to_mix_series(tmp_path, capsys):
    assert cli.main(["export", str(tmp_path), "--torch", "2.9.1"]) == 0
    assert cli.main(["export", str(tmp_path), "--torch", "2.16"]) == 1
    assert "already holds other patches" in capsys.readouterr().err


def test_stale_patches_are_noticed(tmp_path):
    for folder in ("patches", "torch_overlay", "test/functorch"):
        shutil.copytree(make_patches.ROOT / folder, tmp_path / folder)
    assert make_patches.main(["--check"], tmp_path) == 0
    with next(tmp_path.rglob("knapsack_hirschberg.py")).open("a") as stream:
        stream.write("# changed\n")
    assert make_patches.main(["--check"], tmp_path) == 1
    assert make_patches.main([], tmp_path) == 0
    assert make_patches.main(["--check"], tmp_path) == 0
