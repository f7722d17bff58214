import shutil
import subprocess

import pytest
from test_layout import PACKAGE, relative_imports

import check_patches
import make_patches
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


def test_the_papers_method_comes_first_is_short_and_passes_alone(installed):
    sources = make_patches.read_sources()
    first = [source.name for source in sources[:2]]
    assert first == ["hirschberg-off-by-one", "hirschberg-solver"]
    assert make_patches.needs(sources, first[1]) == set(first)
    edits = read_edits(series_for(installed.version))
    source = [e for e in edits if first[1] in e.patch and e.path.startswith("torch/")]
    assert sum(edit.after.count("\n") for edit in source) <= 400
    assert check_patches.passes(installed, first[1])


def test_each_fix_has_tests_and_needs_only_other_fixes():
    """``make test-releases`` checks that those tests fail without the fix."""
    sources = make_patches.read_sources()
    fixes = {source.name: source for source in sources if source.is_fix}
    assert len(fixes) >= 10
    for name, source in fixes.items():
        assert make_patches.needs(sources, name) <= set(fixes)
        assert any("/test_" in path for path in source.headers["Adds"]), name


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

    # A later patch has a hunk for this file, which then no longer matches.
    next(tmp_path.rglob("knapsack_hirschberg.py")).write_text("")
    with pytest.raises(SystemExit, match="knapsack_hirschberg.py must have, once"):
        make_patches.main([], tmp_path)
