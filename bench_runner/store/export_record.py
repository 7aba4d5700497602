"""export.json: what an export claims, and all that `check` needs to measure it again."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path

from bench_runner.errors import UsageError
from bench_runner.specs.columns import ByColumn
from bench_runner.store.json_files import read_json, write_json
from bench_runner.tree import Tree

EXPORTABLE = ("track", "inference", "train")  # The first that was measured is the default.
_NAME = "export.json"


@dataclass(frozen=True)
class ExportRecord:
    signature: str
    benchmark: str
    config: Tree
    exported_at: str
    measured: ByColumn  # from the folder itself, by the names of a row's columns
    inputs: list[str]
    other_sizes: str
    has_other_sizes: bool  # among its samples
    separates: bool
    warnings: list[str]

    def save(self, folder: Path) -> None:
        write_json(folder / _NAME, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "ExportRecord":
        for name in (_NAME, "model.py", "check/reference.py"):
            if not (folder / name).is_file():
                raise UsageError(f"{folder} has no {name}. Give the whole folder that `bench-runner export` wrote.")
        names = tuple(field.name for field in fields(cls))
        content = read_json(folder / _NAME, names)
        return cls(**{name: content[name] for name in names})
