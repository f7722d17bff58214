"""Find the blocks of a model, by its structure."""

from collections import Counter
from typing import NamedTuple

from torch import nn


class Blocks(NamedTuple):
    """A model's blocks, by id. A block has submodules, and a sibling of its class."""

    outer: set[int]
    # Blocks in a list inside an outer block, such as the layers of a U-Net's stage.
    # Each maps to the number of outer blocks of that class.
    inner: dict[int, int]


def _repeated(module: nn.Module) -> dict[int, int]:
    """For each child that is a block, by id: how many children have its class."""
    children = [c for c in module._modules.values() if c is not None and c._modules]
    counts = Counter(map(type, children))
    return {id(child): n for child in children if (n := counts[type(child)]) > 1}


def find_blocks(root: nn.Module) -> Blocks:
    _visit(root, found := Blocks(set(), {}), 0, set())
    return found


def _visit(module: nn.Module, found: Blocks, outer_count: int, seen: set[int]) -> None:
    seen.add(id(module))  # a module may refer to its parent
    repeated = _repeated(module)
    for child in module.children():
        count = repeated.get(id(child), 0)
        # A container of blocks, such as a ResNet's stage, is no block itself.
        is_stage = isinstance(child, nn.Sequential) and _repeated(child)
        if is_stage or isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            count = 0
        if count and not outer_count:
            found.outer.add(id(child))
        elif count and isinstance(module, (nn.ModuleList, nn.Sequential)):
            found.inner[id(child)] = outer_count
        if id(child) not in seen:
            _visit(child, found, outer_count or count, seen)
