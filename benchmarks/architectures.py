"""Small networks of many kinds, each a row of blocks and a loss.

Those in ``HELD_OUT`` were first run once the estimate was finished.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn, Tensor
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    """``fn(x, *parts)``, where the parts are modules."""

    def __init__(self, fn: Callable[..., Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.fn, self.parts = fn, nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return self.fn(x, *self.parts)


def _mean_square(x: Tensor) -> Tensor:
    return x.float().square().mean()


class Net(nn.Module):
    def __init__(
        self,
        x: Tensor,
        blocks: list[nn.Module],
        loss: Callable[[Tensor], Tensor] = _mean_square,
        autocast: bool = False,
    ) -> None:
        super().__init__()
        self.x, self.blocks, self.loss = x, nn.ModuleList(blocks), loss
        self.autocast = autocast

    def forward(self, checkpointed: bool = False) -> Tensor:
        x = self.x
        with torch.autocast(x.device.type, torch.bfloat16, self.autocast):
            for block in self.blocks:
                x = (
                    checkpoint(block, x, use_reentrant=False)
                    if checkpointed
                    else block(x)
                )
            return self.loss(x)


def _times(count: int, make: Callable[[], nn.Module]) -> list[nn.Module]:
    return [make() for _ in range(count)]


def _residual(*layers: nn.Module) -> nn.Module:
    return Block(lambda x, inner: x + inner(x), nn.Sequential(*layers))


def _mlp(width: int = 64) -> nn.Module:
    up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
    return _residual(nn.LayerNorm(width), up, nn.GELU(), down)


def _conv(a: int, b: int, **options: Any) -> nn.Module:
    conv = nn.Conv2d(a, b, 3, padding=options.get("dilation", 1), **options)
    return nn.Sequential(conv, nn.BatchNorm2d(b), nn.ReLU())


def _unrolled(kind: type[nn.Module]) -> Net:
    def run(x: Tensor, cell: nn.Module) -> Tensor:
        state, outputs = None, []
        for row in x.unbind():
            state = cell(row, state)
            outputs.append(state[0] if isinstance(state, tuple) else state)
        return torch.stack(outputs)

    return Net(torch.randn(5, 512, 64), _times(4, lambda: Block(run, kind(64, 64))))


def gru() -> Net:
    return _unrolled(nn.GRUCell)


def lstm() -> Net:
    return _unrolled(nn.LSTMCell)


def graph_convolution() -> Net:
    source, target = torch.randint(2048, (2, 12_000))

    def run(x: Tensor, message: nn.Module, update: nn.Module) -> Tensor:
        sent = message(x[source]).relu()
        return update(torch.zeros_like(x).index_add(0, target, sent) + x).tanh()

    blocks = _times(5, lambda: Block(run, nn.Linear(32, 32), nn.Linear(32, 32)))
    return Net(torch.randn(2048, 32), blocks)


def graph_attention() -> Net:
    source, target = torch.randint(2048, (2, 12_000))

    def run(x: Tensor, project: nn.Module) -> Tensor:
        h = project(x)
        score = F.leaky_relu((h[source] * h[target]).mean(-1)).exp()
        total = score.new_ones(len(x)).scatter_add(0, target, score)
        return F.elu(
            h.index_add(0, target, h[source] * (score / total[target])[:, None])
        )

    return Net(torch.randn(2048, 32), _times(5, lambda: Block(run, nn.Linear(32, 32))))


def state_space() -> Net:
    def run(x: Tensor, inner: nn.Module, conv: nn.Module, out: nn.Module) -> Tensor:
        h, rate, gate = inner(x).chunk(3, -1)
        h = F.silu(conv(h.mT)[..., : x.size(1)].mT)
        decay = (-0.01 * F.softplus(rate)).cumsum(1)
        return x + out(decay.exp() * (h * (-decay).exp()).cumsum(1) * F.silu(gate) / 16)

    def block() -> nn.Module:
        conv = nn.Conv1d(64, 64, 4, padding=3, groups=64)
        return Block(run, nn.Linear(32, 192), conv, nn.Linear(64, 32))

    return Net(torch.randn(16, 128, 32), _times(5, block))


def gated_scan() -> Net:
    """A linear recurrence in closed form, as in a minimal GRU."""

    def run(x: Tensor, norm: nn.Module, inner: nn.Module, out: nn.Module) -> Tensor:
        gate, value = inner(norm(x)).chunk(2, -1)
        keep = 1 - 0.02 * gate.sigmoid()
        decay = keep.cumprod(1)
        return x + out(decay * ((1 - keep) * value / decay).cumsum(1))

    def block() -> nn.Module:
        return Block(run, nn.LayerNorm(32), nn.Linear(32, 128), nn.Linear(64, 32))

    return Net(torch.randn(16, 128, 32), _times(5, block))


def gated_products() -> Net:
    def run(x: Tensor, gate: nn.Module, value: nn.Module) -> Tensor:
        return x + (gate(x) + 5).sigmoid().cumprod(1) * value(x).tanh().cumsum(1) / 16

    blocks = _times(5, lambda: Block(run, nn.Linear(32, 32), nn.Linear(32, 32)))
    return Net(torch.randn(16, 256, 32), blocks)


def fourier_mixer() -> Net:
    def run(x: Tensor, mlp: nn.Module) -> Tensor:
        spectrum = torch.fft.rfft(x, dim=1, norm="ortho")
        return mlp(torch.fft.irfft(spectrum * spectrum.abs().tanh(), dim=1))

    return Net(torch.randn(16, 256, 32), _times(5, lambda: Block(run, _mlp(32))))


def transposed_convolutions() -> Net:
    widths = (128, 64, 32, 16, 8)
    blocks: list[nn.Module] = [
        nn.Sequential(nn.ConvTranspose2d(a, b, 4, 2, 1), nn.BatchNorm2d(b), nn.ReLU())
        for a, b in zip(widths, widths[1:])
    ]
    return Net(torch.randn(16, 128, 4, 4), blocks)


def depthwise_convolutions() -> Net:
    def block() -> nn.Module:
        up, down = nn.Conv2d(16, 64, 1), nn.Conv2d(64, 16, 1)
        return _residual(up, nn.ReLU6(), _conv(64, 64, groups=64), down)

    return Net(torch.randn(8, 16, 32, 32), _times(5, block))


def convolutions_3d() -> Net:
    def block() -> nn.Module:
        return nn.Sequential(
            nn.Conv3d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU()
        )

    return Net(torch.randn(2, 8, 20, 24, 24), _times(6, block))


def dilated_1d() -> Net:
    blocks = [
        _residual(nn.Conv1d(32, 64, 3, dilation=2**i, padding=2**i), nn.GLU(1))
        for i in range(7)
    ]
    return Net(torch.randn(4, 32, 2048), blocks)


def upsampling() -> Net:
    blocks: list[nn.Module] = [
        nn.Sequential(nn.Upsample(scale_factor=1.5, mode="bilinear"), _conv(16, 16))
        for _ in range(4)
    ]
    return Net(torch.randn(4, 16, 16, 16), blocks + _times(2, lambda: _conv(16, 16)))


def pixel_shuffle() -> Net:
    def block() -> nn.Module:
        up = nn.Conv2d(16, 64, 3, padding=1)
        return _residual(up, nn.PixelShuffle(2), nn.PReLU(), nn.MaxPool2d(2))

    return Net(torch.randn(8, 16, 32, 32), _times(5, block))


def channels_last() -> Net:
    x = torch.randn(8, 32, 32, 32).contiguous(memory_format=torch.channels_last)
    net = Net(x, _times(6, lambda: _residual(_conv(32, 32), _conv(32, 32))))
    return net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def dense_connections() -> Net:
    blocks: list[nn.Module] = [
        Block(lambda x, conv: torch.cat([x, conv(x)], 1), _conv(16 + 8 * i, 8))
        for i in range(6)
    ]
    return Net(torch.randn(8, 16, 32, 32), blocks)


def tied_weights() -> Net:
    table, tokens = nn.Embedding(256, 64), torch.randint(256, (2048,))
    return Net(
        tokens,
        [table, *[_mlp()] * 6],
        lambda x: F.cross_entropy(x @ table.weight.t(), tokens),
    )


def _attention(explicit: bool) -> nn.Module:
    def run(x: Tensor, qkv: nn.Module, mlp: nn.Module) -> Tensor:
        q, k, v = qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        if explicit:
            heads = F.dropout((q @ k.mT / 4).softmax(-1), 0.1) @ v
        else:
            heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return mlp(x + heads.transpose(1, 2).flatten(2))

    return Block(run, nn.Linear(64, 192), _mlp())


def attention_written_out() -> Net:
    return Net(torch.randn(8, 128, 64), _times(4, lambda: _attention(True)))


def bfloat16() -> Net:
    x = torch.randn(8, 256, 64).bfloat16()
    return Net(x, _times(4, lambda: _attention(False))).bfloat16()


def autocast() -> Net:
    return Net(torch.randn(2048, 64), _times(6, _mlp), autocast=True)


def autocast_convolutions() -> Net:
    blocks = _times(5, lambda: _residual(_conv(16, 32), _conv(32, 16)))
    return Net(torch.randn(8, 16, 32, 32), blocks, autocast=True)


def experts_with_capacity() -> Net:
    def run(x: Tensor, router: nn.Module, *experts: nn.Module) -> Tensor:
        scores, out = router(x).softmax(-1), x
        for column, expert in enumerate(experts):
            gate, rows = scores[:, column].topk(768)
            out = out.index_add(0, rows, expert(x[rows]) * gate[:, None])
        return out

    blocks = _times(3, lambda: Block(run, nn.Linear(64, 3), *_times(3, _mlp)))
    return Net(torch.randn(2048, 64), blocks)


def soft_experts() -> Net:
    def run(x: Tensor, router: nn.Module, up: nn.Module) -> Tensor:
        every = F.silu(up(x)).unflatten(-1, (8, -1))
        return x + torch.einsum("te,ted->td", router(x).softmax(-1), every)

    blocks = _times(5, lambda: Block(run, nn.Linear(32, 8), nn.Linear(32, 256)))
    return Net(torch.randn(2048, 32), blocks)


def contrastive_loss() -> Net:
    def loss(x: Tensor) -> Tensor:
        a, b = F.normalize(x, dim=1).chunk(2)
        return (a @ b.t() * 10).logsumexp(1).mean() - (a * b).sum(1).mean() * 10

    return Net(torch.randn(2048, 64), _times(4, _mlp), loss)


def focal_and_dice_loss() -> Net:
    mask = (torch.rand(8, 16, 32, 32) > 0.5).float()

    def loss(x: Tensor) -> Tensor:
        p, raw = (
            x.sigmoid(),
            F.binary_cross_entropy_with_logits(x, mask, reduction="none"),
        )
        return (raw * (p - mask).square()).mean() - (p * mask).sum() / (p + mask).sum()

    return Net(torch.randn(8, 16, 32, 32), _times(5, lambda: _conv(16, 16)), loss)


def ranking_loss() -> Net:
    def loss(x: Tensor) -> Tensor:
        nearest = torch.cdist(x[:1024], x[1024:]).sort(1).values[:, :8]
        return F.smooth_l1_loss(nearest, torch.ones_like(nearest))

    return Net(torch.randn(2048, 64), _times(4, _mlp), loss)


TUNED_ON = (
    *(gru, graph_convolution, state_space, transposed_convolutions),
    *(depthwise_convolutions, convolutions_3d, upsampling, channels_last),
    *(tied_weights, attention_written_out, bfloat16, autocast),
    *(experts_with_capacity, contrastive_loss, focal_and_dice_loss, dense_connections),
    *(gated_scan, gated_products, dilated_1d),
)
HELD_OUT = (
    *(lstm, graph_attention, fourier_mixer),
    *(pixel_shuffle, autocast_convolutions, soft_experts, ranking_loss),
)
