"""Which files the user's code was really imported from."""

import os
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from bench_runner.models.source_files import is_users
from bench_runner.protocol import ImportedModule


def imported_code(checkout: Path | None) -> list[ImportedModule]:
    """The user's modules, and those of an installed package that `checkout` has too. Not what a compiler wrote."""
    generated = tuple(filter(None, map(os.environ.get, ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"))))
    packages: dict[str, dict[str, Path]] = defaultdict(dict)
    for name, module in list(sys.modules.items()):
        file: Any = getattr(module, "__dict__", {}).get("__file__")
        is_code = isinstance(file, str) and file.endswith((".py", ".so", ".pyd")) and Path(file).is_absolute()
        if is_code and not any(map(Path(file).is_relative_to, generated)):
            packages[name.partition(".")[0]][name] = Path(file)
    roots = [checkout, *checkout.glob("*/"), *checkout.glob("*/src/")] if checkout else []
    roots = [root for root in roots if not (root / "__init__.py").exists() or root == checkout]
    found = []
    for top, files in packages.items():
        root = None if top in ("bench_runner", "__main__") else _root_with(top, files, roots)
        found += [
            ImportedModule(module=name, file=str(file), twin_root=str(root) if root else None)
            for name, file in files.items()
            if root or is_users(name, file)
        ]
    return found


def _root_with(top: str, files: dict[str, Path], roots: list[Path]) -> Path | None:
    """Most of its files must be there, as a folder `datasets` need not be the library of that name."""
    own = [_within_package(name, file) for name, file in files.items()]
    is_installed = not any(is_users(name, file) for name, file in files.items())
    for root in roots:
        if (root / top).is_dir() or (not is_installed and (root / f"{top}.py").is_file()):
            count = sum((root / path).is_file() for path in own)
            if 2 * count > len(own):
                return root
    return None


def _within_package(name: str, file: Path) -> Path:
    return Path(*file.parts[-(name.count(".") + 1 + (file.stem == "__init__")) :])
