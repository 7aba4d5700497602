"""Rows as a study: the keys that tell them apart, so that no table or chart merges two of them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

from bench_runner.config.chunk import Chunk
from bench_runner.config.helper_keys import helpers_of
from bench_runner.core import tree
from bench_runner.core.row import Row, value_of
from bench_runner.report.text import setting_text
from bench_runner.store.conditions import column_or_key, natural_order
from bench_runner.store.differences import MAIN_SETTINGS, in_sections, varying_choices, varying_keys

RUN = "run"  # the key that numbers repeated measurements of one experiment
VERSIONS = ("git_commit", "torch_version")
_KEY_OF_COLUMN = {"chunk_samples": "chunk_size", "workers": "data.workers", "data": "data.source"}
_USUAL_SAMPLE_RATE = 44100


class Study:
    """Any two of its rows differ in one of its `keys`."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.rows = rows
        self._known: dict[tuple[int, str], Any] = {}  # by a row's id and a key, where the row does not have it
        self._texts: dict[str, dict[int, str]] = {}
        for (_, _, device), section in in_sections(rows).items():
            self._fill_in(section, device)

    def _fill_in(self, section: Sequence[Row], device: str | None) -> None:
        """Gives the rows that failed early the device and the model's own chunk size, from their neighbours."""
        own_chunks = {row["chunk_size"] for row in section if _takes_own_chunk(row)} - {None}
        for row in section:
            self._known[id(row), "device_name"] = device
            if row["chunk_size"] is None and not row["time_s"] and len(own_chunks) == 1:
                self._known[id(row), "chunk_size"] = next(iter(own_chunks))

    def value(self, row: Row, key: str) -> Any:
        """The row's value of a column or a key."""
        if (id(row), key) in self._known:
            return self._known[id(row), key]
        value = column_or_key(row, key)
        if value and key == "git_commit":
            return value[:7]
        if value is None and key in ("threads", "world_size"):  # which a failed row has only in its config
            return row["config"].get(key)
        return value

    def text(self, row: Row, key: str) -> str:
        if key not in self._texts:
            values = {id(other): self.value(other, key) for other in self.rows}
            self._texts[key] = {which: "" if value is None else setting_text(value) for which, value in values.items()}
        return self._texts[key][id(row)]

    def texts(self, row: Row, keys: Iterable[str]) -> tuple[str, ...]:
        return tuple(self.text(row, key) for key in keys)

    def grouped(self, rows: Iterable[Row], keys: Sequence[str]) -> dict[tuple[str, ...], list[Row]]:
        """The rows by their values of these keys, in the order in which those first occur."""
        groups: dict[tuple[str, ...], list[Row]] = {}
        for row in rows:
            groups.setdefault(self.texts(row, keys), []).append(row)
        return groups

    def levels(self, key: str) -> list[str]:
        """The values of a key as text: numbers and sizes from the smallest up, and names in the order of the rows."""
        examples = {self.text(row, key): row for row in self.rows}
        if key == "chunk_size":
            rates = {_sample_rate(row) for row in self.rows} - {None}
            rate = min(filter(None, rates), default=_USUAL_SAMPLE_RATE)
            return sorted(examples, key=lambda chunk: _chunk_dimensions(chunk, rate))
        if self.is_ordered(key):
            return sorted(examples, key=lambda text: natural_order(self.value(examples[text], key)))
        return list(examples)

    def is_ordered(self, key: str) -> bool:
        """Whether a line may join the key's values, because they are numbers or sizes."""
        values = [self.value(row, key) for row in self.rows]
        return key == "chunk_size" or all(type(value) in (int, float) for value in values if value is not None)

    @cached_property
    def keys(self) -> list[str]:
        """The keys in which the rows differ, with the one that changes least often first."""
        candidates = ["model", "benchmark", "device_name", *self.swept, *MAIN_SETTINGS, *varying_choices(self.rows)]
        keys = [key for key in dict.fromkeys(candidates) if self.varies(key) and not self._is_implied(key)]
        keys += [key for key in VERSIONS if self._varies_within_a_model(key)]
        if self._has_repeats(keys):
            keys += [key for key in varying_keys(self.rows) if not self._follows_from(key, keys)]
        keys.sort(key=self._count_changes)
        if self._has_repeats(keys):
            self._number_runs(keys)
            keys.append(RUN)
        return keys

    def other_keys(self, named: Sequence[str]) -> list[str]:
        """The keys that it takes beside these to tell the rows apart."""

        def is_another_name(key: str) -> bool:
            for name in named:
                may_be = _KEY_OF_COLUMN.get(name) == key or key in self._sources_of(name)
                if may_be and self._follows_from(key, [name]):
                    return True
            return False

        return [key for key in self.keys if key not in named and not is_another_name(key)]

    def keys_acting_on(self, section: str) -> list[str]:
        """Those of its keys that lie in a config section, or from which a key of that section is computed."""
        return [key for key in self.keys if any(tree.is_under(name, (section,)) for name in self._names_for(key))]

    def _names_for(self, key: str) -> list[str]:
        return [key, *self._keys_set_by.get(key, ())]

    def varies(self, key: str) -> bool:
        return len(self.grouped(self.rows, [key])) > 1

    @cached_property
    def swept(self) -> list[str]:
        return list(dict.fromkeys(key for row in self.rows for key in row["config"].get("swept") or ()))

    @cached_property
    def _keys_set_by(self) -> dict[str, set[str]]:
        """For each swept key, the keys that take their values from it. A helper key acts only through those."""
        keys: dict[str, set[str]] = {key: set() for key in self.swept}
        for key in self.swept:
            if key.startswith("model."):  # as a Hydra project's config holds it
                keys[key].add("model.contents." + key.removeprefix("model.").removeprefix("kwargs."))
        for row in self.rows:
            for key, helper in helpers_of(row["config"]).items():
                if key in keys:
                    keys[key].update(helper["used_by"])
        return keys

    def _sources_of(self, key: str) -> list[str]:
        """The swept keys from which this one takes its value."""
        return [
            swept
            for swept, names in self._keys_set_by.items()
            if any(tree.is_under(key, (name,)) or tree.is_under(name, (key,)) for name in names)
        ]

    def _is_implied(self, key: str) -> bool:
        """Whether swept keys say all that this key says, since it is computed from them."""
        if key in self.swept or key == "model":
            return False
        sources = self._sources_of(key)
        return bool(sources) and self._follows_from(key, sources)

    def _follows_from(self, key: str, keys: Sequence[str]) -> bool:
        return len(self.grouped(self.rows, [*keys, key])) == len(self.grouped(self.rows, keys))

    def _varies_within_a_model(self, column: str) -> bool:
        values: dict[str, set[str]] = defaultdict(set)
        for row in self.rows:
            if value_of(row, column):
                values[row["model"]].add(value_of(row, column))
        return any(len(of_model) > 1 for of_model in values.values())

    def _has_repeats(self, keys: Sequence[str]) -> bool:
        return len(self.grouped(self.rows, keys)) < len(self.rows)

    def _count_changes(self, key: str) -> int:
        texts = [self.text(row, key) for row in self.rows]
        return sum(before != after for before, after in pairwise(texts))

    def _number_runs(self, keys: Sequence[str]) -> None:
        counts: Counter[tuple[str, ...]] = Counter()
        for row in sorted(self.rows, key=lambda row: row["started_at"] or ""):
            counts[self.texts(row, keys)] += 1
            self._known[id(row), RUN] = counts[self.texts(row, keys)]


def _takes_own_chunk(row: Row) -> bool:
    config = row["config"]
    return not (config.get("chunk_size") or tree.get(config, f"suite.{row['benchmark']}.chunk_size"))


def _sample_rate(row: Row) -> int | None:
    seconds = Chunk.parse(row["chunk_size"]).seconds if row["chunk_size"] else None
    if not (seconds and row["chunk_samples"]):
        return None
    return round(row["chunk_samples"] / seconds)


def _chunk_dimensions(chunk_size: str, sample_rate: int) -> list[int]:
    if not chunk_size:
        return []
    chunk = Chunk.parse(chunk_size)
    return list(chunk.sides) or [chunk.length(sample_rate)]
