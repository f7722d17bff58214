"""Scripts whose models are large beside their batches. None knows of the limit."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import nn, Tensor

from .streamed import Lion
from .tutorials import checkpoint_each, logged, Options, trainer_arguments


DEPTH = 32


class Wide(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(256, 1024), nn.Linear(1024, 256)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(nn.functional.gelu(self.up(x)))


def wide_model() -> nn.Sequential:
    return nn.Sequential(*(Wide() for _ in range(16)))


def mostly_state(options: Options) -> list[float]:
    """AdamW with clipping. Half way it saves, and resumes with new objects."""
    losses = []

    def train(file: str, resumes: bool) -> None:
        model = wide_model().to(options.device)
        checkpoint_each(model, options)
        optimizer = torch.optim.AdamW(model.parameters())
        if resumes:
            saved = torch.load(file, map_location="cpu")
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            del saved
        for _ in range(options.steps // 2):
            loss = model(torch.randn(64, 256).to(options.device)).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        if not resumes:
            saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(saved, file)

    with tempfile.TemporaryDirectory() as folder:
        for resumes in (False, True):
            train(f"{folder}/saved.pt", resumes)
    return losses


def _off_the_file(model: Any) -> Any:
    """Pretrained weights may be mapped from their file, where the meter misses them."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    return model


def distilgpt2(options: Options) -> list[float]:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model, losses = _off_the_file(model).to(options.device).train(), []
    if options.checkpoints:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    for _ in range(options.steps):
        tokens = torch.randint(model.config.vocab_size, (4, 256)).to(options.device)
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def smollm2_sft(options: Options) -> list[float]:
    """TRL's SFT on short texts. Its checkpointing is on, as by default."""
    import datasets
    import trl
    import trl.kernels.chunked_logprob

    # Small tiles leave the fixed memory of TRL's loss out of both peaks.
    trl.kernels.chunked_logprob.TOKEN_CHUNK_SIZE = 64
    trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE = 512
    rows = [{"input_ids": torch.randint(3, 49152, (64,)).tolist()} for _ in range(32)]
    with tempfile.TemporaryDirectory() as folder:
        settings = trainer_arguments(folder, options._replace(checkpoints=True))
        job = trl.SFTTrainer(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            args=trl.SFTConfig(**settings, bf16=False, save_strategy="no"),
            train_dataset=datasets.Dataset.from_list(rows),
        )
        _off_the_file(job.model)
        job.train()
    return logged(job)


def small_llama() -> Any:
    """32 blocks of width 128, with parameters far larger than their activations."""
    import transformers

    settings = transformers.LlamaConfig(
        num_hidden_layers=DEPTH,
        hidden_size=128,
        intermediate_size=640,
        num_attention_heads=2,
        vocab_size=1000,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(settings)


def smollm2() -> Any:
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # Kernels from the hub know nothing of the simulated device.
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, use_kernels=False
    )


def _with_lora(model: Any) -> Any:
    import peft

    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    return peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=attention))


def _whole_job(
    name: str, build: Callable[[], Any], kind: str
) -> Callable[[Options], list[float]]:
    def script(options: Options) -> list[float]:
        """It trains, evaluates, generates, saves, and resumes with new objects."""
        losses, device, micro_batches = [], options.device, 1 if kind == "lora" else 2

        def loss_of(model: Any) -> Tensor:
            tokens = torch.randint(model.config.vocab_size, (4, 64)).to(device)
            return model(input_ids=tokens, labels=tokens).loss

        def train(file: str, resumes: bool) -> None:
            model = _with_lora(build()) if kind == "lora" else build()
            model.to(device).train()
            if options.checkpoints:
                model.gradient_checkpointing_enable({"use_reentrant": False})
            trained = [p for p in model.parameters() if p.requires_grad]
            optimizer = (
                Lion(trained) if kind == "lion" else torch.optim.AdamW(trained, 1e-4)
            )
            if resumes:
                saved = torch.load(file, map_location=device)
                model.load_state_dict(saved["model"])
                optimizer.load_state_dict(saved["optimizer"])
                del saved
            for _ in range(options.steps // 2):
                for _ in range(micro_batches):
                    (loss := loss_of(model)).backward()
                nn.utils.clip_grad_norm_(trained, 1.0)
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.item())
            with torch.no_grad():
                losses.append(loss_of(model.eval()).item())
                start = torch.ones(1, 4, dtype=torch.long, device=device)
                text = model.generate(input_ids=start, max_new_tokens=2, use_cache=True)
                losses.append(text.sum().item())
            if not resumes:
                torch.save(
                    {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
                    file,
                )

        with tempfile.TemporaryDirectory() as folder:
            for resumes in (False, True):
                train(f"{folder}/saved.pt", resumes)
        return losses

    script.__name__ = f"{name}_{kind}"
    return script


JOBS = {
    job.__name__: job
    for job in (
        *(_whole_job("llama", small_llama, kind) for kind in ("lora", "adamw", "lion")),
        *(_whole_job("smollm2", smollm2, kind) for kind in ("lora", "adamw")),
    )
}
FULL_TUNES: tuple[Callable[[Options], list[float]], ...] = (
    mostly_state,
    distilgpt2,
    smollm2_sft,
    *JOBS.values(),
)
