"""The time that a limit adds until a run has settled: ``make bench-startup``.

Each run is a process of its own, timed by its CPU time, and the rivals take turns. What
a run adds is its time to the end of its last step, less that of the same script in
eager mode. All of them run the same number of steps.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from typing import NamedTuple

from .common import machine, markdown_table, paired_ratio, ratio_text, with_progress


STEPS = 4
SCRIPT = """
import sys, torch, transformers
layers, compiles = int(sys.argv[1]), sys.argv[2] == "True"
torch.set_num_threads(1)
settings = transformers.LlamaConfig(
    num_hidden_layers=layers, hidden_size=64, intermediate_size=256, vocab_size=4096,
    num_attention_heads=4, num_key_value_heads=1, use_cache=False,
)
model = transformers.LlamaForCausalLM(settings)
optimizer = torch.optim.AdamW(model.parameters())
run = torch.compile(model, backend="aot_eager") if compiles else model
for _ in range(STEPS):
    tokens = torch.randint(4096, (4, 256))
    run(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
""".replace("STEPS", str(STEPS))


class Rival(NamedTuple):
    layers: int
    compiles: bool = False
    has_limit: bool = False
    # Whether the same run has just filled the caches.
    is_restart: bool = False


def seconds(rival: Rival, cache: str) -> float:
    command = [sys.executable, "-m", "torch_knapsack", "run"]
    if rival.has_limit:  # about half of what eager mode takes
        command += ["--limit", f"{24 + 3 * rival.layers}MiB"]
    command += ["--", "python", "-c", SCRIPT, str(rival.layers), str(rival.compiles)]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    env = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode or ("planned a peak" in done.stderr) != rival.has_limit:
        sys.exit(f"{rival} has not settled:\n{done.stderr[-3000:]}")
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


BY_REGION, WHOLE = Rival(4, has_limit=True), Rival(4, True, True)
RATIOS = {
    "By region: 32 layers against 4": (Rival(32, has_limit=True), BY_REGION),
    "By region, against stock's compile": (BY_REGION, Rival(4, True)),
    "Compiled whole, against stock's compile": (WHOLE, Rival(4, True)),
    "A restart, against the first run": (
        BY_REGION._replace(is_restart=True),
        BY_REGION,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rivals = {rival for pair in RATIOS.values() for rival in pair}
    rivals |= {Rival(rival.layers) for rival in rivals}
    times: dict[Rival, list[float]] = {rival: [] for rival in sorted(rivals)}
    for _ in with_progress(range(parser.parse_args().rounds)):
        with tempfile.TemporaryDirectory() as folder:
            for rival in times:  # a restart sorts right after its first run
                times[rival].append(seconds(rival, f"{folder}/{hash(rival[:3])}"))

    def added(rival: Rival) -> list[float]:
        return [a - b for a, b in zip(times[rival], times[Rival(rival.layers)])]

    rows = [
        [
            name,
            *(f"{statistics.median(added(rival)):.1f} s" for rival in pair),
            ratio_text(paired_ratio(*map(added, pair))),
        ]
        for name, pair in RATIOS.items()
    ]
    print(
        f"{machine()}\n\n{markdown_table(['Work', 'Adds', 'Against', 'Ratio'], rows)}"
    )


if __name__ == "__main__":
    main()
