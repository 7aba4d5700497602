"""Takes snapshots of the code that experiments run."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from bench_runner.config.environment import map_text
from bench_runner.config.experiment import Experiment
from bench_runner.config.keys import keys_of, values_having
from bench_runner.config.roles import Role
from bench_runner.config.variants import with_its_original
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.targets import checkouts_of, split_target
from bench_runner.core.tree import Tree
from bench_runner.store.json_files import DamagedFile
from bench_runner.store.snapshots.checkout import describe_checkout
from bench_runner.store.snapshots.roots import code_roots
from bench_runner.store.snapshots.snapshot import Snapshot
from bench_runner.store.snapshots.source_files import SETTINGS_SUFFIXES, SourceFiles, read_source_files, stamp
from bench_runner.store.store import Store

CodeKey = tuple[str, ...]


def code_key(plain: Tree) -> CodeKey:
    """Returns a key that is the same for experiments that run the same code, and name the same files of settings."""
    key = []
    for config in with_its_original(plain):
        code = (values_having(config, Role.FUNCTION), config["model"].get("root"))
        key.append(repr(code))
    key.append(str(plain["workdir"]))
    key += [text for text in config_texts(plain) if text.endswith(SETTINGS_SUFFIXES)]
    return tuple(key)


def config_texts(plain: Tree) -> list[str]:
    """Returns the config's values that may name the user's modules and files."""
    texts: set[str] = set()

    def collect(text: str) -> str:
        texts.add(text)
        return text

    for config in with_its_original(plain):
        map_text([config["model"], config["data"], config["suite"]], collect)
    return sorted(texts)


class Snapshots:
    """Takes one snapshot for all experiments that run the same code, when the first of them asks for it."""

    def __init__(self, store: Store, warn: Callable[[str], None]) -> None:
        self._store = store
        self._warn = warn
        self._ids: dict[CodeKey, str | None] = {}
        self._sources: dict[CodeKey, SourceFiles] = {}

    def of(self, plain: Tree) -> str | None:
        """Returns the id of a snapshot of an experiment's code, or None if it has no code of the user's."""
        key = code_key(plain)
        if key not in self._ids:
            roots: dict[Path, int] = {}
            for config in with_its_original(plain):
                roots |= code_roots(config)
            self._sources[key] = read_source_files(roots, config_texts(plain))
            self._ids[key] = self._save(roots, self._sources[key])
        return self._ids[key]

    def edited_file(self, plain: Tree) -> str | None:
        """Returns a file that was written since the experiment's snapshot was taken, even if it was changed back."""
        sources = self._sources[code_key(plain)]
        for path, before in sources.stamps.items():
            if stamp(path) != before and not _is_a_log(Path(path), sources.contents[path]):
                return path
        return None

    def frozen(self, experiments: Iterable[Experiment]) -> list[Experiment]:
        """Returns the experiments, set to run their code as it is now. One that has a snapshot keeps it."""
        return [
            experiment.with_unhashed(snapshot=experiment.plain.get("snapshot") or self.of(experiment.plain))
            for experiment in experiments
        ]

    def _save(self, roots: dict[Path, int], sources: SourceFiles) -> str | None:
        if not roots:
            return None
        if sources.is_cut_short:
            self._warn(f"The snapshot of {next(iter(roots))} reached its limit, and leaves out the furthest folders.")
        checkouts = {str(checkout): describe_checkout(checkout) for checkout in checkouts_of(roots)}
        return Snapshot.save(self._store.snapshots_dir, sources, checkouts).id


def _is_a_log(path: Path, before: bytes) -> bool:
    """Returns whether a file is a text file that has only grown, as this command's own output may."""
    with suppress(OSError), path.open("rb") as file:
        return path.suffix == ".txt" and file.read(len(before)) == before and bool(file.read(1))
    return False


def check_snapshots(store: Store, plains: Iterable[Tree]) -> None:
    """Raises UsageError unless each config's snapshot is there, and holds the files that the config names."""
    snapshots: dict[str, Snapshot] = {}
    for plain in plains:
        snapshot_id = plain.get("snapshot")
        if not snapshot_id:
            continue
        if snapshot_id not in snapshots:
            try:
                snapshots[snapshot_id] = Snapshot.load(store.snapshots_dir, snapshot_id)
            except DamagedFile as error:
                raise UsageError(f"{error} To run today's code, reproduce without --snapshot.") from None
        for key in keys_of(plain).having(Role.FUNCTION):
            file, _, _ = split_target(tree.get(plain, key) or "")
            if file and str(file) not in snapshots[snapshot_id].files:
                raise UsageError(f"{key}: {file} is not in the snapshot {snapshot_id}. Reproduce without --snapshot.")
