"""What import-linter, which `make lint` runs, cannot say about the package."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from importlib.metadata import entry_points

from bench_runner.specs.registry import REGISTRIES
from tests.harness import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for path in ROOT.glob("bench_runner/**/*.py")
}


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for module, tree in MODULES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(module)
    assert len(homes) > 100 and not {name: own for name, own in homes.items() if len(own) > 1}


def test_no_modules_import_each_other_in_a_circle():
    """Also not from within a function. The top package only hands out the Python functions."""
    imports = {
        module: {
            f"{node.module}.{alias.name}" if f"{node.module}.{alias.name}" in MODULES else node.module
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        for module, tree in MODULES.items()
        if module != "bench_runner"
    }
    assert set(TopologicalSorter(imports).static_order()) >= imports.keys()


def test_our_own_plug_ins_are_entry_points_like_any_other():
    for registry in REGISTRIES.values():
        installed = {point.name: point.load() for point in entry_points(group=registry.group)}
        assert {name: installed[name] for name in registry.own} == {name: registry.spec(name) for name in registry.own}
