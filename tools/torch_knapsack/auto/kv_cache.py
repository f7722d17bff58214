"""Let the blocks of a ``transformers`` model share a graph, though each fills a cache.

A block writes to its own layer of the cache, so Dynamo would compile each block anew.
An empty layer only returns what it is given. So the block gets a stand-in that does the
same and notes the tensors, which then go to the real cache.
"""

import functools
import sys
from typing import Any

from torch import nn, Tensor


_GROWING_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


class StandIn:
    def __init__(self) -> None:
        self.updates: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def update(
        self, keys: Tensor, values: Tensor, *rest: Any, **named: Any
    ) -> tuple[Tensor, Tensor]:
        self.updates.append(((keys, values, *rest), named))
        return keys.contiguous(), values.contiguous()

    def __getattr__(self, name: str) -> Any:
        # Not an AttributeError, which ``hasattr`` would take for an answer.
        raise RuntimeError(f"the block reads {name} from its cache")


@functools.cache
def _stand_in_class(kind: type) -> type[StandIn]:
    """It passes the block's ``isinstance`` checks."""
    return type("StandIn", (StandIn, kind), {})


def stand_in_for(value: object, block: nn.Module) -> StandIn | None:
    """None unless ``value`` is a cache with nothing in it for ``block``."""
    library = sys.modules.get("transformers.cache_utils")
    kind: Any = getattr(library, "DynamicCache", None)
    if type(value) is not kind or getattr(value, "offloading", True):
        return None
    indices = {vars(module).get("layer_idx") for module in block.modules()} - {None}
    if len(indices) != 1 or type(index := indices.pop()) is not int:
        return None
    for layer in getattr(value, "layers", ())[index : index + 1]:
        if type(layer).__name__ not in _GROWING_LAYERS or layer.get_seq_length():
            return None
    return _stand_in_class(kind)()  # type: ignore[arg-type]
