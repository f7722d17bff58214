import shutil
import subprocess

import pytest

import make_patches
from torch_knapsack import cli
from torch_knapsack.install import is_current, patched_sources
from torch_knapsack.series import apply_edits, read_edits, series_for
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


def test_each_patch_needs_only_what_it_says_it_requires(tree, installed):
    sources = {source.name: source for source in make_patches.read_sources()}
    edits = read_edits(series_for(installed.version))

    def needs(name):
        required = sources[name].headers.get("Requires", [])
        return {name}.union(*map(needs, required))

    for name in sources:
        names = needs(name)
        chosen = [e for e in edits if e.patch[5:].removesuffix(".patch") in names]
        stock = {edit.path: find_target(tree).read(edit.path) for edit in chosen}
        for path, data in apply_edits(chosen, stock).items():
            assert data != stock[path]
            compile(data, path, "exec")


def test_export_refuses_to_mix_series(tmp_path, capsys):
    assert cli.main(["export", str(tmp_path), "--torch", "2.9.1"]) == 0
    assert cli.main(["export", str(tmp_path), "--torch", "2.16"]) == 1
    assert "already holds other patches" in capsys.readouterr().err


def test_stale_patches_are_noticed(tmp_path):
    for folder in ("patches", "torch_overlay", "test/functorch"):
        shutil.copytree(make_patches.ROOT / folder, tmp_path / folder)
    assert make_patches.main(["--check"], tmp_path) == 0
    with next(tmp_path.rglob("knapsack_core.py")).open("a") as stream:
        stream.write("# changed\n")
    assert make_patches.main(["--check"], tmp_path) == 1
    assert make_patches.main([], tmp_path) == 0
    assert make_patches.main(["--check"], tmp_path) == 0
