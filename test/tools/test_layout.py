"""Which part of the overlay may import which."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path


PACKAGE = "torch/_functorch/_activation_checkpointing"
ROOT = Path(__file__).parents[2] / "torch_overlay" / PACKAGE
# From the bottom up. Each part may import itself, and the parts listed beside it.
ALLOWED = {
    "knapsack_internals": "",
    "knapsack_hirschberg": "knapsack_internals",
    "knapsack_exact": "knapsack_hirschberg knapsack_internals",
    "warn": "",
    "peak_limit": "",
    "settings_checks": "",
    "settings": "peak_limit settings_checks",
    "graphs": "settings",
    "constraints": "graphs",
    "knapsack_ties": "knapsack_hirschberg knapsack_internals graphs constraints",
    "memory_model": "",
    "search": "memory_model knapsack_internals",
    "kernels": "graphs",
    "inductor": "graphs constraints memory_model kernels",
    "rewrites": "graphs",
    "peak": "warn peak_limit settings graphs constraints memory_model search kernels"
    " inductor rewrites",
    "memory": "warn peak_limit kernels",
    "plan": "memory_model",
    "units": "warn peak_limit graphs memory_model search kernels peak memory plan",
    "session": "warn peak_limit graphs memory units report",
    "report": "warn peak_limit graphs memory_model peak memory plan units",
    "hooks": "warn peak_limit settings graphs units session",
    "planner": "settings graphs constraints inductor peak units report",
    # Where released names are imported from.
    "peak_planner": "peak_limit",
    "step_limit": "memory session",
}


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
    assert set(map(part, FILES)) == set(ALLOWED)
    for file in FILES:
        extra = set(map(part, relative_imports(file))) - {part(file)}
        assert extra <= set(ALLOWED[part(file)].split()), file


# Within the step limit: what each unit may import of the others, and of the plans.
UNITS = {
    "optimizers": "",
    "pieces": "optimizers",
    "updates": "optimizers pieces",
    "tape": "hiding",
    "streaming": "hiding timeline",
    "compiled": "optimizers updates choosing measured planning sharing",
}
# The pager's modules, from the bottom up. None imports from its own row or a later one.
PAGER = (
    "errors generators modules swap",
    "host",
    "pages link",
    "addresses allocator clock ledger",
    "copies limits ops",
    "autocast",
    "kernels pager",
    "overflow",
    "calls",
    "mode",
)


def names_in(file, *parts):
    """The second names of what it imports from those parts."""
    found = (path for path in relative_imports(file) if part(path) in parts)
    return {path.relative_to(ROOT).parts[1] for path in found}


def test_the_units_know_only_what_they_may_of_each_other():
    for file in (f for f in (ROOT / "units").rglob("*.py") if f.stem != "__init__"):
        own = file.relative_to(ROOT).parts[1].removesuffix(".py")
        assert names_in(file, "units", "plan") <= {own, *UNITS[own].split()}, file


def test_the_pager_is_in_layers():
    rows = {name: row for row, names in enumerate(PAGER) for name in names.split()}
    for file in (f for f in (ROOT / "memory").glob("*.py") if f.stem != "__init__"):
        assert all(rows[name] < rows[file.stem] for name in names_in(file, "memory")), (
            file
        )


def test_each_class_has_a_name_of_its_own():
    texts = (file.read_text("utf-8") for file in FILES)
    names = Counter(
        n for text in texts for n in re.findall(r"^class (\w+)", text, re.M)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_there_is_no_cycle():
    def module(path):
        return path.parent if path.stem == "__init__" else path.with_suffix("")

    imports = {module(file): set(relative_imports(file)) for file in FILES}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(FILES)


def absolute_imports(file):
    return re.findall(r"^ *(?:from|import) torch\b.*", file.read_text("utf-8"), re.M)


def test_the_overlay_imports_itself_by_relative_paths():
    lines = [line for file in FILES for line in absolute_imports(file)]
    assert not [line for line in lines if "_activation_checkpointing" in line]


def test_the_pager_knows_nothing_of_the_compiler():
    """Its patch is of use alone. The session only asks for a report, if wanted."""
    (patch,) = (ROOT.parents[3] / "patches" / "src").glob("*-pager.txt")
    own = re.findall(rf"^Adds: {PACKAGE}/(.*)", patch.read_text("utf-8"), re.M)
    files = [f for f in FILES if str(f.relative_to(ROOT)).startswith(tuple(own))]
    imports = {str(i.relative_to(ROOT)) for f in files for i in relative_imports(f)}
    assert {
        name
        for name in imports
        if not name.startswith(("memory/", "session/", "units/"))
    } == {
        *("warn", "peak_limit", "graphs/autograd_nodes", "kernels/cpu_events"),
        "report/step_report",
    }
    assert not [name for name in imports if name.startswith("units/compiled")]


def test_only_the_hooks_reach_into_dynamo():
    for file in FILES:
        text = file.read_text("utf-8")
        if re.search(r"_dynamo\.(config|eval_frame|guards)|register_optimizer", text):
            assert part(file) == "hooks" or part(file) == "session", file


def test_models_searches_and_step_plans_know_nothing_of_torch():
    for file in FILES:
        if part(file) in ("memory_model", "search", "plan"):
            assert absolute_imports(file) == [], file
