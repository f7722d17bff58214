"""Models for the benchmarks, built from configurations with random weights.

A builder returns the model and a batch; the step is ``model(**batch).loss``.
"""

import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import nn, Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


Workload = tuple[nn.Module, dict[str, Tensor]]


# 32 times the width, as in Llama 3 8B. The logits are then the largest tensor by far.
VOCABULARY = 4096
# Left unset, the problem type is filled in by the first call, forcing a recompile.
_CLASSIFIER = {"num_labels": 10, "problem_type": "single_label_classification"}


def _text(vocabulary: int, batch: int, length: int) -> dict[str, Tensor]:
    tokens = torch.randint(vocabulary, (batch, length))
    return {"input_ids": tokens, "labels": tokens.clone()}


def _images(batch: int, side: int) -> dict[str, Tensor]:
    return {
        "pixel_values": torch.randn(batch, 3, side, side),
        "labels": torch.randint(10, (batch,)),
    }


def llama(
    layers: int = 12,
    width: int = 128,
    mlp: int = 448,
    heads: int = 4,
    kv_heads: int = 4,
    vocabulary: int = VOCABULARY,
    batch: int = 8,
    length: int = 256,
) -> Workload:
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        max_position_embeddings=length,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config), _text(vocabulary, batch, length)


def gpt2() -> Workload:
    config = transformers.GPT2Config(
        n_layer=6,
        n_embd=128,
        n_head=4,
        n_positions=128,
        vocab_size=VOCABULARY,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # unset, it logs a warning, which breaks the graph
    return model, _text(VOCABULARY, 16, 128)


def t5() -> Workload:
    config = transformers.T5Config(
        num_layers=3,
        d_model=128,
        d_kv=32,
        d_ff=512,
        num_heads=4,
        vocab_size=VOCABULARY,
        decoder_start_token_id=0,
        use_cache=False,
    )
    return transformers.T5ForConditionalGeneration(config), _text(VOCABULARY, 16, 128)


def vit() -> Workload:
    config = transformers.ViTConfig(
        num_hidden_layers=6,
        hidden_size=128,
        num_attention_heads=4,
        intermediate_size=512,
        image_size=64,
        patch_size=4,
        **_CLASSIFIER,
    )
    return transformers.ViTForImageClassification(config), _images(16, 64)


def resnet() -> Workload:
    config = transformers.ResNetConfig(
        embedding_size=16,
        hidden_sizes=[64, 128, 256],
        depths=[3, 3, 2],
        **_CLASSIFIER,
    )
    return transformers.ResNetForImageClassification(config), _images(32, 96)


class Output(NamedTuple):
    loss: Tensor


class UNetBlock(nn.Sequential):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        for channels in (inputs, outputs):
            self.append(nn.Conv2d(channels, outputs, 3, padding=1))
            self.append(nn.GroupNorm(4, outputs))
            self.append(nn.SiLU())


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(UNetBlock, (3, *widths), widths))
        self.up = nn.ModuleList(
            UNetBlock(deep + shallow, shallow)
            for deep, shallow in zip(widths[::-1], widths[-2::-1])
        )
        self.head = nn.Conv2d(widths[0], 3, 1)

    def forward(self, pixel_values: Tensor) -> Output:
        x = pixel_values
        skips: list[Tensor] = []
        for block in self.down:
            x = block(F.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        skips.pop()
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return Output(F.mse_loss(self.head(x), pixel_values))


def unet(
    widths: tuple[int, ...] = (16, 32, 64, 128), batch: int = 16, side: int = 64
) -> Workload:
    return UNet(widths), {"pixel_values": torch.randn(batch, 3, side, side)}


def efficientnet() -> Workload:
    config = transformers.EfficientNetConfig(
        width_coefficient=1.2, depth_coefficient=1.4, hidden_dim=1536, num_labels=10
    )
    return transformers.EfficientNetForImageClassification(config), _images(32, 300)


def swin() -> Workload:
    config = transformers.SwinConfig(num_labels=10)
    return transformers.SwinForImageClassification(config), _images(64, 224)


class Experts(nn.Module):
    """A routed MLP. Each expert has a fixed number of slots, and no two the same."""

    def __init__(self, width: int, slots: list[int]) -> None:
        super().__init__()
        self.slots = slots
        self.router = nn.Linear(width, len(slots))
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2816), nn.SiLU(), nn.Linear(2816, width))
            for _ in slots
        )

    def forward(self, x: Tensor) -> Tensor:
        scores, out = self.router(F.rms_norm(x, x.shape[-1:])).softmax(-1), x
        for column, (expert, slots) in enumerate(zip(self.experts, self.slots)):
            gate, tokens = scores[:, column].topk(slots)
            out = out.index_add(0, tokens, expert(x[tokens]) * gate[:, None])
        return out


class MixtureOfExperts(nn.Sequential):
    def forward(self, x: Tensor) -> Output:  # type: ignore[override]
        return Output(super().forward(x).square().mean())


def mixture_of_experts() -> Workload:
    rng = random.Random(0)
    loads = [[rng.randint(300, 1800) for _ in range(16)] for _ in range(8)]
    model = MixtureOfExperts(*(Experts(1024, slots) for slots in loads))
    return model, {"x": torch.randn(8192, 1024)}


# Sized so that activations, not parameters, dominate the peak.
PEAK_MODELS: dict[str, Callable[[], Workload]] = {
    builder.__name__: builder for builder in (llama, gpt2, t5, vit, resnet, unet)
}
_BLOCKS = (
    "LlamaDecoderLayer",
    "GPT2Block",
    "T5Block",
    "ViTLayer",
    "ResNetEmbeddings",
    "ResNetBottleNeckLayer",
    "UNetBlock",
)
_MATMULS = [
    getattr(torch.ops.aten, name).default
    for name in ("mm", "addmm", "bmm", "convolution")
]
SAVING_MATMULS = {
    "context_fn": functools.partial(create_selective_checkpoint_contexts, _MATMULS)
}


def checkpoint_blocks(model: nn.Module, **options: Any) -> None:
    """Wrap each repeated block in ``torch.utils.checkpoint``, as one would by hand."""
    for module in model.modules():
        if type(module).__name__ in _BLOCKS:

            def forward(*args: Any, inner: Any = module.forward, **kwargs: Any) -> Any:
                return checkpoint(
                    inner, *args, use_reentrant=False, **options, **kwargs
                )

            module.forward = forward  # type: ignore[method-assign]
