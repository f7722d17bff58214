"""What a person would call a node: its op, and the module that it came from."""

import ast
import re

from torch.fx import Node

from .nodes import producer


_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5}|[\\nrt'])")


def _path_parts(source: ast.expr) -> list[str]:
    if isinstance(source, ast.Attribute):
        return [*_path_parts(source.value), source.attr]
    if isinstance(source, ast.Subscript):
        return [*_path_parts(source.value), str(ast.literal_eval(source.slice))]
    if isinstance(source, ast.Call) and len(source.args) == 2:  # getattr
        return [*_path_parts(source.args[0]), str(ast.literal_eval(source.args[1]))]
    if isinstance(source, ast.Name):
        return [] if source.id in ("L", "G") else [source.id]
    raise ValueError(source)


def module_name(node: Node) -> str:
    """``layers.0.mlp``, from Dynamo's ``L['self']._modules['layers'][0].mlp``."""
    meta = producer(node).meta
    stack = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    source = str(next(reversed(stack.values()))[0])
    try:
        parts = _path_parts(ast.parse(source, mode="eval").body)
        source = ".".join(part for part in parts if part != "_modules")
    except (SyntaxError, ValueError):
        # Dynamo has joined the names with dots already, but left repr's escapes in.
        source = re.sub(r"^[LG]\['(\w+)'\]", r"\1", source)
        source = _ESCAPE.sub(lambda match: ast.literal_eval(f"'{match[0]}'"), source)
    # Drop the prefix that names the compiled module itself.
    return re.sub(r"^(self|fn|args\[0\]|args\.0)(\.|$)", "", source)


def op_name(node: Node) -> str:
    op = producer(node)
    if op.op == "placeholder":
        return "tangent" if "tangents" in op.name else "input"
    target = getattr(op.target, "overloadpacket", op.target)
    return getattr(target, "__name__", str(target))
