"""Questions about the nodes of autograd's graph, as opposed to FX's."""


def is_compiled_node(node: object) -> bool:
    """Whether it is the backward of a compiled graph."""
    return hasattr(getattr(node, "_forward_cls", None), "compiled_fw")
