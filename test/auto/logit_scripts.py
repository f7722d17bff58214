"""Random scripts that do all manner of things with a model's logits."""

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
    "data": lambda s, x: x.data,
    "dropout": lambda s, x: F.dropout(x, 0.3),
    "function": lambda s, x: Double.apply(x),
    "checkpoint": lambda s, x: checkpoint(torch.tanh, x, use_reentrant=False),
    "pickle": lambda s, x: pickle.loads(pickle.dumps(x.detach())),
    "save": lambda s, x: saved_and_loaded(x.detach()),
    "deepcopy": lambda s, x: copy.deepcopy(x.detach()),
    "mul_": lambda s, x: x.mul_(0.5),
    "iadd": lambda s, x: x.__iadd__(1),
    "setitem": lambda s, x: x.__setitem__((..., 0), 1.0) or x,
    "function_": lambda s, x: DoubleInPlace.apply(x),
    "copy_": lambda s, x: torch.zeros_like(x).copy_(x),
}
IN_PLACE = "mul_", "iadd", "setitem", "function_"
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

    def forward(self, ids):
        print(end="")  # so that only the head is of interest to the driver
        return self.head(hidden := self.tokens(ids) * 0.5), hidden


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
        # In eager mode, a change in place drops the hooks of a view, and a linear layer
        # with a bias returns a view.
        if name in IN_PLACE and "hook" in self.log and self.model.head.bias is not None:
            return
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
