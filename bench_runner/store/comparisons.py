"""The records of live comparisons: a file for each, which is named after its command and its two signatures."""

from dataclasses import dataclass
from pathlib import Path

from bench_runner.core.atomic import replacing
from bench_runner.core.columns import Figures
from bench_runner.store.comparison_columns import COMPARISON_COLUMNS
from bench_runner.store.json_files import DamagedFile, names_in, read_json, write_json
from bench_runner.store.store import Store
from bench_runner.store.sweep import new_id

_NAMED_BY = ("comparison_id", "signature_a", "signature_b")


@dataclass
class ComparisonLog:
    """The log of one command that compares live. Its name is the start of that command's comparison ids."""

    store: Store
    path: Path  # what its workers print
    count: int = 0

    @classmethod
    def start(cls, store: Store) -> "ComparisonLog":
        path = store.comparisons_dir / f"{new_id()}.log"
        with replacing(path) as temporary:
            temporary.touch()
        return cls(store, path)

    def next_id(self) -> str:
        self.count += 1
        return f"{self.path.stem}-{self.count}"


def comparison_path(store: Store, comparison: Figures) -> Path:
    stem = ".".join(comparison[name] or "none" for name in _NAMED_BY)
    return store.comparisons_dir / f"{stem}.json"


def save_comparison(store: Store, comparison: Figures) -> None:
    write_json(comparison_path(store, comparison), comparison)


def comparison_files(store: Store) -> list[str]:
    return [name for name in names_in(store.comparisons_dir) if name.endswith(".json")]


def load_comparisons(store: Store, signature: str | None = None) -> list[Figures]:
    """The store's comparisons, oldest first. With a signature, those that have it on either side."""
    comparisons = []
    for name in comparison_files(store):
        if signature is None or signature in name.split("."):
            try:
                comparisons.append(_load(store.comparisons_dir / name))
            except DamagedFile as error:
                store.note_damage(error)
    return sorted(comparisons, key=lambda comparison: comparison["started_at"])


def _load(path: Path) -> Figures:
    content = read_json(path, (*_NAMED_BY, "started_at", "benchmark"))
    has_right_types = all(column.takes(content.get(name)) for name, column in COMPARISON_COLUMNS.items())
    if not content["started_at"] or not has_right_types:
        raise DamagedFile(path, "is damaged: a value in it has the wrong type")
    return {name: content.get(name) for name in COMPARISON_COLUMNS}
