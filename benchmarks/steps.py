"""Run the scripts of ``training.py`` under a hard cap: ``make bench-steps``.

The cap equals the limit, and is counted from outside the product: on the CPU, or on a
simulated accelerator of that size.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from .common import markdown_table, save_results
from .devices import meter


SCRIPTS = ("trainer", "blocks", "breaks", "mixtral", "lora", "ddp", "fsdp2")
DISTRIBUTED = ("ddp", "fsdp2")
# Those of ``tutorials.py``, with their limits as multiples of checkpointing's peak.
TUTORIALS = {
    "causal_trainer": 0.5,
    "causal_trainer_checkpointing": 0.5,
    "gpt_loop": 0.4,
    "gpt_loop_compiled": 0.4,
    "own_loss": 0.4,
    "sft": 0.8,
    "dpo": 0.8,
    "diffusion": 0.8,
    "classifier": 0.9,
}
# TRL's loss has tiles of a fixed size, which dwarf so narrow a model. So these limits
# are in MiB: 0.8 of checkpointing's peak, were it not for those tiles.
FIXED_LIMITS = {"sft": 34.1, "dpo": 58.5}
CPU_ONLY = (*DISTRIBUTED, "diffusion")


def train(
    script: str, *options: str, limit: int | None = None, backend: str | None = None
) -> dict[str, Any]:
    """What the script printed, with the line that the limit logged or its refusal."""
    command = [sys.executable, "-m", "torch_knapsack", "run"]
    command += ["--limit", str(limit)] if limit else []
    command += ["--compile", backend] if backend else []
    command += ["--", "python"]
    if script in DISTRIBUTED:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        command += ["-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += ["-m", "benchmarks.training", script, *options]
    if "sim" in options:
        command += ["--size", str(limit)] if limit else []
    cap = None if "sim" in options else limit
    env = {**os.environ, **meter.environment(cap), "GLOO_SOCKET_IFNAME": "lo"}
    env.setdefault("TORCHINDUCTOR_AUTOGRAD_CACHE", "0")  # each run makes its own plans
    env.setdefault("SIM_SCALE", "32")
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if found := re.search(r"^RESULT (.*)", done.stdout, flags=re.M):
        shares = re.findall(r"redoing (\d+%) of the eager", done.stderr)
        shares = shares or re.findall(r"redoing (\d+%)", done.stderr)
        said = re.findall(r"\] (.*step_memory_limit.*)", done.stderr)
        redone = shares[-1] if shares else "-"
        return {**json.loads(found[1]), "redone": redone, "said": said}
    if limit is None:
        sys.exit(f"{script} failed:\n{done.stderr[-3000:]}")
    return {"failure": done.stderr[-3000:]}


def under_one_budget(
    script: str, backend: str, budget: float, device: str
) -> tuple[int, float]:
    """The peak, and the share of FLOPs redone, with no limit."""
    with tempfile.TemporaryDirectory() as folder:
        options = "--backend", backend, "--budget", str(budget), "--report", folder
        peak = max(train(script, "--device", device, *options)["peaks"])
        report = json.loads(next(Path(folder).glob("graphstep-*.json")).read_bytes())
    return peak, report["plan"]["share_redone"]


def measure(
    script: str, backend: str, factors: list[float], budgets: list[float], device: str
) -> list[dict[str, Any]]:
    by_hand = train(script, "--device", device, "--checkpoint")
    floor = max(by_hand["peaks"])
    free = train(script, "--device", device, "--backend", backend)
    rivals = [under_one_budget(script, backend, budget, device) for budget in budgets]
    results = []
    for factor in factors:
        limit = int(factor * floor)
        if script in FIXED_LIMITS and factor == TUTORIALS[script]:
            factor = (limit := int(FIXED_LIMITS[script] * 2**20)) / floor
        result = train(script, "--device", device, "--backend", backend, limit=limit)
        if backend == "inductor" and "failure" not in result:
            again = train(script, "--device", device, "--backend", backend, limit=limit)
            result["new_code_on_restart"] = again["new_code"]
        if budgets:
            fitting = [redone for peak, redone in rivals if peak <= limit]
            result["one_budget"] = f"{min(fitting):.0%}" if fitting else "none fits"
        results.append(
            {
                "script": script,
                "backend": backend,
                "factor": factor,
                "limit": limit,
                "free": free,
                "rival": by_hand,
                **result,
            }
        )
        print(*row(results[-1]), result.get("failure", ""), file=sys.stderr, flush=True)
    return results


def row(result: dict[str, Any]) -> list[str]:
    limit, free = result["limit"], result["free"]
    cells = [result["script"], result["backend"], f"{result['factor']:.2g}"]
    cells += [f"{size / 2**20:.1f}" for size in (limit, max(free["peaks"]))]
    if "failure" in result:
        return [*cells, "failed", *[""] * 7]
    peaks = result["peaks"]
    drift = max(abs(a / b - 1) for a, b in zip(result["losses"], free["losses"]))
    return [
        *cells,
        f"{max(peaks[:2]) / limit:.2f}",
        f"{max(peaks[len(peaks) // 2 :]) / limit:.2f}",
        result["redone"],
        result.get("one_budget", ""),
        f"{result['compiles'][-1]} / {free['compiles'][-1]}",
        str(result.get("new_code_on_restart", "")),
        f"{drift:.0e}",
        simulated(result, result["rival"]),
    ]


def simulated(result: dict[str, Any], rival: dict[str, Any]) -> str:
    """The fastest step of the second half, in the simulated device's time."""
    if not result["simulated_seconds"]:
        return ""
    ours, theirs = (
        min(seconds[len(seconds) // 2 :])
        for seconds in (result["simulated_seconds"], rival["simulated_seconds"])
    )
    return f"{ours:.2f} s, {ours / theirs:.2f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", nargs="+", default=[*SCRIPTS, *TUTORIALS])
    parser.add_argument(
        "--device",
        choices=["cpu", "sim"],
        default="cpu",
        help="sim is a simulated accelerator, with no Inductor and no second rank",
    )
    parser.add_argument("--backends", nargs="+", default=["aot_eager"])
    parser.add_argument(
        "--factors",
        nargs="+",
        type=float,
        help="the limits, as multiples of the peak of per-block checkpointing; "
        "by default 1.1, or a tutorial's own",
    )
    parser.add_argument(
        "--budgets",
        nargs="+",
        type=float,
        default=[],
        help="to try for all graphs alike",
    )
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    results = []
    for backend in args.backends:
        for script in args.scripts:
            if args.device == "sim" and script in CPU_ONLY:
                continue
            factors = args.factors or [TUTORIALS.get(script, 1.1)]
            results += measure(script, backend, factors, args.budgets, args.device)
            save_results(args.out, "steps", results)
    header = ["Script", "Backend", "× checkpointing", "Limit, MiB", "No limit, MiB"]
    header += ["First steps / limit", "Settled / limit", "Redone", "By one budget"]
    header += [
        "Traces / with no limit",
        "New graphs on a restart",
        "Losses differ by",
        "Simulated step, and / checkpointing's",
    ]
    print(markdown_table(header, list(map(row, results))))
    return any("failure" in result for result in results)


if __name__ == "__main__":
    sys.exit(main())
