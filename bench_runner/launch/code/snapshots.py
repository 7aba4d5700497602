"""Takes snapshots of the code that experiments run."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bench_runner.errors import UsageError
from bench_runner.experiment import keys, tree
from bench_runner.experiment.experiment import Experiment
from bench_runner.experiment.pins import checkout_of, split_target
from bench_runner.experiment.tree import Tree
from bench_runner.launch.code.checkout import describe_checkout
from bench_runner.launch.code.survey import Survey, code_roots, stamp, survey
from bench_runner.results.files import DamagedFile
from bench_runner.results.snapshot import Snapshot
from bench_runner.results.store import Store

CodeKey = tuple[str, ...]


def code_key(config: Tree) -> CodeKey:
    """The same for experiments that run the same code."""
    return tuple(str(tree.get(config, name)) for name in (*keys.TARGETS, "model.root", "workdir"))


class Snapshots:
    def __init__(self, store: Store, warn: Callable[[str], None]) -> None:
        self._store, self._warn = store, warn
        self._taken: dict[CodeKey, tuple[str | None, Survey]] = {}

    def of(self, config: Tree) -> str | None:
        """The id of a snapshot of an experiment's code, or None if it has no code of the user's."""
        if (key := code_key(config)) not in self._taken:
            self._taken[key] = self._take(code_roots(config))
        return self._taken[key][0]

    def edited_file(self, config: Tree) -> str | None:
        """One that was written since its snapshot was taken, even if it has been changed back."""
        found = self._taken[code_key(config)][1]
        written = (path for path, before in found.stamps.items() if stamp(path) != before)
        return next((path for path in written if not _is_a_log(Path(path), found.contents[path])), None)

    def frozen(self, experiments: Iterable[Experiment]) -> list[Experiment]:
        """The experiments, set to run their code as it is now. One that has a snapshot keeps it."""
        return [
            replace(one, config=one.config | {"snapshot": one.config.get("snapshot") or self.of(one.config)})
            for one in experiments
        ]

    def _take(self, roots: dict[Path, int]) -> tuple[str | None, Survey]:
        found = survey(roots)
        if not roots:
            return None, found
        if found.is_cut_short:
            self._warn(f"The snapshot of {next(iter(roots))} reached its limit, and leaves out the furthest folders.")
        checkouts = {str(top): describe_checkout(top) for top in set(filter(None, map(checkout_of, roots)))}
        described = {"left_out": found.left_out, "watched": found.watched, "checkouts": checkouts}
        return Snapshot.save(self._store.snapshots_dir, found.contents, **described).id, found


def _is_a_log(path: Path, before: bytes) -> bool:
    """A text file that has only grown, as this command's own output may."""
    with suppress(OSError), path.open("rb") as file:
        return path.suffix == ".txt" and file.read(len(before)) == before and bool(file.read(1))
    return False


def check_snapshots(store: Store, configs: Iterable[Tree]) -> None:
    """Raises UsageError unless each config's snapshot is there, and holds the files that the config names."""
    loaded: dict[str, Snapshot] = {}
    for config in configs:
        if not (snapshot_id := config.get("snapshot")):
            continue
        try:
            snapshot = loaded[snapshot_id] = loaded.get(snapshot_id) or Snapshot.load(store.snapshots_dir, snapshot_id)
        except DamagedFile as error:
            raise UsageError(f"{error} To run today's code, reproduce without --snapshot.") from None
        for key in keys.TARGETS:
            file = split_target(tree.get(config, key) or "")[0]
            if file and str(file) not in snapshot.files:
                raise UsageError(f"{key}: {file} is not in the snapshot {snapshot_id}. Reproduce without --snapshot.")
