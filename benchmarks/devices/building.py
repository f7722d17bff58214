"""Compile a shared library once, into ``build/devices``."""

import fcntl
import subprocess
import zlib
from collections.abc import Sequence
from pathlib import Path


def built(source: Path, compiler: str, flags: Sequence[str]) -> Path:
    """Raises ``CalledProcessError``, with the compiler's output, or ``OSError``."""
    files = source, *sorted(source.parent.glob("*.h"))
    key = zlib.crc32(b"".join(map(Path.read_bytes, files)) + repr(flags).encode())
    folder = Path(__file__).parents[2] / "build" / "devices"
    folder.mkdir(parents=True, exist_ok=True)
    library = folder / f"{source.stem}-{key:08x}.so"
    with source.open() as lock:  # test workers start together
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            draft = library.with_suffix(".draft")
            command = [compiler, "-shared", "-fPIC", str(source), "-o", str(draft)]
            subprocess.run(
                [*command, *flags], check=True, capture_output=True, text=True
            )
            draft.rename(library)
    return library
