import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch


SCRIPT = Path(__file__).with_name("cuda_graphs.py")


@pytest.mark.skipif(sys.platform != "linux", reason="builds a stub for Linux")
@pytest.mark.skipif(torch.__version__ < "2.10", reason="2.9 compiles no fake tensors")
def test_graphs_on_a_gpu_that_is_not_there():
    cases = re.findall(r"@CASES.append\ndef (\w+)", SCRIPT.read_text("utf-8"))
    code = f"import runpy; runpy.run_path({str(SCRIPT)!r})"
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=SCRIPT.parents[2],
        capture_output=True,
        text=True,
    )
    passed = re.findall(r"^ok (\w+)", done.stdout, flags=re.M)
    assert cases and passed == cases, done.stdout + done.stderr
