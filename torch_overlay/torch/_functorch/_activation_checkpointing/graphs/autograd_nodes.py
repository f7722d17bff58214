"""Questions about autograd's graph, as opposed to FX's."""

import torch


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_compiled_node(node: object) -> bool:
    """Whether it is the backward of a compiled graph."""
    return hasattr(getattr(node, "_forward_cls", None), "compiled_fw")
