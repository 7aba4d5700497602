"""The user's code as experiments ran it: their snapshot, and the modules that they imported from outside it."""

import hashlib
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from bench_runner.config.keys import runs_code, values_having
from bench_runner.config.pickle_file import import_folders
from bench_runner.config.roles import Role
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.core.targets import names_code, split_target
from bench_runner.core.tree import Tree
from bench_runner.store.snapshots.roots import INSTALL_FOLDERS, module_folders
from bench_runner.store.snapshots.snapshot import Snapshot
from bench_runner.store.snapshots.source_files import read_source_files


class CodeThatRan:
    """A package of PYTHONPATH or of an editable install is read now, and held to the hashes that the rows have."""

    def __init__(self, snapshot: Snapshot | None, workdir: Path, plains: Sequence[Tree], rows: Sequence[Row]) -> None:
        self.files: dict[Path, bytes] = {}
        self.other_entries: dict[Path, list[str]] = {workdir: []}  # of each folder
        self.modules = _modules_that_ran(plains, rows)
        self.packages: dict[str, Path] = {}  # the folder or file of each top-level module among `files`
        self.not_found: set[str] = set()
        if snapshot:
            self.files = {Path(path): content for path, content in snapshot.read_files().items()}
            self.other_entries |= {Path(folder): names for folder, names in snapshot.left_out.items()}
        self._search_path = [workdir]
        for pickle in {plain["model"].get("pickle") for plain in plains} - {None}:
            self._search_path += map(Path, import_folders(Path(pickle)))
        for module, digest in self.modules.items():
            self._find(module, digest)

    def _find(self, module: str, digest: str | None) -> None:
        package = module.partition(".")[0]
        file = self._file_of(module, digest)
        if file is None and not _is_installed(package) and self._add_package_of(module):
            file = self._file_of(module, digest)
            if file is None:
                raise UsageError(
                    f"The module {module} was edited after the run, and no snapshot holds it as it was. "
                    "Measure again, and bundle that."
                )
        if file:
            self.packages.setdefault(package, _top_level_of(module, file))
        elif digest and not _is_installed(package):
            self.not_found.add(package)

    def _file_of(self, module: str, digest: str | None) -> Path | None:
        endings = tuple(f"/{name}" for name in _file_names(module))
        for path, content in self.files.items():
            if str(path).endswith(endings) and hashlib.sha256(content).hexdigest().startswith(digest or ""):
                return path
        return None

    def _add_package_of(self, module: str) -> bool:
        """Adds a module's top-level package as it is today. Returns whether it was found."""
        package = module.partition(".")[0]
        folders = module_folders(package, self._search_path)
        files = [folder / name for folder in folders for name in _file_names(module) if (folder / name).is_file()]
        if not files:
            return False
        file = files[-1]
        top = _top_level_of(module, file)
        if top.is_dir():
            sources = read_source_files({top: 1}, config_texts=self.modules)
            self.files = {Path(path): content for path, content in sources.contents.items()} | self.files
            self.other_entries = {Path(path): names for path, names in sources.left_out.items()} | self.other_entries
        self.files.setdefault(file, file.read_bytes())
        self.other_entries.setdefault(file.parent, [])
        return True


def _file_names(module: str) -> tuple[str, str]:
    stem = module.replace(".", "/")
    return f"{stem}.py", f"{stem}/__init__.py"


def _top_level_of(module: str, file: Path) -> Path:
    """Returns the folder of a module's top-level package, or its own file if it is in none."""
    depth = module.count(".")
    if file.name == "__init__.py":
        depth += 1
    return (file, *file.parents)[depth]


def _is_installed(package: str) -> bool:
    install_folders = [folder for folder in sys.path if INSTALL_FOLDERS.intersection(Path(folder).parts)]
    return package in sys.stdlib_module_names or PathFinder.find_spec(package, install_folders) is not None


def _modules_that_ran(plains: Sequence[Tree], rows: Sequence[Row]) -> dict[str, str | None]:
    """Returns the modules that the configs name or the rows record, with their hashes if those are known."""
    modules: dict[str, str | None] = {}
    for plain in plains:
        for target in values_having(plain, Role.FUNCTION).values():
            file, location, _ = split_target(target)
            if names_code(target) and not file:
                modules[location] = None
    for row in rows:
        is_recording = row["config"]["model"]["source"] == "script"  # which holds its code
        if runs_code(row["config"]) and not is_recording:
            modules |= row["source_files"] or {}
    return {name: digest for name, digest in modules.items() if not name.startswith("bench_runner")}
