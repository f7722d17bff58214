"""``apply``, ``revert`` and ``status``: patch a torch tree in place, reversibly.

The record is written before any file changes and removed after the last is restored,
so every state in between can be finished or undone.
"""

from dataclasses import replace

from .errors import KnapsackError
from .files import clear_leftovers, locked, write_all
from .record import digest, read_record, Record, RECORD_PATH
from .series import apply_edits
from .target import Target


def _is_patched(target: Target, record: Record, path: str) -> bool:
    return digest(target.read(path)) == record.patched_digests[path]


def _reinstalled(target: Target, record: Record) -> bool:
    """Whether pip has replaced torch, which leaves the added files and the record."""
    own = [path for path, data in record.originals.items() if data is not None]
    if any(_is_patched(target, record, path) for path in own):
        return False
    return record.torch_version != target.version or (record.complete and bool(own))


def _edited(target: Target, record: Record) -> list[str]:
    reinstalled = _reinstalled(target, record)
    return [
        path
        for path, original in record.originals.items()
        if not _is_patched(target, record, path)
        and target.read(path) not in (original, None)
        and not (reinstalled and original is not None)
    ]


def _restorations(target: Target, record: Record) -> dict[str, bytes | None]:
    """What undoing ``record`` would write, with torch's own files first."""
    if edited := _edited(target, record):
        raise KnapsackError(
            f"edited since the patches were applied: {', '.join(edited)}. Undo the "
            "edits, or move those files aside, and try again. Nothing was changed."
        )
    own = {path: data for path, data in record.originals.items() if data is not None}
    added = {path: None for path in record.originals if path not in own}
    return {**({} if _reinstalled(target, record) else own), **added}


def patched_sources(target: Target) -> tuple[dict[str, bytes | None], dict[str, bytes]]:
    """The files that the series touches, before any ``apply`` and fully patched."""
    edits = target.edits()
    record = read_record(target)
    restored = _restorations(target, record) if record else {}
    originals = {
        path: restored[path] if path in restored else target.read(path)
        for path in dict.fromkeys(edit.path for edit in edits)
    }
    return originals, apply_edits(edits, originals)


def is_current(target: Target, patched: dict[str, bytes]) -> bool:
    return all(target.read(path) == data for path, data in patched.items())


def _undo(target: Target, record: Record) -> None:
    restorations = _restorations(target, record)
    opening = (RECORD_PATH, replace(record, complete=False).encode())
    # A reinstalled tree must not look like an interrupted one if this is cut short.
    steps = [] if _reinstalled(target, record) else [opening]
    write_all(target.root, [*steps, *restorations.items(), (RECORD_PATH, None)])


def apply(target: Target) -> str:
    with locked(target.root / "torch"):
        originals, patched = patched_sources(target)
        old = read_record(target)
        if is_current(target, patched) and (old is None or old.complete):
            return f"already applied: {target}"
        if old is not None:
            _undo(target, old)
        # New modules go in first, so that torch can be imported at every step.
        changed = [path for path in patched if patched[path] != originals[path]]
        changed.sort(key=lambda path: originals[path] is not None)
        record = Record(
            target.version,
            False,
            {path: originals[path] for path in changed},
            {path: digest(patched[path]) for path in changed},
        )
        write_all(
            target.root,
            [
                (RECORD_PATH, record.encode()),
                *((path, patched[path]) for path in changed),
                (RECORD_PATH, replace(record, complete=True).encode()),
            ],
        )
        return f"applied: {target} ({len(changed)} files)"


def revert(target: Target) -> str:
    with locked(target.root / "torch"):
        if record := read_record(target):
            _undo(target, record)
            return f"reverted: {target}"
        patched = patched_sources(target)[1]
        clear_leftovers(target.root, [RECORD_PATH, *patched])
        if is_current(target, patched):
            raise KnapsackError(
                f"{target} was not patched by `torch-knapsack apply`, so there is no "
                "record to restore. Undo it with git, or reinstall torch."
            )
        return f"nothing to revert: {target} is not patched"


def status(target: Target) -> str:
    record = read_record(target)
    if record is not None:
        if edited := _edited(target, record):
            return f"applied, then edited: {target}\n  " + "\n  ".join(edited)
        if _reinstalled(target, record):
            return (
                f"not applied: {target} was reinstalled over the patches. `apply` "
                "patches it again; `revert` removes the leftover files."
            )
        if not record.complete or not all(
            _is_patched(target, record, path) for path in record.originals
        ):
            return f"interrupted: {target}. `apply` finishes it; `revert` undoes it."
    if is_current(target, patched_sources(target)[1]):
        return f"applied: {target}" + ("" if record else " (not by `apply`)")
    if record is not None:
        return f"outdated: {target} has another series. `apply` replaces it."
    return f"not applied: {target}"
