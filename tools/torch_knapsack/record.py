"""The record that ``apply`` leaves for ``revert``. docs/tool.md has the format."""

import base64
import hashlib
import json
from dataclasses import dataclass
from pathlib import PurePosixPath

from .errors import KnapsackError
from .target import Target


RECORD_PATH = "torch/.torch-knapsack.json"
FORMAT_VERSION = 1


def digest(data: bytes | None) -> str | None:
    return None if data is None else hashlib.sha256(data).hexdigest()


@dataclass(frozen=True)
class Record:
    torch_version: str
    # False while files are being written, in either direction.
    complete: bool
    # None stands for a file that the series adds.
    originals: dict[str, bytes | None]
    patched_digests: dict[str, str | None]

    def encode(self) -> bytes:
        files = {
            path: {
                "original": None if data is None else base64.b64encode(data).decode(),
                "original_sha256": digest(data),
                "patched_sha256": self.patched_digests[path],
            }
            for path, data in self.originals.items()
        }
        document = {
            "format_version": FORMAT_VERSION,
            "torch_version": self.torch_version,
            "complete": self.complete,
            "files": files,
        }
        return json.dumps(document, indent=1).encode() + b"\n"


def read_record(target: Target) -> Record | None:
    data = target.read(RECORD_PATH)
    if data is None:
        return None
    try:
        document = json.loads(data)
        if document["format_version"] > FORMAT_VERSION:
            raise KnapsackError(
                f"{target.root / RECORD_PATH} has format {document['format_version']}, "
                "from a newer torch-knapsack. Upgrade torch-knapsack."
            )
        record = Record(document["torch_version"], document["complete"], {}, {})
        for path, entry in document["files"].items():
            parts = PurePosixPath(path).parts
            if parts[0] not in ("torch", "test") or ".." in parts:
                raise ValueError(f"{path} is outside the tree")
            text = entry["original"]
            original = None if text is None else base64.b64decode(text)
            if digest(original) != entry["original_sha256"]:
                raise ValueError(f"the copy of {path} fails its checksum")
            record.originals[path] = original
            record.patched_digests[path] = entry["patched_sha256"]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise KnapsackError(
            f"{target.root / RECORD_PATH} is damaged ({error!r}), so the original "
            "files cannot be restored from it. Delete it and reinstall torch."
        ) from error
    return record
