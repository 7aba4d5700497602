"""The file that `model.recording` names: a zip archive of facts and calls. The module's pickle lies beside it."""

import json
import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from bench_runner.core.atomic import replacing
from bench_runner.core.errors import UsageError

SUFFIX = ".recording"
CALLS = "calls.pt"  # for each call, its tensors
_FACTS = "facts.json"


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


def write_recording(path: Path, facts: RecordingFacts, calls: Path | None) -> None:
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.writestr(_FACTS, json.dumps(asdict(facts)))
        if calls:
            archive.write(calls, CALLS)


def read_facts(path: Path) -> RecordingFacts:
    """Raises UsageError for a file that is no recording."""
    try:
        with zipfile.ZipFile(path) as archive:
            return RecordingFacts(**json.loads(archive.read(_FACTS)))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError):
        raise UsageError(f"{path} is damaged, or is no recording. Give your script's command after --.") from None


def module_path(recording: Path, facts: RecordingFacts) -> Path:
    return recording.with_name(Path(facts.module_file).name)
