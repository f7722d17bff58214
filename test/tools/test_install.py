import base64
import hashlib
import itertools
import json
import os
import py_compile
import shutil
from pathlib import Path
from unittest import mock

import pytest

from torch_knapsack import cli, files
from torch_knapsack.record import RECORD_PATH


PARTITIONERS = "torch/_functorch/partitioners.py"
CORE = "torch/_functorch/_activation_checkpointing/knapsack_internals/core.py"
OVERLAY = Path(__file__).parents[2] / "torch_overlay"


def contents(root):
    return {
        file.relative_to(root).as_posix(): (file.read_bytes(), file.stat().st_mode)
        for file in root.rglob("*")
        if file.is_file()
    }


@pytest.fixture
def do(tree, capsys):
    def run(action, status=0):
        assert cli.main([action, str(tree)]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run


def refused(do, tree, action):
    before = contents(tree)
    message = do(action, status=1)
    assert contents(tree) == before
    return message


def test_apply_installs_the_overlay_and_revert_restores_every_byte(tree, do):
    (tree / PARTITIONERS).chmod(0o640)
    stock = contents(tree)
    assert do("status").startswith("not applied")
    do("apply")
    patched = contents(tree)
    for file in OVERLAY.rglob("*.py"):
        assert patched[file.relative_to(OVERLAY).as_posix()][0] == file.read_bytes()
    assert patched[PARTITIONERS][1] == stock[PARTITIONERS][1]
    assert not (tree / "test").exists()
    assert do("status").startswith("applied:")
    assert do("apply").startswith("already applied")
    assert contents(tree) == patched
    do("revert")
    assert contents(tree) == stock
    assert do("revert").startswith("nothing to revert")


def test_a_checkout_gets_the_tests(tree, do, installed):
    (tree / "test/functorch").mkdir(parents=True)
    (tree / "torch/version.py").unlink()
    (tree / "version.txt").write_text(installed.version.split("+")[0] + "a0\n")
    stock = contents(tree)
    do("apply")
    assert (tree / "test/functorch/test_ac_knapsack_hirschberg.py").is_file()
    do("revert")
    assert contents(tree) == stock


def test_crlf_files_stay_crlf(tree, do):
    for file in tree.rglob("*.py"):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    stock = contents(tree)
    do("apply")
    data = (tree / PARTITIONERS).read_bytes()
    assert b'"exact"' in data and data.count(b"\n") == data.count(b"\r\n")
    do("revert")
    assert contents(tree) == stock


def test_hard_links_and_bytecode(tree, do, tmp_path):
    os.link(tree / PARTITIONERS, tmp_path / "other_venv.py")
    stock = (tree / PARTITIONERS).read_bytes()
    bytecode = Path(py_compile.compile(tree / PARTITIONERS))
    do("apply")
    assert (tmp_path / "other_venv.py").read_bytes() == stock
    assert not bytecode.exists()


@pytest.fixture
def few_new_files(monkeypatch, installed):
    """All the edits to torch's own files, but of the new ones only two packages.

    One has a package inside it. More files would be more steps of the same kinds.
    """
    edits = installed.edits()
    left_out = {
        edit.path
        for edit in edits
        if edit.before is None
        if not {"knapsack_internals", "rewrites"} & set(edit.path.split("/"))
    }
    edits = [edit for edit in edits if edit.path not in left_out]
    monkeypatch.setattr(type(installed), "edits", lambda target: edits)


@pytest.mark.parametrize("interrupted", ["apply", "revert"])
@pytest.mark.parametrize("then", ["apply", "revert"])
def test_interruption_at_every_step(
    tree, few_new_files, do, monkeypatch, interrupted, then
):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    wanted = {"revert": contents(tree)}
    do("apply")
    wanted["apply"] = contents(tree)
    replace = os.replace
    for allowed in itertools.count(1):
        do("revert" if interrupted == "apply" else "apply")
        calls = itertools.count()

        def dying_replace(source, target, calls=calls, allowed=allowed):
            if next(calls) == allowed:
                raise KeyboardInterrupt
            replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(files.os, "replace", dying_replace)
            try:
                do(interrupted)
                break
            except KeyboardInterrupt:
                pass
        assert do("status").startswith("interrupted")
        do(then)
        assert contents(tree) == wanted[then]
    assert allowed > 3


def test_unknown_version(tree, do):
    (tree / "torch/version.py").write_text("__version__ = '2.90.1'\n")
    assert "2.90.1: the supported releases are 2.9 to" in refused(do, tree, "apply")


def test_local_edit_under_a_hunk(tree, do):
    file = tree / PARTITIONERS
    file.write_text(file.read_text().replace("max(memory_budget, 0)", "memory_budget"))
    assert f"{PARTITIONERS} has local edits" in refused(do, tree, "apply")


def test_revert_does_not_discard_later_edits(tree, do):
    do("apply")
    with (tree / CORE).open("a") as stream:
        stream.write("# mine\n")
    assert CORE in refused(do, tree, "revert")
    assert do("status").startswith("applied, then edited")


def test_read_only_install(tree, do):
    (tree / CORE).parents[1].chmod(0o555)
    message = refused(do, tree, "apply")
    (tree / CORE).parents[1].chmod(0o755)
    assert "read-only" in message and "torch-knapsack run" in message


@pytest.mark.parametrize("then", ["apply", "revert"])
def test_reinstalled_torch(tree, do, then):
    stock = contents(tree)
    do("apply")
    patched = contents(tree)
    for path, (data, _) in stock.items():
        (tree / path).write_bytes(data)
    assert "reinstalled" in do("status")
    do(then)
    assert contents(tree) == (patched if then == "apply" else stock)


def test_tree_patched_by_other_means(tree, do):
    do("apply")
    (tree / RECORD_PATH).unlink()
    assert "not by `apply`" in do("status")
    assert do("apply").startswith("already applied")
    assert "no record" in refused(do, tree, "revert")


def test_a_version_1_record_from_another_series(tree, do):
    stock = contents(tree)
    original, extra = stock[PARTITIONERS][0], "torch/_functorch/retired.py"
    (tree / PARTITIONERS).write_bytes(original + b"# older series\n")
    (tree / extra).write_bytes(b"# older series\n")

    def sha(data):
        return hashlib.sha256(data).hexdigest()

    record = {
        "format_version": 1,
        "torch_version": "any",
        "complete": True,
        "files": {
            PARTITIONERS: {
                "original": base64.b64encode(original).decode(),
                "original_sha256": sha(original),
                "patched_sha256": sha(original + b"# older series\n"),
            },
            extra: {
                "original": None,
                "original_sha256": None,
                "patched_sha256": sha(b"# older series\n"),
            },
        },
    }
    (tree / RECORD_PATH).write_text(json.dumps(record))
    assert do("status").startswith("outdated")
    do("apply")
    assert not (tree / extra).exists() and (tree / CORE).exists()
    do("revert")
    assert contents(tree) == stock


@pytest.mark.parametrize(
    ("text", "cause"), [("{", "is damaged"), ('{"format_version": 2}', "newer")]
)
def test_unreadable_record(tree, do, text, cause):
    (tree / RECORD_PATH).write_text(text)
    assert cause in refused(do, tree, "revert")


def test_folder_without_torch(tree, do):
    shutil.rmtree(tree / "torch")
    assert "does not hold torch/_functorch" in do("status", status=1)


def test_revert_clears_what_a_killed_apply_staged(tree, do, monkeypatch):
    stock = sorted(tree.rglob("*"))
    with monkeypatch.context() as patch:
        patch.setattr(files, "clear_leftovers", lambda root, paths: None)
        patch.setattr(files.os, "replace", mock.Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            do("apply")
    assert list(tree.rglob("*.knapsack-tmp"))
    do("revert")
    assert sorted(tree.rglob("*")) == stock
