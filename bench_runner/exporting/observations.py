"""What the export's side of a proof finds out beside its outputs. A file carries it from the worker."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self, TypedDict

from bench_runner.core.columns import Figures
from bench_runner.protocol import Generated
from bench_runner.store.json_files import read_json, write_json

Library = Literal["transformers", "sentence-transformers"]
# The ways to call an export other than `load()`, as messages name them.
APPLY = "`apply`"
NUMPY = "the NumPy form"
# How the names of two kinds of further calls begin.
OTHER_SIZE = "another size"
SYNTHETIC = "the folder's sample"
WORST_ERROR = 1e9  # in place of an infinite one, which JSON lacks
PIPELINE_BEAMS = 5  # that a speech pipeline adds
GeneratorKind = Literal["speech", "text", "other"]  # The first two have a pipeline with defaults of its own.
Sampling = Literal["the same tokens", "other tokens", "refused"]  # of a sampled call, from the same seed


class BeamTrial(TypedDict):
    """Some held-out calls with a speech pipeline's beams."""

    approximated: list[str]  # what the engine was allowed to do by rules of its own
    columns: Figures  # on their words
    calls: int
    time_s: float
    baseline_time_s: float
    problem: str | None  # why such calls go to the model's own code


class GenerationFacts(TypedDict):
    """What an export of `generate` says beside its columns."""

    kind: GeneratorKind
    approximated: list[str]  # what the engine does by rules of its own in the claim's calls
    options: dict[str, Any]  # the keywords with which a call or a pipeline decodes as the claim's calls did
    steps: int  # of a call, on average
    saved_in: str | None  # the type that `from_pretrained` loads the model in, if that is a half one
    sampling: Sampling | None
    beams: BeamTrial | None


@dataclass
class Observations:
    library: Library | None = None  # whose programs hold such a model
    takes_input: bool = True  # False if the first call's values sent it to the original model
    errors: dict[str, float] = field(default_factory=dict)  # of each way that ran, relative to `load()`
    obstacles: dict[str, str] = field(default_factory=dict)  # why a way did not run
    range_errors: dict[str, float] = field(default_factory=dict)  # at each edge of a range, and beyond it
    overhead: float = 0.0  # the time of a library's usual program outside the model, over that within it
    overhead_of: str | None = None  # that program, as a claim says it
    failures: dict[str, str] = field(default_factory=dict)  # what each further call raised, if it did
    # Of an export of `generate`
    generation: GenerationFacts | None = None
    columns: Figures = field(default_factory=dict)
    generated: list[Generated] = field(default_factory=list)  # by some of the timed calls
    audio_s: float | None = None  # in all of them

    def save(self, file: Path) -> None:
        write_json(file, asdict(self))

    @classmethod
    def load(cls, file: Path) -> Self:
        saved = read_json(file, ())
        return cls(**{key.name: saved[key.name] for key in fields(cls)})
