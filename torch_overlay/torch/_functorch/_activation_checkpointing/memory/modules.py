"""Read a module's parameters without calling the script's code."""

from collections.abc import Iterator

from torch import nn


def parameters_of(module: nn.Module) -> Iterator[nn.Parameter]:
    """Scripts override ``parameters`` to return a list, or an optimizer's groups."""
    return (parameter for _, parameter in nn.Module.named_parameters(module))
