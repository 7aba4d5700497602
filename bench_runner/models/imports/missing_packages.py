"""Turns a failed import in a model's code into the command that installs all that the code lacks.

Python stops at the first missing module, and research code often lacks several. So the imports that would have
followed are read from the source, without running it.
"""

import ast
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bench_runner.core import extras
from bench_runner.models.imports.source_files import is_user_file

_MOST_QUOTED = 200


@contextmanager
def naming_missing_packages(may_be_user_code: bool) -> Iterator[None]:
    """Replaces an error that comes from a missing or broken package by an ImportError that says what to install."""
    try:
        yield
    except Exception as error:
        advice = install_advice(error, may_be_user_code)
        if advice:
            raise ImportError(advice) from error
        raise


def install_advice(error: BaseException, may_be_user_code: bool = False) -> str | None:
    """What to install, if the error comes from a package that is missing or does not import.

    `may_be_user_code` is for code that may import the user's modules from a folder that we have not been told of.
    """
    if "pip install" in str(error):  # Whichever library raised it has given a command already.
        return None
    missing = ""
    if isinstance(error, ModuleNotFoundError) and error.name:
        missing = error.name
    package = _top_level(missing)
    locations: list[Path] | None = []
    if package and package not in sys.stdlib_module_names:
        locations = _locations(package)
    if locations is None:
        return _advice_for_missing(package, error, may_be_user_code)

    library = _failed_library(error)
    if library:
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:_MOST_QUOTED]
        return (
            f"{library} is installed, but its import fails ({cause}). For a build that suits this torch, run: "
            f"pip uninstall -y {extras.package_of(library)} && {extras.pip_command([library])}"
        )
    if locations and not is_user_file(package, locations[0]):
        return (
            f"The installed {package} has no module {missing}. Install the version that the code was written for: "
            f"pip install {extras.package_of(package)}==VERSION"
        )
    inner = error.__cause__
    if not inner and isinstance(error, ImportError):
        inner = error.__context__
    if inner:
        return install_advice(inner, may_be_user_code)
    return None


def _advice_for_missing(package: str, error: BaseException, may_be_user_code: bool) -> str:
    """The command for a package that is not installed, and for those that would have failed after it."""
    modules = [package, *sorted(_ImportWalker().missing_after(error) - {package})]
    problem = f"No module named {', '.join(modules)}."
    command = extras.pip_command(modules)
    if may_be_user_code and not all(map(extras.is_known, modules)):
        return f"{problem} For code of your own, set model.root to its folder. For a package, run: {command}"
    return f"{problem} Run: {command}"


def _top_level(module: str) -> str:
    return module.partition(".")[0]


def _failed_library(error: BaseException) -> str | None:
    """The installed package that raised the error while it was being imported."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = frame.f_globals.get("__name__", "")
        package = _top_level(module)
        if frame.f_code.co_name == "<module>" and package not in sys.stdlib_module_names:
            if package in ("bench_runner", "torch") or is_user_file(module, Path(frame.f_code.co_filename)):
                return None
            return package
    return None


def _locations(top_level: str) -> list[Path] | None:
    """A top-level module's file, or a package's folders. None if it is not installed."""
    try:
        spec = importlib.util.find_spec(top_level)
    except ValueError:  # imported, but made by hand
        return []
    if spec is None:
        return None
    if spec.submodule_search_locations:
        return [Path(folder) for folder in spec.submodule_search_locations]
    if spec.origin:
        return [Path(spec.origin)]
    return []


class _ImportWalker:
    """Follows unconditional imports through the user's code, and within the package that makes them."""

    def __init__(self) -> None:
        self._missing: set[str] = set()
        self._visited: set[Path] = set()

    def missing_after(self, error: BaseException) -> set[str]:
        """The top-level modules that the code in the error's traceback imports, and that are not installed."""
        for frame, line in traceback.walk_tb(error.__traceback__):
            file = Path(frame.f_code.co_filename)
            package = frame.f_globals.get("__package__") or ""
            if frame.f_code.co_name == "<module>":
                self._visit_file(file, package)
                continue
            for node in ast.walk(_parse(file)):  # a function that imports what it needs
                if isinstance(node, ast.stmt) and node.lineno == line:
                    self._follow(node, package)
        return self._missing

    def _visit_file(self, file: Path, package: str) -> None:
        if file in self._visited:
            return
        self._visited.add(file)
        for statement in _parse(file).body:
            self._follow(statement, package)

    def _follow(self, statement: ast.stmt, package: str) -> None:
        for name in _imported_by(statement, package):
            top_level, *parts = name.split(".")
            if top_level in sys.stdlib_module_names:
                continue
            locations = _locations(top_level)
            if locations is None:
                self._missing.add(top_level)
                continue
            for location in locations:
                if top_level == _top_level(package) or is_user_file(top_level, location):
                    path = location.with_suffix("") if location.is_file() else location
                    self._visit_module(path, [top_level], parts)

    def _visit_module(self, path: Path, names: list[str], parts: list[str]) -> None:
        """Visits a module and the packages on the way to it. `names` lead to `path`, and `parts` on from there."""
        if not path.is_dir():
            self._visit_file(path.with_suffix(".py"), ".".join(names[:-1]))
            return
        self._visit_file(path / "__init__.py", ".".join(names))
        if parts:
            self._visit_module(path / parts[0], [*names, parts[0]], parts[1:])


def _imported_by(statement: ast.stmt, package: str) -> list[str]:
    """The full names that a statement imports. Each name of a `from` import counts, since it may be a module."""
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        with suppress(ImportError):
            module = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
            return [f"{module}.{alias.name}" for alias in statement.names]
    return []


def _parse(file: Path) -> ast.Module:
    """A file's syntax tree, which is empty if the file cannot be read."""
    try:
        return ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])
