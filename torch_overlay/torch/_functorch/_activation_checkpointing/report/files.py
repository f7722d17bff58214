"""Write a report to ``activation_memory_report_dir`` and to ``trace_structured``."""

import contextlib
import json
import logging
import os
import time
import uuid
from typing import Any

import torch
import torch.distributed as dist
from torch._guards import CompileContext
from torch._logging import trace_structured


log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def write_report(setting: Any, kind: str, body: dict[str, Any]) -> None:
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    graph = str(CompileContext.current_compile_id() or "unknown")
    graph = "step" if kind == "step" else graph
    report = {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "graph": graph,
        "rank": rank,
        "created": time.time(),
        "torch": str(torch.__version__),
        **body,
    }
    text = json.dumps(report)
    trace_structured(
        "artifact",
        metadata_fn=lambda: {"name": "activation_memory_report", "encoding": "json"},
        payload_fn=lambda: text,
    )
    folder = os.path.expanduser(setting)
    # Compile ids repeat across runs and hosts, so add a random suffix.
    stem = f"graph{graph.replace('/', '.')}-rank{rank}-{uuid.uuid4().hex[:8]}"
    path = os.path.join(folder, stem)
    try:
        os.makedirs(folder, exist_ok=True)
        with open(path + ".tmp", "w", encoding="utf-8") as file:
            file.write(text)
        os.replace(path + ".tmp", path + ".json")
    except OSError as error:
        with contextlib.suppress(OSError):
            os.remove(path + ".tmp")
        log.warning(
            "Cannot write to activation_memory_report_dir %r: %s", folder, error
        )
