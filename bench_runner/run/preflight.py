"""What is checked and downloaded before a sweep exists, wherever it is to run."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from bench_runner.config.baseline import original_of
from bench_runner.config.experiment import Experiment
from bench_runner.config.planning.model_sources import fetch_source
from bench_runner.config.planning.pins import check_pinned_files
from bench_runner.config.variants import with_its_original
from bench_runner.core import extras
from bench_runner.core.errors import UsageError
from bench_runner.store.snapshots.taking import check_snapshots
from bench_runner.store.store import Store


def libraries_of(experiments: Iterable[Experiment]) -> dict[str, str]:
    """The optional modules to preload, each with what needs it."""
    libraries: dict[str, str] = {}
    for experiment in experiments:
        with suppress(UsageError):  # A plug-in that fails on a job's node costs only its own rows.
            libraries |= experiment.config.libraries | original_of(experiment.config).libraries
    return libraries


def check_and_fetch(store: Store, experiments: Sequence[Experiment], has_own_python: bool = False) -> None:
    """Raises UsageError if a plug-in, a library or a file is missing. Downloads what workers will read."""
    # Another Python has libraries of its own, and so may a snapshot's checkout.
    with_this_python = [
        experiment
        for experiment in experiments
        if not (experiment.config.launcher.has_own_python or experiment.config.snapshot or has_own_python)
    ]
    plains = [plain for experiment in experiments for plain in with_its_original(experiment.plain)]
    check_snapshots(store, plains)
    for plain in plains:
        check_pinned_files(plain)
    for library, needed_for in libraries_of(with_this_python).items():
        extras.require(library.partition(".")[0], needed_for)
    for model in {repr(plain["model"]): plain["model"] for plain in plains}.values():
        fetch_source(model)
