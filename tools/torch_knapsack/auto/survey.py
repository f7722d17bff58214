"""Decide which modules of a model are compiled, from its structure alone."""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch
from torch import nn


# A model with less than this share of its modules in repeated blocks is compiled whole.
_LEAST_REPEATED = 0.25
# These run their model in ways that are not worth tracing. They are known by name,
# since some take long to import.
_WRAPPERS = {"DataParallel", "DistributedDataParallel", "FullyShardedDataParallel"}


def kind_of(module: nn.Module) -> Hashable:
    """Equal for the copies of a block."""
    shapes = tuple(
        (name, None if nn.parameter.is_lazy(p) else p.shape)
        for name, p in module.named_parameters()
    )
    return tuple(map(type, module.modules())), shapes


def is_compiled_by_the_script(module: nn.Module) -> bool:
    own = vars(module)
    return own.get("_compiled_call_impl") is not None or any(
        hasattr(forward, "_torchdynamo_orig_callable")
        for forward in (own.get("forward"), type(module).forward)
    )


def _can_be_a_region(module: nn.Module) -> bool:
    """Not a container, a wrapper, or one of PyTorch's single layers."""
    kind = type(module)
    is_layer = kind.__module__.startswith("torch.") and not module._modules
    return (
        (kind.forward is not nn.Module.forward or "forward" in vars(module))
        and not (is_layer or isinstance(module, torch.jit.ScriptModule))
        and _WRAPPERS.isdisjoint(base.__name__ for base in kind.__mro__)
        and next(module.parameters(), None) is not None
    )


class Survey(NamedTuple):
    # The repeated blocks, and the largest parts of the rest.
    blocks: list[nn.Module]
    others: list[nn.Module]


def _outermost(module: nn.Module, chosen: set[int]) -> Iterator[nn.Module]:
    if id(module) in chosen:
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, chosen)


def survey(root: nn.Module, is_open: bool = False) -> Survey:
    """The regions of ``root``. If it ``is_open``, it may not be one itself."""
    able = list(filter(_can_be_a_region, root.modules()))[
        is_open and _can_be_a_region(root) :
    ]
    kinds = {id(module): kind_of(module) for module in able if module._modules}
    counts = Counter(kinds.values())
    repeated = {key for key, kind in kinds.items() if counts[kind] > 1}
    blocks = list(dict.fromkeys(_outermost(root, repeated)))
    inside = {id(module) for block in blocks for module in block.modules()}
    if len(inside) < _LEAST_REPEATED * len(list(root.modules())):
        blocks, inside = [], set()
    apart = {id(m) for m in able if inside.isdisjoint(map(id, m.modules()))}
    return Survey(blocks, list(dict.fromkeys(_outermost(root, apart))))


def describe(root: nn.Module, found: Survey, backend: str) -> str:
    name = type(root).__name__
    if found.others == [root]:
        return f"compiling {name} whole, with {backend}."
    counts = Counter(type(module).__name__ for module in found.blocks + found.others)
    parts = ", ".join(f"{count} x {kind}" for kind, count in counts.items())
    return f"compiling {name} by region, with {backend}: {parts}."
