"""export.json: what an export claims, and all that `check` needs to measure it again."""

from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path

from bench_runner.core.columns import Figures
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.exporting import layout
from bench_runner.exporting.observations import GenerationFacts, Library
from bench_runner.store.json_files import read_json, write_json

EXPORTABLE = ("track", "generate", "replay", "inference", "train")  # The first that was measured is the default.


@dataclass(frozen=True)
class ExportRecord:
    """An export's claim. Its fields are the keys of export.json."""

    signature: str
    benchmark: str
    config: Tree
    exported_at: str
    measured: Figures  # from the folder itself, by the names of a row's columns
    inputs: list[str]
    other_sizes: str
    separates: bool
    warnings: list[str]
    call: str | None = None  # the arguments, as code
    preprocessing: str | None = None
    has_made_up_samples: bool = False  # in place of those that the claim was measured on
    made_up_error: float | None = None  # of a lossy setting on those
    reads_files: bool = False  # whether `check` can turn a file into its input
    applies: bool = False  # whether `apply` was proven
    has_numpy_form: bool = False  # that was proven
    library: Library | None = None  # whose programs hold such a model
    overhead_of: str | None = None  # what its preparation is, if more than the tokenizer or processor
    generation: GenerationFacts | None = None

    def save(self, folder: Path) -> None:
        write_json(folder / layout.RECORD, asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "ExportRecord":
        if (folder / layout.TRAINING).is_file():
            raise UsageError(
                f"{folder} holds a training script's setting, which only that script can prove. "
                "Run it again on this machine: bench-runner tune -- python train.py ARGS"
            )
        for name in (layout.RECORD, layout.CODE["export"], layout.CODE["reference"]):
            if not (folder / name).is_file():
                raise UsageError(f"{folder} has no {name}. Give the whole folder that `bench-runner export` wrote.")
        required = tuple(field.name for field in fields(cls) if field.default is MISSING)
        content = read_json(folder / layout.RECORD, required)
        return cls(**{field.name: content[field.name] for field in fields(cls) if field.name in content})
