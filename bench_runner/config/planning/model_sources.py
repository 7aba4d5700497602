"""What planning does for a model source: read its files, and pin what it will download.

A source's spec names a module as its `planning`, with any of three functions. `resolve` fills in the plain
config in place. It yields warnings, and leaves alone what is filled in already, so a stored config needs
none of the files that it came from. `fetch` downloads, once, before any job starts. `warnings` yields
what each of the experiment's rows should say.
"""

from collections.abc import Iterable
from typing import Any

from bench_runner.config.planning.pins import FilePinner
from bench_runner.config.registry import MODELS
from bench_runner.core.tree import Tree


def _hook(source: str, name: str) -> Any:
    module = MODELS.spec(source).planning
    return module and getattr(MODELS.imported(source, module), name, None)


def resolve_source(plain: Tree, pinner: FilePinner) -> Iterable[str]:
    resolve = _hook(plain["model"]["source"], "resolve")
    return (resolve(plain, pinner) or ()) if resolve else ()


def fetch_source(model: Tree) -> None:
    if fetch := _hook(model["source"], "fetch"):
        fetch(model)


def source_warnings(plain: Tree) -> Iterable[str]:
    warnings = _hook(plain["model"]["source"], "warnings")
    return warnings(plain) if warnings else ()


def suggest(section: Tree | None, **values: Any) -> None:
    """Gives keys the source's values, unless the user or a preset has set them."""
    for key, value in values.items():
        if section is not None and value is not None and section.get(key) is None:
            section[key] = value
