"""What planning does for a model source: read its files, and pin what it will download.

A source's spec names a module as its `planning`, with any of four functions. `resolve` fills in the plain
config in place. It yields warnings, and leaves alone what is filled in already, so a stored config needs
none of the files that it came from. `fetch` downloads, once, before any job starts. `warnings` yields
what each of the experiment's rows should say. `autocast` returns the type that the model's own config trains in
on a GPU.
"""

from collections.abc import Iterable
from typing import Any, Literal

from bench_runner.config.planning.pins import FilePinner
from bench_runner.config.precision import Autocast
from bench_runner.config.registry import MODELS
from bench_runner.core.tree import Tree


def _hook(source: str, name: str) -> Any:
    """Returns one function of a source's planning module, or None if it has none."""
    module = MODELS.spec(source).planning
    if not module:
        return None
    return getattr(MODELS.imported(source, module), name, None)


def resolve_source(plain: Tree, pinner: FilePinner) -> Iterable[str]:
    """Lets the model's source fill in the config. It may do so only as its warnings are read, so read them all."""
    resolve = _hook(plain["model"]["source"], "resolve")
    if not resolve:
        return ()
    return resolve(plain, pinner) or ()


def fetch_source(model: Tree) -> None:
    """Downloads what the model needs."""
    fetch = _hook(model["source"], "fetch")
    if fetch:
        fetch(model)


def source_warnings(plain: Tree) -> Iterable[str]:
    """Returns the warnings that the model's source has for each row of an experiment."""
    warnings = _hook(plain["model"]["source"], "warnings")
    if not warnings:
        return ()
    return warnings(plain)


def source_autocast(plain: Tree) -> Autocast | Literal["fp32"] | None:
    """Returns the type that the model's own config trains in on a GPU, or None if it has no say."""
    autocast = _hook(plain["model"]["source"], "autocast")
    if not autocast:
        return None
    return autocast(plain)


def suggest(section: Tree | None, **values: Any) -> None:
    """Gives keys the source's values, unless the user or a preset has set them."""
    if section is None:
        return
    for key, value in values.items():
        if value is not None and section.get(key) is None:
            section[key] = value
