"""Takes snapshots of the code that experiments run."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from bench_runner.config.environment import map_text
from bench_runner.config.experiment import Experiment
from bench_runner.config.keys import keys_of, values_having
from bench_runner.config.roles import Role
from bench_runner.config.variants import with_its_original
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.targets import checkout_of, split_target
from bench_runner.core.tree import Tree
from bench_runner.store.json_files import DamagedFile
from bench_runner.store.snapshots.checkout import describe_checkout
from bench_runner.store.snapshots.snapshot import Snapshot
from bench_runner.store.snapshots.survey import SETTINGS, Survey, code_roots, stamp, survey
from bench_runner.store.store import Store

CodeKey = tuple[str, ...]


def code_key(plain: Tree) -> CodeKey:
    """The same for experiments that run the same code, and name the same files of settings."""
    named = ((values_having(own, Role.FUNCTION), own["model"].get("root")) for own in with_its_original(plain))
    return (*map(repr, named), str(plain["workdir"]), *(text for text in _texts_in(plain) if text.endswith(SETTINGS)))


def _texts_in(plain: Tree) -> list[str]:
    """The values that may name the user's modules and files."""
    texts: list[str] = []
    sections = [own[key] for own in with_its_original(plain) for key in ("model", "data", "suite")]
    map_text(sections, lambda text: texts.append(text) or text)  # type: ignore[func-returns-value]
    return sorted(set(texts))


class Snapshots:
    def __init__(self, store: Store, warn: Callable[[str], None]) -> None:
        self._store, self._warn = store, warn
        self._taken: dict[CodeKey, tuple[str | None, Survey]] = {}

    def of(self, plain: Tree) -> str | None:
        """The id of a snapshot of an experiment's code, or None if it has no code of the user's."""
        if (key := code_key(plain)) not in self._taken:
            roots = {root: depth for own in with_its_original(plain) for root, depth in code_roots(own).items()}
            self._taken[key] = self._take(roots, _texts_in(plain))
        return self._taken[key][0]

    def edited_file(self, plain: Tree) -> str | None:
        """One that was written since its snapshot was taken, even if it has been changed back."""
        found = self._taken[code_key(plain)][1]
        written = (path for path, before in found.stamps.items() if stamp(path) != before)
        return next((path for path in written if not _is_a_log(Path(path), found.contents[path])), None)

    def frozen(self, experiments: Iterable[Experiment]) -> list[Experiment]:
        """The experiments, set to run their code as it is now. One that has a snapshot keeps it."""
        return [one.with_unhashed(snapshot=one.plain.get("snapshot") or self.of(one.plain)) for one in experiments]

    def _take(self, roots: dict[Path, int], texts: Sequence[str]) -> tuple[str | None, Survey]:
        found = survey(roots, texts)
        if not roots:
            return None, found
        if found.is_cut_short:
            self._warn(f"The snapshot of {next(iter(roots))} reached its limit, and leaves out the furthest folders.")
        checkouts = {str(top): describe_checkout(top) for top in set(filter(None, map(checkout_of, roots)))}
        described = {"left_out": found.left_out, "watched": found.watched, "checkouts": checkouts}
        return Snapshot.save(self._store.snapshots_dir, found.contents, found.mode, **described).id, found


def _is_a_log(path: Path, before: bytes) -> bool:
    """A text file that has only grown, as this command's own output may."""
    with suppress(OSError), path.open("rb") as file:
        return path.suffix == ".txt" and file.read(len(before)) == before and bool(file.read(1))
    return False


def check_snapshots(store: Store, plains: Iterable[Tree]) -> None:
    """Raises UsageError unless each config's snapshot is there, and holds the files that the config names."""
    loaded: dict[str, Snapshot] = {}
    for plain in plains:
        if not (snapshot_id := plain.get("snapshot")):
            continue
        try:
            snapshot = loaded[snapshot_id] = loaded.get(snapshot_id) or Snapshot.load(store.snapshots_dir, snapshot_id)
        except DamagedFile as error:
            raise UsageError(f"{error} To run today's code, reproduce without --snapshot.") from None
        for key in keys_of(plain).having(Role.FUNCTION):
            file = split_target(tree.get(plain, key) or "")[0]
            if file and str(file) not in snapshot.files:
                raise UsageError(f"{key}: {file} is not in the snapshot {snapshot_id}. Reproduce without --snapshot.")
