"""What import-linter, which `make lint` runs, cannot say about the package."""

import ast
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from importlib.metadata import entry_points

import pytest

from bench_runner.config.registry import REGISTRIES
from tests.harness import ROOT

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for path in ROOT.glob("bench_runner/**/*.py")
}


def imports_of(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in SOURCES else node.module


IMPORTS = {module: set(imports_of(tree)) & SOURCES.keys() for module, tree in SOURCES.items()}


def test_no_modules_import_each_other_in_a_circle():
    """Also not from within a function. The top package only hands out the Python functions."""
    assert "bench_runner.config.config" in IMPORTS["bench_runner.measure.measurement"]
    try:
        TopologicalSorter(IMPORTS | {"bench_runner": set()}).prepare()
    except CycleError as error:
        pytest.fail(" -> ".join(reversed(error.args[1])))


def test_the_supervisor_imports_no_torch():
    """That covers every command, each spec and each source's planning, with all that they import."""
    fronts = ("bench_runner.api", "bench_runner.cli", "bench_runner.plugins.specs", "bench_runner.plugins.launch")
    drivers = ("bench_runner.run.slurm", "bench_runner.run.lanes", "bench_runner.report", "bench_runner.store")
    modules = [name for name in SOURCES if name.startswith(fronts + drivers) or name.endswith((".spec", ".planning"))]
    code = "import sys; sys.modules['torch'] = None\n" + "\n".join(f"import {name}" for name in modules)
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "bench_runner.backends.openvino.spec" in modules


def test_specs_and_checks_import_nothing_that_is_built_on_them():
    """import-linter lets any package import these, so they must not lead back up."""
    ground = tuple(f"bench_runner.{name}" for name in ("status", "portable", "core", "protocol", "config"))
    for module, imported in IMPORTS.items():
        if module.endswith(".spec"):
            above = {name for name in imported if not name.startswith(ground) and not name.endswith("spec")}
        elif module.startswith("bench_runner.verify.checks."):
            allowed = (*ground, "bench_runner.models", "bench_runner.devices", "bench_runner.verify.checks")
            above = {name for name in imported if not name.startswith(allowed) and not name.endswith("spec")}
        else:
            continue
        assert not above, module


def test_our_own_plug_ins_are_entry_points_like_any_other():
    for registry in REGISTRIES.values():
        installed = {point.name: point.load() for point in entry_points(group=registry.group)}
        assert {name: installed[name] for name in registry.builtin} == {
            name: registry.spec(name) for name in registry.builtin
        }
