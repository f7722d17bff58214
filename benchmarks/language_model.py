"""A Llama with real proportions, and the ways to shrink its peak by hand."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn, Tensor
from torch.utils.checkpoint import checkpoint


def _redone(function: Callable[..., Tensor], *args: Tensor) -> Tensor:
    return checkpoint(function, *args, use_reentrant=False)


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, kv_heads: int, hidden: int) -> None:
        super().__init__()
        self.heads = heads, kv_heads, kv_heads
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.qkv = nn.ModuleList(
            nn.Linear(width, n * width // heads, False) for n in self.heads
        )
        self.out = nn.Linear(width, width, False)
        self.gate, self.up = (nn.Linear(width, hidden, False) for _ in range(2))
        self.down = nn.Linear(hidden, width, False)

    def attention(self, x: Tensor) -> Tensor:
        h = self.norms[0](x)
        q, k, v = (
            project(h).unflatten(-1, (heads, -1)).transpose(1, 2)
            for project, heads in zip(self.qkv, self.heads)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))

    def mlp(self, x: Tensor) -> Tensor:
        h = self.norms[1](x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))

    def forward(self, x: Tensor, slices: int = 1) -> Tensor:
        x = self.attention(x)
        if slices == 1:
            return self.mlp(x)
        return torch.cat([_redone(self.mlp, part) for part in x.chunk(slices, 1)], 1)


class LanguageModel(nn.Module):
    def __init__(
        self,
        layers: int = 8,
        width: int = 128,
        vocabulary: int = 4096,
        heads: int = 2,
        kv_heads: int = 2,
        hidden: int | None = None,
        layer: type[Layer] = Layer,
    ) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(
            layer(width, heads, kv_heads, hidden or width * 7 // 2)
            for _ in range(layers)
        )
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, vocabulary, False)

    def summed_loss(self, x: Tensor, tokens: Tensor) -> Tensor:
        logits = self.head(self.norm(x)).flatten(0, 1).float()
        return F.cross_entropy(logits, tokens.flatten(), reduction="sum")

    def hidden(self, tokens: Tensor, checkpointed: bool, mlp_slices: int = 1) -> Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            arguments: Any = x, mlp_slices
            x = _redone(layer, *arguments) if checkpointed else layer(*arguments)
        return x

    def forward(self, tokens: Tensor, checkpointed: bool = False) -> Tensor:
        return (
            self.summed_loss(self.hidden(tokens, checkpointed), tokens) / tokens.numel()
        )

    def sliced_by_hand(self, tokens: Tensor) -> Tensor:
        """Every block checkpointed, with the loss in 16 slices and each MLP in 4."""
        parts = zip(self.hidden(tokens, True, 4).chunk(16, 1), tokens.chunk(16, 1))
        losses = [_redone(self.summed_loss, *part) for part in parts]
        return torch.stack(losses).sum() / tokens.numel()

    def with_fused_loss(self, tokens: Tensor) -> Tensor:
        """Every block checkpointed, with ``F.linear_cross_entropy``."""
        x = self.norm(self.hidden(tokens, True)).flatten(0, 1)
        options = nn.LinearCrossEntropyOptions()  # type: ignore[attr-defined]
        return F.linear_cross_entropy(
            x, self.head.weight, tokens.flatten(), options=options
        )  # type: ignore[attr-defined]
