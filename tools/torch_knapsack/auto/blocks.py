"""``--compile``: find a model's blocks by its structure, and ``torch.compile`` them."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._functorch._activation_checkpointing.memory.modules import parameters_of
from torch.utils.weak import WeakIdKeyDictionary

from .process import say, with_its_own_code


# A model with less than this share of its modules in repeated blocks is compiled whole.
_LEAST_REPEATED = 0.25
# These run their model in ways that are not worth tracing. They are known by name,
# since some take long to import.
_WRAPPERS = {"DataParallel", "DistributedDataParallel", "FullyShardedDataParallel"}


def kind_of(module: nn.Module) -> Hashable:
    """A key that is equal for the copies of a block."""
    shapes = tuple(
        (name, None if nn.parameter.is_lazy(p) else p.shape)
        for name, p in nn.Module.named_parameters(module)
    )
    return tuple(map(type, module.modules())), shapes


def is_compiled_by_the_script(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    own = vars(module)
    return own.get("_compiled_call_impl") is not None or any(
        hasattr(forward, "_torchdynamo_orig_callable")
        for forward in (own.get("forward"), type(module).forward)
    )


def _can_be_compiled(module: nn.Module) -> bool:
    """False for a container, a wrapper, and a single layer of PyTorch's."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    kind = type(module)
    is_layer = kind.__module__.startswith("torch.") and not module._modules
    return (
        (kind.forward is not nn.Module.forward or "forward" in vars(module))
        and not is_layer
        and _WRAPPERS.isdisjoint(base.__name__ for base in kind.__mro__)
        and next(parameters_of(module), None) is not None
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


def survey(root: nn.Module) -> Survey:
    able = list(filter(_can_be_compiled, root.modules()))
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
    return f"compiling {name} by block, with {backend}: {parts}."


def block(module: nn.Module, args: Any, kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


class Blocks:
    """The compiled blocks. Nothing is stored on a module, so copies of it are plain."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        # For each module that has been met, its compiled function or None.
        self._functions = WeakIdKeyDictionary()
        self._by_kind: dict[Hashable, Callable[..., Any]] = {}

    def _meet(self, root: nn.Module) -> None:
        parts = list(root.modules())
        for part in parts:
            self._functions.setdefault(part, None)
        if any(map(is_compiled_by_the_script, parts)):
            return
        found = survey(root)
        for module in found.blocks + found.others:
            if (kind := kind_of(module)) not in self._by_kind:
                function = with_its_own_code(block)
                self._by_kind[kind] = torch.compile(function, backend=self._backend)
            self._functions[module] = self._by_kind[kind]
        if found.blocks or found.others:
            say(describe(root, found, self._backend))

    def compiled(self, module: nn.Module, root: Any) -> Callable[..., Any] | None:
        """What to call with the module and its arguments, if it is compiled."""
        if module is root and module not in self._functions:
            self._meet(root)
        return self._functions.get(module)
