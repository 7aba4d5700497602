"""Makes a worker import the user's modules from a snapshot, by whatever path they are found."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from bench_runner.models.imports.source_files import is_user_file


class FrozenImports(MetaPathFinder):
    """Redirects what editable installs and PYTHONPATH find. The worker's import folders lie in the mirror already."""

    def __init__(self, top: Path) -> None:
        self._top = top
        self._missed: list[str] = []  # the user's modules that the snapshot does not hold

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is None or not (spec.origin or "").endswith(".py") or not is_user_file(name, Path(str(spec.origin))):
            return spec
        file = Path(str(spec.origin)).resolve()
        if file.is_relative_to(self._top):
            return spec
        twin = self._top / file.relative_to("/")
        if twin.is_file() and twin.resolve() == twin:
            return importlib.util.spec_from_file_location(name, twin)
        if not file.is_relative_to(os.environ.get("TORCHINDUCTOR_CACHE_DIR", self._top)):
            self._missed.append(str(file))
        return spec

    def warnings(self) -> list[str]:
        if not self._missed:
            return []
        files = self._missed[0]
        if len(self._missed) > 1:
            files += f" and {len(self._missed) - 1} more"
        return [f"The snapshot lacks {files}, so today's code ran. Set model.root to its folder."]
