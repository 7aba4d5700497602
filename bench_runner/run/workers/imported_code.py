"""Which files the user's code was really imported from."""

import os
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from bench_runner.models.imports.source_files import is_user_file
from bench_runner.protocol import ImportedModule


def imported_code(checkout: Path | None) -> list[ImportedModule]:
    """The user's modules, and those of an installed package that `checkout` has too. Not what a compiler wrote."""
    roots = _import_roots(checkout) if checkout else []
    modules = []
    for package, files in _files_by_package().items():
        root = None if package in ("bench_runner", "__main__") else _root_with(package, files, roots)
        modules += [
            ImportedModule(module=name, file=str(file), twin_root=str(root) if root else None)
            for name, file in files.items()
            if root or is_user_file(name, file)
        ]
    return modules


def _files_by_package() -> dict[str, dict[str, Path]]:
    """The file of each imported module, by its top-level package."""
    compiler_caches = tuple(filter(None, map(os.environ.get, ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"))))
    packages: dict[str, dict[str, Path]] = defaultdict(dict)
    for name, module in list(sys.modules.items()):
        file: Any = getattr(module, "__dict__", {}).get("__file__")
        is_code = isinstance(file, str) and file.endswith((".py", ".so", ".pyd")) and Path(file).is_absolute()
        if is_code and not any(map(Path(file).is_relative_to, compiler_caches)):
            packages[name.partition(".")[0]][name] = Path(file)
    return packages


def _import_roots(checkout: Path) -> list[Path]:
    """The folders of a checkout in which a top-level package may lie."""
    folders = [*checkout.glob("*/"), *checkout.glob("*/src/")]
    return [checkout, *(folder for folder in folders if not (folder / "__init__.py").exists())]


def _root_with(package: str, files: dict[str, Path], roots: list[Path]) -> Path | None:
    """The first root that has most of the package's files. A folder `datasets` need not be the library of that name."""
    paths = [_path_from_root(name, file) for name, file in files.items()]
    is_installed = not any(is_user_file(name, file) for name, file in files.items())
    for root in roots:
        if (root / package).is_dir() or (not is_installed and (root / f"{package}.py").is_file()):
            count = sum((root / path).is_file() for path in paths)
            if 2 * count > len(paths):
                return root
    return None


def _path_from_root(name: str, file: Path) -> Path:
    """A module's file from its import root on, such as `lib/net.py` for `lib.net`."""
    depth = name.count(".") + 1
    if file.stem == "__init__":
        depth += 1
    return Path(*file.parts[-depth:])
