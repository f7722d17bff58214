"""Find the blocks of a model, by its structure."""

from collections import Counter
from typing import NamedTuple

from torch import nn


class Blocks(NamedTuple):
    """Those of one model, by id. A block has parts, and a sibling of its own class."""

    outer: set[int]
    # Those in a row inside an outer block, each with the number of such outer blocks.
    inner: dict[int, int]


def _repeated(module: nn.Module) -> dict[int, int]:
    """The ids of its children that are blocks, with the number of each one's class."""
    children = [c for c in module._modules.values() if c is not None and c._modules]
    counts = Counter(map(type, children))
    return {id(child): n for child in children if (n := counts[type(child)]) > 1}


def find_blocks(module: nn.Module, found: Blocks, outer_count: int = 0) -> Blocks:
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
        find_blocks(child, found, outer_count or count)
    return found
