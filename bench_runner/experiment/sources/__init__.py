"""What planning does for a model source: read its files, and pin what it will download.

A source that needs this has a module here, with any of three functions. `resolve` fills in the plain
config in place. It yields warnings, and leaves alone what is filled in already, so a stored config needs
none of the files that it came from. `fetch` downloads, once, before any job starts. `warnings` yields
what each of the experiment's rows should say.
"""

import importlib
import importlib.util
from collections.abc import Iterable
from functools import cache
from types import ModuleType
from typing import Any

from bench_runner.experiment.pins import Pinner
from bench_runner.experiment.tree import Tree


@cache
def _module(source: str) -> ModuleType | None:
    name = f"{__name__}.{source}"
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def resolve_source(config: Tree, pinner: Pinner) -> Iterable[str]:
    resolve = getattr(_module(config["model"]["source"]), "resolve", None)
    return (resolve(config, pinner) or ()) if resolve else ()


def fetch_source(model: Tree) -> None:
    if fetch := getattr(_module(model["source"]), "fetch", None):
        fetch(model)


def source_warnings(config: Tree) -> Iterable[str]:
    warnings = getattr(_module(config["model"]["source"]), "warnings", None)
    return warnings(config) if warnings else ()


def suggest(section: Tree | None, **values: Any) -> None:
    """Gives keys the source's values, unless the user or a preset has set them."""
    for key, value in values.items():
        if section is not None and value is not None and section.get(key) is None:
            section[key] = value
