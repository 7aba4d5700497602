"""Makes a worker import the user's modules from a snapshot, by whatever path they are found."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from bench_runner.models.source_files import is_users


class FrozenImports(MetaPathFinder):
    """The worker's own import folders lie in the mirror already. This covers editable installs and PYTHONPATH."""

    def __init__(self, top: Path) -> None:
        self._top = top
        self._missed: list[str] = []  # the user's modules that the snapshot does not hold

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        found = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, found), None)
        if spec is None or not (spec.origin or "").endswith(".py") or not is_users(name, Path(str(spec.origin))):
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
        more = f" and {len(self._missed) - 1} more" if len(self._missed) > 1 else ""
        return [
            f"The snapshot lacks {file}{more}, so today's code ran. Set model.root to its folder."
            for file in self._missed[:1]
        ]
