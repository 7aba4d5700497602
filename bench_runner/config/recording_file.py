"""The files that `model.recording` and `data.recording` name.

The first is a zip archive of facts and calls, and the second is JSON. The module's or data set's pickle lies beside it.
"""

import json
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from bench_runner.core.atomic import replacing
from bench_runner.core.errors import UsageError

SUFFIX = ".recording"
CALLS = "calls.pt"  # for each call, its tensors
OPTIONS = "options.pt"  # of the calls of `generate`
TOKENIZER = "tokenizer"  # a folder
_FACTS = "facts.json"


@dataclass(frozen=True, kw_only=True)
class GenerationFacts:
    """What a recording says of calls of `generate`. Each list has an entry for each call."""

    option_keys: list[str] = field(default_factory=list)  # in OPTIONS
    audio_s: list[float] = field(default_factory=list)  # 0 if it is no speech
    is_from_folder: bool = False  # The model's name is a path, and what was there of a tokenizer is in TOKENIZER.


@dataclass(frozen=True, kw_only=True)
class RecordingFacts:
    """What a recording says of its module and calls."""

    digest: str  # of the module's weights and code, and of the calls. It is the file's pin.
    module_file: str  # a name
    batch_size: int  # of the largest call
    batch_axes: list[int | None] | None  # for each tensor. None if the calls have no batch of independent items.
    untimed: list[int] = field(default_factory=list)  # the calls that only mark an end of the sizes
    has_unseeded_weights: bool = False
    keeps_hooks: bool = False  # whether the hooks of the module itself change its result
    autocast: Literal["fp16", "bf16"] | None = None  # that the script calls it under
    warnings: list[str] = field(default_factory=list)
    generation: GenerationFacts | None = None  # if the calls are of `generate`


def write_recording(path: Path, facts: RecordingFacts, members: Mapping[str, Path]) -> None:
    """`members` are the other files, by their names in the archive."""
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.writestr(_FACTS, json.dumps(asdict(facts)))
        for name, file in members.items():
            archive.write(file, name)


def read_facts(path: Path) -> RecordingFacts:
    """Raises UsageError for a file that is no recording."""
    try:
        with zipfile.ZipFile(path) as archive:
            fields = json.loads(archive.read(_FACTS))
        if dict(fields).get("generation"):
            fields["generation"] = GenerationFacts(**fields["generation"])
        return RecordingFacts(**fields)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError):
        raise UsageError(f"{path} is damaged, or is no recording. Give your script's command after --.") from None


def module_path(recording: Path, facts: RecordingFacts) -> Path:
    return recording.with_name(Path(facts.module_file).name)


@dataclass(frozen=True, kw_only=True)
class InputSource:
    """Where an input of a script's module comes from."""

    index: int  # among the tensors of the loader's batch
    item_shape: tuple[int, ...] | None  # that the script gives the items, if it changes theirs
    dtype: str | None  # likewise. Between floats, the experiment's precision decides.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        item_shape = fields["item_shape"]
        if item_shape is not None:
            item_shape = tuple(item_shape)
        return cls(index=fields["index"], item_shape=item_shape, dtype=fields["dtype"])


@dataclass(frozen=True, kw_only=True)
class LoaderFacts:
    """What a recording says of a script's loader. Its bytes are its pin."""

    dataset_file: str  # a name, which is the digest of the data set, its code and one of its batches
    inputs: list[InputSource]  # none if the batches do not reach the module as they are


def write_loader_facts(path: Path, facts: LoaderFacts) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(asdict(facts)))


def read_loader_facts(path: Path) -> LoaderFacts:
    """Raises UsageError for a file that is no recording of a loader."""
    try:
        fields = json.loads(path.read_bytes())
        inputs = list(map(InputSource.from_json, fields["inputs"]))
        return LoaderFacts(dataset_file=fields["dataset_file"], inputs=inputs)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (KeyError, TypeError, ValueError):
        raise UsageError(f"{path} is damaged, or is no recording. Give your script's command after --.") from None


def dataset_path(recording: Path, facts: LoaderFacts) -> Path:
    return recording.with_name(Path(facts.dataset_file).name)
