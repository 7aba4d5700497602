"""Tells whether the code that a result was measured with has been edited since. It runs none of that code."""

from pathlib import Path

from bench_runner.core.tree import Tree
from bench_runner.store.json_files import DamagedFile
from bench_runner.store.snapshots.snapshot import Snapshot
from bench_runner.store.snapshots.taking import config_texts
from bench_runner.store.snapshots.usage import usage_of
from bench_runner.store.snapshots.version import digest_of
from bench_runner.store.store import Store


class EditedCode:
    """Compares snapshots with today's files. Python files that the model does not use, such as a grid's, may differ."""

    def __init__(self, store: Store) -> None:
        self.edited_files: dict[str, None] = {}  # those that were found so far
        self._store = store
        self._answers: dict[object, bool] = {}

    def was_edited(self, plain: Tree, snapshot_id: str | None, source_files: dict[str, str] | None = None) -> bool:
        """`source_files` has the hashes of the modules that ran, where they are known."""
        if snapshot_id is None:  # It has no code of the user's.
            return False
        question = (snapshot_id, tuple(config_texts(plain)), tuple((source_files or {}).values()))
        if question not in self._answers:
            self._answers[question] = self._compare(*question)
        return self._answers[question]

    def _compare(self, snapshot_id: str, texts: tuple[str, ...], hashes_that_ran: tuple[str, ...]) -> bool:
        try:
            files = Snapshot.load(self._store.snapshots_dir, snapshot_id).files
        except DamagedFile as error:
            self._store.note_damage(error)
            return True
        imported = usage_of([path for path in files if path.endswith(".py")], texts).modules
        edited = [
            path
            for path, digest in files.items()
            if (path in imported or digest.startswith(hashes_that_ran) or not path.endswith(".py"))
            and digest_of(Path(path)) != digest
        ]
        self.edited_files.update(dict.fromkeys(edited))
        return bool(edited)
