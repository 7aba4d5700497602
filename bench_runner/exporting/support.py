"""The support package of an export: a copy of `bench_runner.portable`, and of the code that runs each runtime."""

import ast
import hashlib
import pickletools
import re
import shutil
import zipfile
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path

from bench_runner import backends, portable, status
from bench_runner.exporting import layout
from bench_runner.portable.storage import HOME

LAUNCHER = Path(__file__).with_name("launcher")
_ABOUT = '"""What model.py runs on. It is a copy of the code that the measurement ran."""\n'
_ABSOLUTE_IMPORT = re.compile(r"^( *)from bench_runner\.(portable\.?)?", re.MULTILINE)


@cache
def sources() -> dict[str, str]:
    """Returns the text of each module, by its name, with relative imports."""
    files = [*sorted(Path(portable.__file__).parent.glob("*.py")), *_runtime_files(), Path(status.__file__)]
    texts = {file.stem: file.read_text(encoding="utf-8") for file in files}
    texts["__init__"] = _ABOUT
    return {name: _ABSOLUTE_IMPORT.sub(r"\1from .", text) for name, text in texts.items()}


def _runtime_files() -> list[Path]:
    """Returns each `backends/NAME/in_NAME*.py`."""
    files = Path(backends.__file__).parent.glob("*/in_*.py")
    return sorted(file for file in files if file.stem.startswith(f"in_{file.parent.name}"))


def package_name(modules: Collection[str] | None = None) -> str:
    """Returns the name of the package of these modules, or of all.

    It follows from their code, so that several exports can be loaded in one process.
    """
    texts = {name: sources()[name] for name in sorted(modules or sources())}
    return f"support_{hashlib.sha256(repr(texts).encode()).hexdigest()[:8]}"


def copy_into(folder: Path, modules: Collection[str] | None = None) -> None:
    """Writes the package of these modules, or of all."""
    package = folder / package_name(modules)
    package.mkdir(exist_ok=True)
    for name in modules or sources():
        (package / f"{name}.py").write_text(sources()[name], encoding="utf-8")


def copy_launcher_into(folder: Path) -> None:
    """Writes run.py, and what it needs beside the package."""
    for name in (layout.RUNNER, layout.STARTUP):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(LAUNCHER / Path(name).name, folder / name)


def keep_only_used(folder: Path) -> None:
    """Replaces a written folder's package by one of just the modules that its code and its pickles import."""
    whole = package_name()
    shutil.rmtree(folder / whole)
    texts = {file: file.read_text(encoding="utf-8") for file in sorted(folder.rglob("*.py"))}
    pending = {"__init__"}
    for text in texts.values():
        pending.update(_imported_by(text))
    for file in layout.pickles_in(folder):
        pending.update(_named_in(file))
    used: set[str] = set()
    while pending:
        name = pending.pop()
        used.add(name)
        pending |= set(_imported_by(sources()[name])) - used
    copy_into(folder, used)
    for file, text in texts.items():
        file.write_text(text.replace(whole, package_name(used)), encoding="utf-8")


def _imported_by(text: str) -> Iterator[str]:
    """Yields the package's modules that some code imports, also within its functions."""
    whole = package_name()
    for node in _run_statements(ast.parse(text)):
        if not isinstance(node, ast.ImportFrom):
            continue
        package, _, module = (node.module or "").partition(".")
        if node.level:
            module = package
        elif package != whole:
            continue
        if module:
            yield module
        else:
            yield from (alias.name for alias in node.names)


def _run_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Yields the nodes within this one, except those that only a type checker reads."""
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield child
            yield from _run_statements(child)


def _named_in(file: Path) -> Iterator[str]:
    """Yields the package's modules whose classes and functions a pickle names."""
    with zipfile.ZipFile(file) as archive:
        content = archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
    for _, argument, _ in pickletools.genops(content):
        if isinstance(argument, str) and argument.startswith(HOME):
            module = argument.removeprefix(HOME).partition(" ")[0]
            if module in sources():
                yield module
