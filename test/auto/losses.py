"""Losses from many fields, each with a tensor that is far larger than its inputs.

Each takes two matrices of ``ROWS`` x ``WIDTH``, and a label for each row.
"""

import torch
import torch.nn.functional as F


ROWS, WIDTH = 384, 8
LOSSES = {}


def loss(function):
    return LOSSES.setdefault(function.__name__, function)


def places(like):
    return torch.arange(len(like), device=like.device)


@loss
def clip(a, b, labels):
    scores = 3 * a @ b.T
    return F.cross_entropy(scores, places(a)) + F.cross_entropy(scores.T, places(a))


@loss
def siglip(a, b, labels):
    signs = 2 * torch.eye(len(a), device=a.device, dtype=a.dtype) - 1
    return -F.logsigmoid(signs * (a @ b.T - 1)).sum() / len(a)


@loss
def simclr(a, b, labels):
    scores = F.cosine_similarity(a[:, None], b[None], dim=-1)
    scores = scores.masked_fill(torch.eye(len(a), device=a.device).bool(), -9)
    return F.cross_entropy(scores, labels)


@loss
def self_left_out(a, b, labels):
    return F.cross_entropy((a @ b.T).fill_diagonal_(-9), labels)


@loss
def dual_softmax(a, b, labels):
    scores = a @ b.T
    return (scores.softmax(0) * scores.softmax(1)).sum()


@loss
def info_nce_with_a_diagonal(a, b, labels):
    scores = a @ b.T
    return (scores.logsumexp(1) - scores.diagonal()).mean()


@loss
def supervised_contrast(a, b, labels):
    is_same, scores = labels[:, None] == labels, a @ b.T
    scores = scores - scores.max(1, keepdim=True).values.detach()
    chances = scores - scores.exp().sum(1, keepdim=True).log()
    return -((is_same * chances).sum(1) / is_same.sum(1)).mean()


@loss
def hardest_triplets(a, b, labels):
    distances, is_same = torch.cdist(a, b), labels[:, None] % 4 == labels % 4
    farthest = (distances * is_same).max(1).values
    nearest = torch.where(is_same, 99, distances).min(1).values
    return (farthest - nearest).relu().mean()


@loss
def chamfer(a, b, labels):
    distances = (a[:, None] - b).square().sum(-1)
    return distances.min(0).values.mean() + distances.min(1).values.mean()


@loss
def kernel_discrepancy(a, b, labels):
    def kernel(x, y):
        squares = x.square().sum(1)[:, None] + y.square().sum(1) - 2 * x @ y.T
        return torch.exp(-squares / 9).mean()

    return kernel(a, a) + kernel(b, b) - 2 * kernel(a, b)


@loss
def sinkhorn(a, b, labels):
    cost, u = torch.cdist(a, b, p=1), a.new_zeros(len(a))
    for _ in range(2):
        v = -(u[:, None] - cost).logsumexp(0)
        u = -(v - cost).logsumexp(1)
    return (torch.exp(u[:, None] + v - cost) * cost).sum()


@loss
def pairwise_ranking(a, b, labels):
    gaps, is_ordered = a[:, :1] - b[:, 0], labels[:, None] > labels
    return (F.softplus(-gaps) * is_ordered).sum() / is_ordered.sum()


@loss
def upper_triangle(a, b, labels):
    return (a @ b.T).triu(1).square().mean() + (a @ b.T).tril().abs().mean()


@loss
def arcface(a, b, labels):
    cosines = F.linear(F.normalize(a), F.normalize(b)).clamp(-0.99, 0.99)
    is_own = torch.zeros_like(cosines).scatter_(1, labels[:, None], 1.0)
    scores = is_own * (cosines.acos() + 0.3).cos() + (1 - is_own) * cosines
    return F.cross_entropy(4 * scores, labels, label_smoothing=0.1)


@loss
def focal(a, b, labels):
    scores, wanted = a @ b.T, F.one_hot(labels, len(b)).to(a.dtype)
    plain = F.binary_cross_entropy_with_logits(scores, wanted, reduction="none")
    return ((1 - torch.exp(-plain)) ** 2 * plain).mean()


@loss
def transducer(a, b, labels):
    joint = (a[:48, None] + b[:24]).tanh() @ b.T
    chances = joint.log_softmax(-1)
    picked = chances.gather(-1, labels[:24].expand(48, 24)[..., None])
    return -(chances[..., 0].cumsum(0).mean() + picked.mean())


@loss
def policy_entropy(a, b, labels):
    policy = torch.distributions.Categorical(logits=a @ b.T)
    return -(policy.log_prob(labels) + 0.1 * policy.entropy()).mean()


@loss
def mixture_density(a, b, labels):
    parts = torch.distributions.Normal(b, b.exp(), validate_args=False)
    return -parts.log_prob(a[:, None]).sum(-1).logsumexp(1).mean()


@loss
def nearest_codes(a, b, labels):
    codes = F.one_hot(torch.cdist(a, b).argmin(1), len(b)).to(a.dtype)
    return F.mse_loss(codes @ b, a) + codes.mean(0).square().sum()


@loss
def attention_by_hand(a, b, labels):
    weights = torch.einsum("qd,kd->qk", a, b).softmax(-1)
    return torch.einsum("qk,kd->qd", weights, b).square().mean()


@loss
def gated_hidden_layer(a, b, labels):
    gate, up = (a @ b.T).chunk(2, -1)
    return ((F.silu(gate) * up) @ b[: len(b) // 2]).square().mean()


@loss
def repeated_pairs(a, b, labels):
    pairs = a.repeat_interleave(96, 0), b[:96].repeat(len(a), 1)
    return (torch.cat(pairs, 1) @ b[:2].flatten()).sigmoid().mean()


@loss
def edge_messages(a, b, labels):
    a, b = a.repeat(1, 4), b.repeat(1, 4)
    source, target = labels.repeat(12), labels.roll(1).repeat_interleave(12)
    messages = (a[source] - b[target]).relu()
    return torch.zeros_like(a).index_add(0, target, messages).square().mean()


@loss
def two_heads_together(a, b, labels):
    p, q = (a @ b.T).log_softmax(-1), (b @ a.T).log_softmax(-1)
    middle = torch.stack([p, q]).logsumexp(0)
    gap = F.kl_div(middle, p, reduction="none", log_target=True)
    return gap[labels % 3 > 0].sum() + torch.logaddexp(p, q).topk(3).values.mean()


@loss
def a_row_at_a_time(a, b, labels):
    return sum(row.logsumexp(0) for row in (a @ b.T)[:5])


@loss
def rays(a, b, labels):
    light = F.softplus(torch.outer(a[:, 0], b[:, 0]))
    left = torch.exp(-light.cumsum(-1) / 99)
    return ((left * light) @ b).square().mean()
