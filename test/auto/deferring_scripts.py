"""Random scripts that do all manner of things with a model's largest tensor."""

import contextlib
import copy
import io
import pickle
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


WIDTH, CLASSES = 4, 24


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


# Each takes the script and a tensor.
OPS = {
    "float": lambda s, x: x.float(),
    "bfloat16": lambda s, x: x.to(torch.bfloat16),
    "rows": lambda s, x: x.view(-1, x.size(-1)),
    "reshape": lambda s, x: x.reshape(-1, x.size(-1)),
    "flatten": lambda s, x: x.flatten(),
    "shift": lambda s, x: x[..., :-1, :],
    "last": lambda s, x: x[:, -1],
    "classes": lambda s, x: x[..., 2:],
    "contiguous": lambda s, x: x.contiguous(),
    "transpose": lambda s, x: x.transpose(-1, -2),
    "detach": lambda s, x: x.detach(),
    "clone": lambda s, x: x.clone(),
    "scale": lambda s, x: x / s.rng.choice([0.5, 2, 3.0]),
    "negate": lambda s, x: 1 - x,
    "cap": lambda s, x: 3 * torch.tanh(x / 3),
    "temperature": lambda s, x: x * s.model.temperature,
    "bias": lambda s, x: x + s.operand(x.shape[-1:]),
    "large": lambda s, x: s.operand(x.shape) * x,
    "pair": lambda s, x: x - s.like(x),
    "mask": lambda s, x: x[s.operand(x.shape[:-1]) > 0],
    "index": lambda s, x: x[s.labels(x.shape[:1], len(x))],
    "fill": lambda s, x: x.masked_fill(s.operand(x.shape[-1:]) > 0, -2.0),
    "softmax": lambda s, x: x.softmax(s.rng.choice([-1, 0])),
    "log_softmax": lambda s, x: F.log_softmax(x, dim=-1),
    "logsumexp": lambda s, x: x.logsumexp(-1),
    "max": lambda s, x: x.max(-1).values,
    "topk": lambda s, x: x.topk(2)[0],
    "argmax": lambda s, x: s.close_to_the_most(x),
    "gather": lambda s, x: x.gather(-1, s.labels((*x.shape[:-1], 1), x.size(-1))),
    "mean": lambda s, x: x.mean(),
    "loss": lambda s, x: F.cross_entropy(
        x.reshape(-1, x.size(-1)), s.labels((x[..., 0].numel(),), x.size(-1))
    ),
    "cumsum": lambda s, x: x.cumsum(-1),
    "cat": lambda s, x: torch.cat([x, s.like(x)]),
    "split": lambda s, x: x.chunk(2)[0],
    "unsafe_split": lambda s, x: sum(
        p.tanh_().sum() for p in (x * 2).unsafe_chunk(2, -1)
    ),
    "data": lambda s, x: x.data,
    "dropout": lambda s, x: F.dropout(x, 0.3),
    "function": lambda s, x: Double.apply(x),
    "checkpoint": lambda s, x: checkpoint(torch.tanh, x, use_reentrant=False),
    "pickle": lambda s, x: pickle.loads(pickle.dumps(x.detach())),
    "save": lambda s, x: saved_and_loaded(x.detach()),
    "deepcopy": lambda s, x: copy.deepcopy(x.detach()),
    "stack": lambda s, x: torch.stack([x, s.like(x)]).logsumexp(0),
    "logaddexp": lambda s, x: torch.logaddexp(x, s.like(x)),
    "kl_div": lambda s, x: F.kl_div(
        x.log_softmax(-1),
        s.like(x).log_softmax(-1),
        reduction=s.rng.choice(["none", "sum", "batchmean"]),
        log_target=True,
    ),
    "mse_loss": lambda s, x: F.mse_loss(x, s.like(x)),
    "bce": lambda s, x: F.binary_cross_entropy_with_logits(x, s.like(x).sigmoid()),
    "weighted_loss": lambda s, x: F.cross_entropy(
        x.flatten(0, -2),
        s.labels((x[..., 0].numel(),), x.size(-1)),
        s.operand(x.shape[-1:]).abs() + 1,
        ignore_index=x.size(-1) + 1,
        label_smoothing=s.rng.choice([0, 0.1]),
    ),
    "sum": lambda s, x: x.sum(s.dim(x), keepdim=s.rng.random() < 0.5),
    "mean_of_a_dim": lambda s, x: x.mean(s.dim(x)),
    "amax": lambda s, x: (x + s.operand(x.shape[-2:])).detach().amax(),
    "norm": lambda s, x: (x.square() + 1).norm(dim=s.rng.choice([None, 0, -1])),
    "std": lambda s, x: (x + s.operand(x.shape[-1:])).std(-1),
    "layer_norm": lambda s, x: F.layer_norm(x, x.shape[-1:], eps=0.1),
    "project": lambda s, x: x @ s.operand((x.size(-1), s.rng.choice([2, 30]))) / 5,
    "gram": lambda s, x: x.mT @ s.like(x) / 9,
    "narrow": lambda s, x: x.narrow(d := s.dim(x), 1, s.rng.randrange(1, x.size(d))),
    "select": lambda s, x: x.select(s.dim(x), -1),
    "every_other": lambda s, x: x[::2],
    "unbind": lambda s, x: sum(part.square().mean() for part in x.unbind()[:4]),
    "cat_along": lambda s, x: torch.cat([x, s.like(x)], s.dim(x)),
    "pad": lambda s, x: F.pad(x, (0, 0, 1, 1)),
    "expand": lambda s, x: x[None].expand(2, *x.shape).mean(0),
    "first_mask": lambda s, x: x[s.operand(x.shape[:1]) > -0.5],
    "pick": lambda s, x: x[tuple(s.labels((7,), n) - n // 2 for n in x.shape[:2])],
    "index_select": lambda s, x: x.index_select(
        d := s.dim(x), s.labels((9,), x.size(d))
    ),
    "scatter": lambda s, x: x.scatter(
        -1, s.labels((*x.shape[:-1], 1), x.size(-1)), 2.0
    ),
    "scatter_add": lambda s, x: x.new_zeros(2, *x.shape[1:]).scatter_add_(
        0, s.labels(x.shape, 2), x
    ),
    "index_add": lambda s, x: x.new_ones(2, *x.shape[1:]).index_add_(
        0, s.labels(x.shape[:1], 2), x, alpha=2
    ),
    "put": lambda s, x: x.new_zeros(2, *x.shape[1:]).index_put_(
        (s.labels(x.shape[:1], 2),), x, accumulate=True
    ),
    "where": lambda s, x: torch.where(s.operand(x.shape[-1:]) > 0, x, 0.5),
    "one_hot": lambda s, x: x * F.one_hot(s.labels(x.shape[:-1], 2), x.size(-1)),
    "native_dropout": lambda s, x: torch.native_dropout(x, 0.4, True)[0],
    "no_rule": lambda s, x: x.renorm(2, 0, 3),
    "roll": lambda s, x: x.roll(1, s.dim(x)),
    "triangle": lambda s, x: x.triu(1) - x.tril(-1),
    "repeat": lambda s, x: x.repeat([1] * (x.dim() - 1) + [2]),
    "eye": lambda s, x: x + torch.eye(*x.shape[-2:], device=x.device),
    "diagonal": lambda s, x: s.square(x).diagonal() + s.square(x).T,
    "fill_diagonal_": lambda s, x: s.square(x).fill_diagonal_(2),
    "both_softmaxes": lambda s, x: x.softmax(0) * x.log_softmax(-1) * x.softmax(1),
    "dlpack": lambda s, x: torch.from_dlpack(x.detach()) + 0 if x.is_cpu else x,
    "repr": lambda s, x: repr(x) and x,
    "parameter": lambda s, x: nn.Parameter(x).clone(),
    "set_data": lambda s, x: setattr(y := x.new_zeros(1), "data", x) or y.clone(),
    "its_data": lambda s, x: setattr(y := x.detach() * 2, "data", x.detach() + 1) or y,
    "relu_": lambda s, x: (x + 0.01234).view(x.shape).relu_(),
    "fill_a_row": lambda s, x: x.__setitem__((slice(None), slice(1, 2)), 2) or x,
    "cat_one": lambda s, x: torch.cat([2 * x[:1], x]),
    "attention": lambda s, x: F.scaled_dot_product_attention(*[x[None] / 3] * 3)[0],
    "fill_rows": lambda s, x: x.__setitem__(slice(1), 0.5) or x,
    "unsqueeze_": lambda s, x: (x * 2).unsqueeze_(0),
    "out": lambda s, x: torch.neg(x.detach(), out=(x * 2).detach()),
    "mul_": lambda s, x: x.mul_(0.5),
    "iadd": lambda s, x: x.__iadd__(1),
    "setitem": lambda s, x: x.__setitem__((..., 0), 1.0) or x,
    "function_": lambda s, x: DoubleInPlace.apply(x),
    "copy_": lambda s, x: torch.zeros_like(x).copy_(x),
}
# Each takes a linear layer, small rows for it, and their tokens.
ORIGINS = {
    "head": lambda head, x, ids: head(x),
    "broadcast": lambda head, x, ids: x[..., :1] - head.weight[:, 0],
    "cdist": lambda head, x, ids: torch.cdist(x + 0.1, head.weight[None]),
    "lookup": lambda head, x, ids: x.flatten(0, 1)[
        (ids[..., None] + ids[0]) % 15
    ].flatten(2),
    "scores": lambda head, x, ids: x @ head.weight.T.expand(len(x), -1, -1),
}
ACTIONS = {
    "forward": 2,
    "op": 14,
    "read": 2,
    "backward": 3,
    "update": 1,
    "change_operands": 1,
    "hook": 1,
    "gradient": 1,
    "retain": 1,
    "second_derivative": 0.5,
    "forget": 0.5,
}


class Model(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.tokens = nn.Embedding(CLASSES, WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES, bias=rng.random() < 0.5)
        self.temperature = nn.Parameter(torch.tensor(0.7))
        if rng.random() < 0.5:
            self.head.weight = self.tokens.weight
        self.origin = rng.choice(["head"] * 3 + list(ORIGINS))

    def forward(self, ids):
        hidden = self.tokens(ids) * 0.5
        return ORIGINS[self.origin](self.head, hidden, ids), hidden


class Script:
    """``seen`` has all that it observed, and ``log`` what it did."""

    def __init__(self, seed, device):
        torch.manual_seed(seed)
        self.rng, self.device = random.Random(seed), device
        self.model = Model(self.rng).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.3)
        self.pool, self.operands, self.seen, self.log = [], [], [], []
        self.times, self.is_exact = [], True

    def operand(self, shape):
        self.operands.append(torch.randn(tuple(shape)).to(self.device))
        return self.operands[-1]

    def labels(self, shape, count):
        self.operands.append(torch.randint(count, tuple(shape)).to(self.device))
        return self.operands[-1]

    def dim(self, x):
        return self.rng.randrange(x.dim())

    def square(self, x):
        rows = x.flatten(0, -2)
        return rows[: min(rows.shape), : min(rows.shape)].clone()

    def like(self, x):
        return self.rng.choice([t for t in self.pool if t.shape == x.shape])

    def close_to_the_most(self, x):
        """Rounding may break a tie in another way, so the index is not compared."""
        return x.gather(-1, x.argmax(-1, keepdim=True)).detach()

    def pick(self, needs_gradient=False):
        pool = [t for t in self.pool if t.requires_grad or not needs_gradient]
        if not pool:
            return None
        x = self.rng.choice(pool[-self.rng.choice([1, 2, 9]) :])
        self.log.append(f"#{[t is x for t in self.pool].index(True)}")
        return x

    def see(self, tensor):
        self.times.append(len(self.log))
        self.seen.append(
            None if tensor is None else tensor.detach().float().cpu().clone()
        )

    def mode(self):
        name = self.rng.choices(
            ["", "no_grad", "inference", "autocast"], [20, 2, 1, 1]
        )[0]
        self.log.append(name)
        if name == "autocast" and self.device == "cpu":
            self.is_exact = False
            return torch.autocast("cpu", torch.bfloat16)
        modes = {"no_grad": torch.no_grad, "inference": torch.inference_mode}
        return modes.get(name, contextlib.nullcontext)()

    def forward(self):
        with self.mode():
            logits, hidden = self.model(torch.randint(CLASSES, (3, 5)).to(self.device))
        self.operands.append(hidden)
        self.pool.append(logits)

    def op(self):
        x, name = self.pick(), self.rng.choice(list(OPS))
        self.log.append(f"{name} -> #{len(self.pool)}")
        self.is_exact &= name != "bfloat16"
        if x.dim() > 1 and min(x.shape) > 1 and (name != "rows" or x.is_contiguous()):
            with self.mode():
                result = OPS[name](self, x)
                # A view that is made with gradients off claims to have one, in vain.
                if result is not x and not torch.is_grad_enabled():
                    result = result.detach()
            self.pool.append(result)
            facts = *result.shape, result.element_size(), result.requires_grad
            self.see(torch.tensor(facts))

    def read(self):
        self.see(torch.tensor(self.pick().tolist()))

    def loss(self):
        x = self.pick(needs_gradient=True)
        return None if x is None else x.square().mean()

    def backward(self):
        if (loss := self.loss()) is not None:
            loss.backward(retain_graph=True)
            for parameter in self.model.parameters():
                self.see(parameter.grad)

    def update(self):
        if self.rng.random() < 0.5:
            self.optimizer.step()
            self.optimizer.zero_grad()
        else:
            self.model.head.weight.data.mul_(0.9)
        # Eager mode's own gradients are of no use once a weight has changed.
        with torch.no_grad():
            self.pool = [t.detach() for t in self.pool]

    def change_operands(self):
        self.pool = [t.detach() for t in self.pool]
        with torch.inference_mode():
            for operand in self.operands:
                operand.zero_()

    def hook(self):
        if (x := self.pick(needs_gradient=True)) is not None and x.grad_fn is not None:
            x.register_hook(lambda gradient: None if gradient is None else 2 * gradient)

    def retain(self):
        if (x := self.pick(needs_gradient=True)) is not None:
            x.retain_grad()
            self.backward()
            self.see(x.grad)

    def gradient(self):
        loss, x = self.loss(), self.pick(needs_gradient=True)
        if loss is not None:
            self.see(
                *torch.autograd.grad(loss, x, retain_graph=True, allow_unused=True)
            )

    def second_derivative(self):
        weight = self.model.tokens.weight
        # A hook that changes gradients is not called again for their own gradients.
        if "hook" not in self.log and (loss := self.loss()) is not None:
            options = {"retain_graph": True, "allow_unused": True}
            (first,) = torch.autograd.grad(loss, weight, create_graph=True, **options)
            if first is not None and first.requires_grad:
                self.see(*torch.autograd.grad(first.square().sum(), weight, **options))

    def forget(self):
        self.pool = self.pool[-1:]

    def finish(self):
        for tensor in self.pool:
            self.see(tensor)

    def actions(self, count=14):
        names = self.rng.choices(list(ACTIONS), list(ACTIONS.values()), k=count)
        return ["forward", *names, "backward", "finish"]

    def do(self, action):
        self.log.append(action)
        getattr(self, action)()
