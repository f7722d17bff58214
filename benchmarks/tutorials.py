"""Scripts as each library's tutorial has them. None compiles, unless its name says so.

The models are narrow, but keep real proportions: a vocabulary of 64 times the width, as
in GPT-2 and Llama 3.2 1B, and 16 tokens in a batch for each unit of width.
"""

import copy
import functools
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn, Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


LAYERS, WIDTH, VOCABULARY, BATCH, LENGTH = 8, 64, 4096, 4, 256


class Options(NamedTuple):
    device: str
    steps: int
    # Whether to checkpoint every block, which is the rival.
    checkpoints: bool


def checkpoint_each(blocks: Any, options: Options) -> None:
    for block in blocks if options.checkpoints else ():
        block.forward = functools.partial(
            checkpoint, block.forward, use_reentrant=False
        )


def _llama(**changes: Any) -> Any:
    import transformers

    settings = transformers.LlamaConfig(
        num_hidden_layers=LAYERS,
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_attention_heads=4,
        num_key_value_heads=1,
        **{"vocab_size": VOCABULARY, "tie_word_embeddings": True, **changes},
    )
    return transformers.LlamaForCausalLM(settings)


def trainer_arguments(folder: str, options: Options) -> dict[str, Any]:
    return {
        "output_dir": folder,
        "max_steps": options.steps,
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": BATCH,
        "logging_steps": 1,
        "disable_tqdm": True,
        "use_cpu": options.device == "cpu",
        "dataloader_pin_memory": False,
        "gradient_checkpointing": options.checkpoints,
    }


def logged(job: Any) -> list[float]:
    rows = job.state.log_history
    return [row[key] for row in rows for key in ("loss", "eval_loss") if key in row]


def causal_trainer(options: Options) -> list[float]:
    """``Trainer``, which evaluates and saves half way, and then resumes from there."""
    import transformers

    rows = [
        {"input_ids": t, "labels": t} for t in torch.randint(VOCABULARY, (64, LENGTH))
    ]
    half, losses = options.steps // 2, []
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            **trainer_arguments(folder, options),
            eval_strategy="steps",
            eval_steps=half,
            save_steps=half,
        )
        job = transformers.Trainer(
            _llama(), arguments, train_dataset=rows, eval_dataset=rows[:10]
        )
        for start in (None, f"{folder}/checkpoint-{half}"):
            job.train(resume_from_checkpoint=start)
            losses += logged(job)
    return losses


def causal_trainer_checkpointing(options: Options) -> list[float]:
    return causal_trainer(options._replace(checkpoints=True))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU(),
            nn.Linear(4 * WIDTH, WIDTH),
            nn.Dropout(0.1),
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, 4, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Gpt(nn.Module):
    def __init__(self, options: Options) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.places = nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.tokens.weight = self.head.weight
        checkpoint_each(self.blocks, options)

    def forward(self, ids: Tensor, targets: Tensor | None = None) -> Any:
        x = self.tokens(ids) + self.places(torch.arange(ids.size(1), device=ids.device))
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x))
        if targets is None:
            return logits
        return logits, F.cross_entropy(
            logits.view(-1, logits.size(-1)), targets.view(-1)
        )


def _text(options: Options) -> tuple[Tensor, Tensor]:
    ids = torch.randint(VOCABULARY, (BATCH, LENGTH + 1)).to(options.device)
    return ids[:, :-1].contiguous(), ids[:, 1:].contiguous()


def gpt_loop(options: Options, compiles: bool = False) -> list[float]:
    """In nanoGPT's manner: it evaluates first, and keeps ``(logits, loss)``."""
    model: Any = Gpt(options).to(options.device)
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    if compiles and not options.checkpoints:
        model = torch.compile(model, backend="aot_eager")

    @torch.no_grad()
    def evaluate() -> None:
        model.eval()
        for _ in range(2):
            logits, loss = model(*_text(options))
            losses.append(loss.item())
        model.train()

    for step in range(options.steps):
        if step % 4 == 0:
            evaluate()
        logits, loss = model(*_text(options))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def gpt_loop_compiled(options: Options) -> list[float]:
    return gpt_loop(options, compiles=True)


def own_loss(options: Options) -> list[float]:
    """The loss is outside the model, and the accuracy is read after the update."""
    model, criterion = Gpt(options).to(options.device), nn.CrossEntropyLoss()
    optimizer, figures = torch.optim.AdamW(model.parameters()), []
    for _ in range(options.steps):
        ids, targets = _text(options)
        optimizer.zero_grad()
        output = model(ids)
        loss = criterion(output.view(-1, VOCABULARY), targets.view(-1))
        loss.backward()
        optimizer.step()
        figures += [
            loss.item(),
            1 + (output.argmax(-1) == targets).float().mean().item(),
        ]
    return figures


def _with_trl(options: Options, kind: str, columns: dict[str, int]) -> list[float]:
    """``columns`` has the number of words in each column of the dataset."""
    import datasets
    import peft
    import tokenizers
    import transformers
    import trl

    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="w1", pad_token="w0"
    )

    def text(length: int) -> str:
        return "".join(
            f"w{n} " for n in torch.randint(2, VOCABULARY, (length,)).tolist()
        )

    rows = [{name: text(length) for name, length in columns.items()} for _ in range(32)]
    with tempfile.TemporaryDirectory() as folder:
        settings = trainer_arguments(folder, options) | {
            "bf16": False,
            "save_strategy": "no",
        }
        job = getattr(trl, f"{kind}Trainer")(
            _llama(),
            args=getattr(trl, f"{kind}Config")(**settings),
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(
                r=4, target_modules="all-linear", task_type="CAUSAL_LM"
            ),
        )
        job.train()
    return logged(job)


def sft(options: Options) -> list[float]:
    """TRL with LoRA. Its checkpointing is on, as by default."""
    return _with_trl(
        options._replace(checkpoints=True), "SFT", {"text": 4 * LENGTH - 1}
    )


def dpo(options: Options) -> list[float]:
    columns = {"prompt": LENGTH, "chosen": LENGTH - 1, "rejected": LENGTH - 1}
    return _with_trl(options._replace(checkpoints=True), "DPO", columns)


def diffusion(options: Options) -> list[float]:
    """Lightning, with a U-Net of diffusers and an average of its weights."""
    import diffusers
    import lightning

    losses = []

    class Denoiser(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.unet = diffusers.UNet2DModel(
                block_out_channels=(16, 16, 32),
                down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
                up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
                norm_num_groups=4,
            )
            self.average = copy.deepcopy(self.unet).requires_grad_(False)
            self.schedule = diffusers.DDPMScheduler()
            if options.checkpoints:
                self.unet.enable_gradient_checkpointing()

        def training_step(self, images: Tensor) -> Tensor:
            noise = torch.randn_like(images)
            times = torch.randint(1000, (len(images),), device=images.device)
            noisy = self.schedule.add_noise(images, noise, times)
            loss = F.mse_loss(self.unet(noisy, times).sample, noise)
            losses.append(loss.item())
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            for mean, latest in zip(self.average.parameters(), self.unet.parameters()):
                mean.lerp_(latest.detach(), 0.01)

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.unet.parameters(), 1e-4)

    batches = (torch.randn(8, 3, 64, 64) for _ in range(options.steps))
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
    }
    lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet).fit(Denoiser(), batches)
    return losses


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        shapes = (
            (inputs, width, 1, 1),
            (width, width, 3, stride),
            (width, 4 * width, 1, 1),
        )
        self.convs = nn.ModuleList(
            nn.Conv2d(a, b, k, s, k // 2, bias=False) for a, b, k, s in shapes
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(shape[1]) for shape in shapes)
        self.relu, self.shortcut = nn.ReLU(inplace=True), nn.Sequential()
        if inputs != 4 * width:
            self.shortcut.append(nn.Conv2d(inputs, 4 * width, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(4 * width))

    def forward(self, x: Tensor) -> Tensor:
        out = self.relu(self.norms[0](self.convs[0](x)))
        out = self.relu(self.norms[1](self.convs[1](out)))
        out = self.norms[2](self.convs[2](out))
        out += self.shortcut(x)
        return self.relu(out)


def classifier(options: Options) -> list[float]:
    """A ResNet-50 at an eighth of its width."""
    blocks, inputs = [], 8
    for stage, count in enumerate((3, 4, 6, 3)):
        for index in range(count):
            blocks.append(
                Bottleneck(inputs, 8 << stage, 2 if stage and not index else 1)
            )
            inputs = 32 << stage
    checkpoint_each(blocks, options)
    stem = (
        nn.Conv2d(3, 8, 7, 2, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(True),
        nn.MaxPool2d(3, 2, 1),
    )
    top = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 100)
    model, losses = nn.Sequential(*stem, *blocks, *top).to(options.device), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    for _ in range(options.steps):
        images, labels = torch.randn(32, 3, 128, 128), torch.randint(100, (32,))
        optimizer.zero_grad()
        loss = F.cross_entropy(
            model(images.to(options.device)), labels.to(options.device)
        )
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


TUTORIALS: tuple[Callable[[Options], list[float]], ...] = (
    causal_trainer,
    causal_trainer_checkpointing,
    gpt_loop,
    gpt_loop_compiled,
    own_loss,
    sft,
    dpo,
    diffusion,
    classifier,
)
