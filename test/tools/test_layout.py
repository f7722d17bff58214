"""Which part of the overlay may import which."""

import ast
import graphlib
import re
from pathlib import Path


PACKAGE = "torch/_functorch/_activation_checkpointing"
ROOT = Path(__file__).parents[2] / "torch_overlay" / PACKAGE
# Each part may import those listed, and itself. The doors may import any.
ALLOWED = {
    "knapsack_internals": "",
    "knapsack_hirschberg": "knapsack_internals",
    "knapsack_exact": "knapsack_hirschberg knapsack_internals",
    "peak_limit": "",
    "settings": "peak_limit",
    "settings_checks": "settings graphs",
    "graphs": "settings",
    "constraints": "graphs",
    "memory_model": "",
    "search": "memory_model knapsack_hirschberg",
    "backends": "graphs constraints memory_model",
    "slicing": "graphs",
    "call_checks": "",
    "ranks": "graphs",
    "plan_space": "graphs memory_model backends search slicing call_checks ranks",
    "refusal": "peak_limit graphs memory_model backends plan_space",
    "step": "peak_limit memory_model backends call_checks",
    "report": "peak_limit settings graphs memory_model plan_space refusal step",
}
DOORS = ("planner", "peak_planner", "step_planner", "step_limit", "compile_hook")


def relative_imports(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            folder = file.parents[node.level - 1]
            names = [node.module] if node.module else [a.name for a in node.names]
            yield from (folder.joinpath(*name.split(".")) for name in names)


def part(path):
    return path.relative_to(ROOT).parts[0].removesuffix(".py")


FILES = sorted(ROOT.rglob("*.py"))


def test_each_part_imports_only_what_it_may():
    for file in FILES:
        if (name := part(file)) not in DOORS:
            extra = set(map(part, relative_imports(file))) - {name}
            assert extra <= set(ALLOWED[name].split()), file


def test_there_is_no_cycle():
    def module(path):
        return path.parent if path.stem == "__init__" else path.with_suffix("")

    imports = {module(file): set(relative_imports(file)) for file in FILES}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(FILES)


def absolute_imports(file):
    return re.findall(r"^ *(?:from|import) torch\b.*", file.read_text("utf-8"), re.M)


def test_one_module_imports_the_partitioner():
    lines = [(f.name, line) for f in FILES for line in absolute_imports(f)]
    assert [name for name, line in lines if "partitioners" in line] == [
        "partitioner.py"
    ]
    assert not [line for _, line in lines if "_activation_checkpointing" in line]


def test_the_model_and_the_search_know_nothing_of_torch():
    for file in FILES:
        if part(file) in ("memory_model", "search"):
            assert absolute_imports(file) == [], file
