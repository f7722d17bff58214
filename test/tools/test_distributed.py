import socket
import sys
from pathlib import Path

import pytest

from benchmarks.devices import meter


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback device")
def test_two_ranks_with_ddp_and_fsdp2(tool):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    settings = ["dp=0.0", "exact=0.3", "peak=0.1"]
    result = tool(
        *("run", "--", "torchrun", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", f"--master-port={port}"),
        Path(__file__).with_name("distributed_step.py"),
        *settings,
        env={"GLOO_SOCKET_IFNAME": "lo", **meter.environment()},
    )
    assert result.returncode == 0, result.stderr
    passed = [line for line in result.stdout.splitlines() if line.startswith("ok")]
    assert passed == [f"ok {w} {s}" for w in ("ddp", "fsdp2") for s in settings]
