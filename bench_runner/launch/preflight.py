"""What is checked and downloaded before a sweep exists, wherever it is to run."""

from collections.abc import Iterable, Sequence

from bench_runner import extras
from bench_runner.experiment.config import Config
from bench_runner.experiment.pins import check_pinned_files
from bench_runner.experiment.sources import fetch_source
from bench_runner.experiment.tree import Tree
from bench_runner.launch.code.snapshots import check_snapshots
from bench_runner.results.store import Store


def libraries_of(configs: Iterable[Tree]) -> dict[str, str]:
    """The optional modules to preload, each with what needs it."""
    distinct = {repr([config[key] for key in ("model", "suite", "data", "verify")]): config for config in configs}
    typed = map(Config.model_validate, distinct.values())
    return {
        library: f"model={config.model.label}" if library in config.model.libraries else "This experiment"
        for config in typed
        for library in config.libraries
    }


def check_and_fetch(store: Store, configs: Sequence[Tree], has_own_python: bool = False) -> None:
    """Raises UsageError if a library or a file is missing. Downloads what workers will read."""
    check_snapshots(store, configs)
    for config in configs:
        check_pinned_files(config)
    # Another Python has libraries of its own, and so may a snapshot's checkout.
    here = [c for c in configs if not (has_own_python or c["launcher"].get("python") or c.get("snapshot"))]
    for library, needed_for in libraries_of(here).items():
        extras.require(library.partition(".")[0], needed_for)
    for model in {repr(config["model"]): config["model"] for config in configs}.values():
        fetch_source(model)
