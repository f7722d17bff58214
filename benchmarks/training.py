"""Ordinary training scripts. Nothing here knows of the limit: ``steps.py`` sets it.

Each prints one line of JSON, with the peak and the loss of every step.
"""

import argparse
import hashlib
import itertools
import json
import os
import random
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch._functorch import config
from torch.distributed.fsdp import fully_shard
from torch.optim.optimizer import register_optimizer_step_post_hook

from .devices import meter, sim
from .full_tunes import FULL_TUNES
from .tutorials import Options, TUTORIALS


LAYERS, WIDTH, VOCABULARY, BATCH, LENGTH = 4, 64, 2048, 4, 256
_SHAPE = {
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH * 7 // 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "use_cache": False,
}


class Run:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.losses: list[float] = []
        self.compiles = not (args.checkpoint or args.eager)
        # By the process's clock: when the script had imported and built all it needs.
        self.ready_at = time.process_time()

    def llama(self, **changes: Any) -> Any:
        import transformers

        shape = {**_SHAPE, "num_hidden_layers": self.args.layers, **changes}
        settings = transformers.LlamaConfig(**shape)
        return self.prepared(transformers.LlamaForCausalLM(settings))

    def prepared(self, model: Any) -> Any:
        if self.args.checkpoint:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model.to(self.args.device).train()

    def compile(self, *modules: nn.Module) -> None:
        for module in modules if self.compiles else ():
            module.compile(backend=self.args.backend)

    def loop(self, model: Any, micro_batches: int = 1, autocast: bool = False) -> None:
        parameters = [p for p in model.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(parameters)
        for _ in range(self.args.steps):
            for _ in range(micro_batches):
                tokens = torch.randint(VOCABULARY, (BATCH, LENGTH)).to(self.args.device)
                with torch.autocast(self.args.device, torch.bfloat16, autocast):
                    loss = model(input_ids=tokens, labels=tokens).loss
                loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            self.losses.append(loss.item())


def trainer(run: Run, vocabulary: int = VOCABULARY) -> None:
    """Padded batches of varying length."""
    import transformers

    rng = random.Random(0)
    lengths = [rng.randint(32, LENGTH) for _ in range(BATCH * 4 * run.args.steps)]
    rows = [torch.randint(vocabulary, (length,)).tolist() for length in lengths]

    def pad(batch: list[list[int]]) -> dict[str, torch.Tensor]:
        tokens = [torch.tensor(row) for row in batch]
        labels = nn.utils.rnn.pad_sequence(tokens, True, -100)
        ids = labels.clamp(min=0)
        return {"input_ids": ids, "labels": labels, "attention_mask": labels >= 0}

    compiled = {"torch_compile": True, "torch_compile_backend": run.args.backend}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=2 * run.args.steps,
            per_device_train_batch_size=BATCH,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=run.args.device == "cpu",
            dataloader_pin_memory=False,
            **(compiled if run.compiles else {}),
        )
        model = run.llama(vocab_size=vocabulary)
        job = transformers.Trainer(model, arguments, pad, rows)
        run.ready_at = time.process_time()
        job.train()
    run.losses = [row["loss"] for row in job.state.log_history if "loss" in row]


def trainer_32k(run: Run) -> None:
    trainer(run, 32_000)


def blocks(run: Run) -> None:
    """Blocks compiled one by one, and gradient accumulation."""
    model = run.llama()
    run.compile(*model.model.layers)
    run.loop(model, micro_batches=2)


def breaks(run: Run) -> None:
    model = run.llama()
    for layer in model.model.layers[1::2]:
        layer.mlp.register_forward_hook(lambda *_: print(end=""))
    run.compile(model)
    run.loop(model)


def mixtral(run: Run) -> None:
    import transformers

    shape = {**_SHAPE, "num_local_experts": 4}
    settings = transformers.MixtralConfig(**shape, experts_implementation="eager")
    model = run.prepared(transformers.MixtralForCausalLM(settings))
    run.compile(model)
    run.loop(model)


class Adapted(nn.Module):
    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, 8, bias=False)
        self.up = nn.Linear(8, frozen.out_features, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.frozen(x) + self.up(self.down(nn.functional.dropout(x, 0.1)))


def lora(run: Run) -> None:
    """Low-rank adapters with dropout, under bfloat16 autocast."""
    model = run.llama().requires_grad_(False)
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.q_proj = Adapted(attention.q_proj)
        attention.v_proj = Adapted(attention.v_proj)
    run.compile(model.to(run.args.device))
    run.loop(model, autocast=True)


def ddp(run: Run) -> None:
    model = nn.parallel.DistributedDataParallel(run.llama(), bucket_cap_mb=1)
    run.compile(model)
    run.loop(model)


def fsdp2(run: Run) -> None:
    model, mesh = run.llama(), dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    run.compile(model)
    run.loop(model)


SCRIPTS: dict[str, Callable[[Run], None]] = {
    script.__name__: script
    for script in (trainer, trainer_32k, blocks, breaks, mixtral, lora, ddp, fsdp2)
}


def _as_a_script(tutorial: Callable[[Options], list[float]]) -> Callable[[Run], None]:
    def script(run: Run) -> None:
        args = run.args
        run.losses = tutorial(Options(args.device, args.steps, args.checkpoint))

    return script


SCRIPTS.update({t.__name__: _as_a_script(t) for t in (*TUTORIALS, *FULL_TUNES)})


def _digest(optimizer: torch.optim.Optimizer) -> str:
    digest = hashlib.sha256()
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            # NumPy would keep the address of a parameter on the CPU for good.
            digest.update(parameter.detach().to("cpu", copy=True).numpy())
    return digest.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", choices=SCRIPTS)
    parser.add_argument("--backend", default="aot_eager")
    parser.add_argument("--device", choices=["cpu", "sim"], default="cpu")
    parser.add_argument("--size", type=int, help="of the simulated device")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--checkpoint", action="store_true", help="eager, per block")
    parser.add_argument("--eager", action="store_true", help="compile nothing")
    parser.add_argument("--layers", type=int, default=LAYERS, help="of the Llama")
    parser.add_argument("--budget", type=float, default=1.0)
    parser.add_argument("--report", help="a folder for the report on the step")
    parser.add_argument("--digest", action="store_true", help="hash the parameters")
    run = Run(parser.parse_args())
    config.activation_memory_budget = run.args.budget
    if run.args.report:  # all else runs on a stock torch too
        config.activation_memory_report_dir = run.args.report  # type: ignore[attr-defined]
        config.activation_memory_report_step = True  # type: ignore[attr-defined]
    device = sim if run.args.device == "sim" else meter
    if run.args.device == "sim":
        os.environ["ACCELERATE_TORCH_DEVICE"] = "sim"
        sim.load(fragment=1024)
        sim.resize(run.args.size)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if distributed := "RANK" in os.environ:
        dist.init_process_group("gloo")
    steps: list[tuple[int, int, float]] = []

    copied: list[int] = []
    simulated: list[float] = []
    digests: list[str] = []

    def note(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        compiles = counters["aot_autograd"]["total"]  # those that trace
        counts = sim.take_counts() if device is sim else None
        peak = counts.peak if counts else meter.take_peak()
        steps.append((peak, compiles, time.process_time()))
        if counts:
            copied.append(counts.bytes_to_host)
            simulated.append(counts.seconds)
        if run.args.digest:
            digests.append(_digest(optimizer))
            device.take_peak()  # which also forgets the digest's own copies and time

    register_optimizer_step_post_hook(note)
    SCRIPTS[run.args.script](run)
    if device is sim:
        sim.check_for_races()
    if not distributed or dist.get_rank() == 0:
        peaks, compiles, times = zip(*steps)
        result = {
            "peaks": (*peaks[:-1], max(peaks[-1], device.take_peak())),
            "seconds": [b - a for a, b in itertools.pairwise(times)],
            "total_seconds": times[-1] - run.ready_at,
            "losses": run.losses,
            "compiles": compiles,
            "copied": copied,
            "simulated_seconds": simulated,
            "digests": digests,
            "new_code": counters["inductor"]["fxgraph_cache_miss"],
        }
        print("RESULT", json.dumps(result), flush=True)
    if distributed:
        dist.barrier()
        os._exit(0)  # gloo's threads can abort the interpreter as it shuts down


if __name__ == "__main__":
    main()
