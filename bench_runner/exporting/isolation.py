"""Runs an export's code as its user's process would: unable to import bench-runner."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from typing import Any


def _is_ours(name: str) -> bool:
    return name.partition(".")[0] == "bench_runner"


class _Refusing(MetaPathFinder):
    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if _is_ours(name):
            raise ModuleNotFoundError(f"The export imports {name}, which its users do not have.", name=name)


@contextmanager
def without_bench_runner() -> Iterator[None]:
    """Hides bench-runner's modules meanwhile, and refuses to import them."""
    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if _is_ours(name)}
    finder = _Refusing()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        sys.modules.update(hidden)
