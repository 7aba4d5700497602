"""What the recorder reports of each module that it has seen."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from bench_runner.config.recording_file import InputSource
from bench_runner.scripts.place import Place

# The files in a candidate's folder.
MODULE = "module.pt"
FIRST_CALL = "first.pt"
CALLS = "calls.pt"
OPTIONS = "options.pt"
TOKENIZER = "tokenizer"

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True, kw_only=True)
class ScriptSetting:
    """How the script runs a module."""

    device: str
    weights: str = "fp32"
    autocast: Literal["fp16", "bf16"] | None = None
    tf32: bool | None = None  # None is PyTorch's default.
    channels_last: bool = False
    cudnn_benchmark: bool = False
    compiled: str | None = None  # the option of `optimize` that stands for its torch.compile
    threads: int | None = None  # if it has set them


@dataclass(frozen=True, kw_only=True)
class ScriptLoader:
    """The DataLoader that a module's calls follow."""

    file: str | None = None
    obstacle: str | None = None  # why it has no file, as a clause
    batch_size: int = 1
    keys: dict[str, int | bool] = field(default_factory=dict)  # of `data`
    inputs: list[InputSource] = field(default_factory=list)  # none if its batches do not reach the module as they are

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        fields = dict(fields)
        fields["inputs"] = list(map(InputSource.from_json, fields["inputs"]))
        return cls(**fields)


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A module with the calls of one form, or with the reason why it has none."""

    class_name: str
    method: str
    within: str | None
    generates: bool = False  # It is a `generate` that is recorded as a whole.
    place: Place
    calls: int
    time_s: float
    obstacle: str | None = None  # a clause that follows its name
    was_looked_into: bool = False  # The modules within it were recorded in its place.
    other_calls: int = 0  # of other forms
    folder: str | None = None
    setting: ScriptSetting | None = None
    read_names: list[str] | None = None  # the attributes that its code may read. None is any.
    has_backward: bool = False
    has_changed: bool = False  # its weights, since they were saved
    has_unseeded_weights: bool = False
    silenced: list[str] = field(default_factory=list)  # the arguments of `generate` that only listen
    optimizer: dict[str, str] = field(default_factory=dict)  # the keys of `suite.train` that describe the script's
    loader: ScriptLoader | None = None  # if loaders were watched

    @property
    def subject(self) -> str:
        """Its name and place, to begin a sentence with."""
        name = self.class_name
        if self.method != "forward":
            name += f".{self.method}"
        return f"{name} ({Path(self.place.file).name}:{self.place.line})"

    @property
    def warnings(self) -> list[str]:
        warnings = [
            f"{self.subject} is measured with a {name} that does nothing, since the script's own has side effects."
            for name in self.silenced
        ]
        if self.other_calls and not self.has_backward:
            others = "tensors, modes or generation configs" if self.generates else "arguments, axes, types or modes"
            warnings.append(
                f"{self.subject} is measured on {self.calls:,} of its {self.calls + self.other_calls:,} calls. "
                f"The rest have other {others}."
            )
        return warnings

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        fields = dict(fields)
        fields["place"] = Place(**fields["place"])
        if fields["setting"]:
            fields["setting"] = ScriptSetting(**fields["setting"])
        if fields["loader"]:
            fields["loader"] = ScriptLoader.from_json(fields["loader"])
        return cls(**fields)


@dataclass(frozen=True, kw_only=True)
class Finished:
    """What became of a candidate outside its script."""

    file: str | None = None  # its recording
    module_digest: str | None = None
    returns_loss: bool = False
    obstacle: str | None = None  # a clause that follows its name
    has_failed: bool = False  # to load or to run
    loader: ScriptLoader | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any], folder: Path) -> Self:
        """`folder` is where its files lie now."""
        fields = dict(fields)
        if fields["file"]:
            fields["file"] = str(folder / fields["file"])
        if fields["loader"]:
            file = fields["loader"]["file"]
            fields["loader"] = ScriptLoader.from_json(fields["loader"] | {"file": file and str(folder / file)})
        return cls(**fields)
