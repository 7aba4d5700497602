"""Turns a failed import in a model's code into the command that installs all that the code lacks.

Python stops at the first missing module, and research code often lacks several. So the imports that would have
followed are read from the source, without running it.
"""

import ast
import importlib.util
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bench_runner.core import extras
from bench_runner.models.source_files import is_users

_MOST_QUOTED = 200


@contextmanager
def naming_missing_packages(may_be_own: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if advice := install_advice(error, may_be_own):
            raise ImportError(advice) from error
        raise


def install_advice(error: BaseException, may_be_own: bool = False) -> str | None:
    """What to install, if the error comes from a package that is missing or does not import, and does not say.

    `may_be_own` is for code that may import the user's modules from a folder that we have not been told of.
    """
    if "pip install" in str(error):
        return None
    missing = (error.name or "") if isinstance(error, ModuleNotFoundError) else ""
    top = missing.partition(".")[0]
    places = _places(top) if top and top not in sys.stdlib_module_names else []
    if places is None:
        modules = [top, *sorted(_Imports().missing_after(error) - {top})]
        problem, command = f"No module named {', '.join(modules)}.", extras.pip_command(modules)
        if may_be_own and not all(map(extras.is_known, modules)):
            return f"{problem} For code of your own, set model.root to its folder. For a package, run: {command}"
        return f"{problem} Run: {command}"
    if library := _failed_library(error):
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:_MOST_QUOTED]
        return (
            f"{library} is installed, but its import fails ({cause}). For a build that suits this torch, run: "
            f"pip uninstall -y {extras.package_of(library)} && {extras.pip_command([library])}"
        )
    if places and not is_users(top, places[0]):
        return (
            f"The installed {top} has no module {missing}. Install the version that the code was written for: "
            f"pip install {extras.package_of(top)}==VERSION"
        )
    inner = error.__cause__ or (error.__context__ if isinstance(error, ImportError) else None)
    return install_advice(inner, may_be_own) if inner else None


def _failed_library(error: BaseException) -> str | None:
    """The installed package whose own import raised the error."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        name, file = frame.f_globals.get("__name__", ""), Path(frame.f_code.co_filename)
        top = name.partition(".")[0]
        if frame.f_code.co_name == "<module>" and top not in sys.stdlib_module_names:
            return None if top in ("bench_runner", "torch") or is_users(name, file) else top
    return None


def _places(top: str) -> list[Path] | None:
    """A top-level module's file, or a package's folders. None if it is not installed."""
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # imported, but made by hand
        return []
    if spec is None:
        return None
    return [Path(place) for place in spec.submodule_search_locations or filter(None, [spec.origin])]


class _Imports:
    """Follows unconditional imports through the user's code, and within the package that makes them."""

    def __init__(self) -> None:
        self._missing: set[str] = set()
        self._read: set[Path] = set()

    def missing_after(self, error: BaseException) -> set[str]:
        for frame, line in traceback.walk_tb(error.__traceback__):
            file, package = Path(frame.f_code.co_filename), frame.f_globals.get("__package__") or ""
            if frame.f_code.co_name == "<module>":
                self._read_file(file, package)
            else:  # a function that imports what it needs
                nodes = (node for node in ast.walk(_parsed(file)) if isinstance(node, ast.stmt) and node.lineno == line)
                self._follow(nodes, package)
        return self._missing

    def _read_file(self, file: Path, package: str) -> None:
        if file not in self._read:
            self._read.add(file)
            self._follow(_parsed(file).body, package)

    def _follow(self, statements: Iterable[ast.stmt], package: str) -> None:
        for name in (name for statement in statements for name in _imported_by(statement, package)):
            top, *parts = name.split(".")
            if top in sys.stdlib_module_names:
                continue
            if (places := _places(top)) is None:
                self._missing.add(top)
            for place in places or ():
                if top == package.partition(".")[0] or is_users(top, place):
                    self._read_down(place.with_suffix("") if place.is_file() else place, [top], parts)

    def _read_down(self, place: Path, names: list[str], parts: list[str]) -> None:
        """A module, and the packages on the way to it."""
        if not place.is_dir():
            self._read_file(place.with_suffix(".py"), ".".join(names[:-1]))
            return
        self._read_file(place / "__init__.py", ".".join(names))
        if parts:
            self._read_down(place / parts[0], [*names, parts[0]], parts[1:])


def _imported_by(statement: ast.stmt, package: str) -> list[str]:
    """With each name of a `from` import, since it may be a module."""
    if isinstance(statement, ast.Import):
        return [alias.name for alias in statement.names]
    if isinstance(statement, ast.ImportFrom):
        with suppress(ImportError):
            module = importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)
            return [f"{module}.{alias.name}" for alias in statement.names]
    return []


def _parsed(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return ast.Module([], [])
