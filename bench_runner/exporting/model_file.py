"""The text of an export's model.py. Whatever comes from the user enters it through `repr`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from textwrap import fill, indent

from bench_runner.backends.recipe import Recipe
from bench_runner.benchmarks.spec import STEP_SETTINGS, TrainSpec
from bench_runner.config.config import Config
from bench_runner.config.precision import Precision
from bench_runner.exporting import support
from bench_runner.models.precision import DTYPES
from bench_runner.portable.calling import Argument
from bench_runner.portable.separator import Passes

Releases = dict[str, str | None]
_IMPORTED_LATE = re.compile(r"\b(in_[a-z]+|compiling|tracing)\.\w")  # once the versions are checked

_FOR_INFERENCE = """A model in its measured setting. README.md says what was measured.

    import model
    y = model.load()(x)
"""
_FOR_TRACKS = """    stems = model.separate(audio, sample_rate)

From a shell: python model.py song.flac stems
"""
_FOR_TRAINING = """A measured setting, for your own model and training step. README.md says what was measured.

    import model
    step = model.wrap(net, optimizer, lambda forward, x, target: loss_fn(forward(x).float(), target))
    for x, target in loader:
        loss = step(x, target)
"""


STATEFUL = "the model keeps a state from one call to the next"


class Fallback(Enum):
    """What takes an input of another shape than the program's. Each value is its expression in model.py."""

    UNCOMPILED = "compiling.uncompiled(model)"
    ORIGINAL = "precision.taking(original, torch.float32)"
    REFUSAL = repr(STATEFUL)


@dataclass(frozen=True)
class Member:
    """One saved program. Only a bag of models, in `track`, has several."""

    part: str  # its name in the saved module
    folder: str
    recipe: Recipe
    arguments: Sequence[Argument]
    is_quantized: bool  # Its module is in its folder.
    fallback: Fallback | None = None  # None if the program takes any shape
    splits_batches: bool = False
    warm_up_calls: int = 0
    keeps_state: bool = False
    may_overflow: bool = False
    pads_as_eager: bool = False


@dataclass(frozen=True)
class Tracks:
    """How an export separates whole tracks."""

    passes: Sequence[Passes]  # of each member
    sample_rate: int
    channels: int
    sources: Sequence[str] | None
    output_key: str | int | None

    def keywords(self) -> str:
        """Returns the keywords of `Separator`, as code."""
        keywords = [f"sample_rate={self.sample_rate}", f"channels={self.channels}"]
        if self.sources:
            keywords.append(f"sources={list(map(str, self.sources))}")
        if self.output_key is not None:
            keywords.append(f"output_key={self.output_key!r}")
        return ", ".join(keywords)


@dataclass(frozen=True)
class ModelFile:
    """The Python file of one side of an export."""

    config: Config
    benchmark: str
    precision: Precision  # in torch
    device: str
    saved: str  # the original module's file
    members: Sequence[Member]
    needs: Sequence[str]  # the calls that refuse an unsuitable machine
    tracks: Tracks | None = None

    def text(self, depth: int) -> str:
        """Returns the file's text. `depth` is the number of folders between the export's and this file."""
        options = self.config.suite[self.benchmark]
        if isinstance(options, TrainSpec):
            about = _FOR_TRAINING
            parts = self._for_training(options)
        else:
            about = _FOR_INFERENCE
            if self.tracks:
                about += _FOR_TRACKS
            parts = self._for_inference()
        body = "\n\n\n".join([self._settings(), *parts])
        # A module is used where its name stands before a dot, outside a string or a path.
        used = [name for name in support.sources() if re.search(rf"(?<![\w./'\"]){name}\.\w+\b(?!\")", body)]
        head = [f'"""{about}"""\n', "import sys", "from contextlib import contextmanager"]
        if self.tracks:
            head.append("from functools import cache")
        head += [
            "from pathlib import Path\n",
            "import torch\n",
            f"HERE = Path(__file__).resolve(){'.parent' * (depth + 1)}",
            "sys.path.insert(0, str(HERE))",
            _import([name for name in sorted(used) if not _IMPORTED_LATE.match(f"{name}.x")]) + "\n",
            "sys.path.remove(str(HERE))",
        ]
        return "\n".join(head) + f"\n\n\n{body}\n"

    @property
    def _device_type(self) -> str:
        return self.device.partition(":")[0]

    @property
    def _threads(self) -> list[str]:
        count = self.config.threads_of(self.benchmark)
        if count:
            return [f"switches.threads({count})"]
        return []

    @property
    def _runs_torch(self) -> bool:
        return any(member.recipe.computes_in_torch for member in self.members)

    def _settings(self) -> str:
        """Returns the function `settings`, which holds the process-wide switches."""
        switches = [f"switches.tf32({self._device_type!r}, {self.precision.tf32})"]
        if self._runs_torch:
            switches += self._threads
        if self._device_type == "cuda":
            switches.append(f"torch.cuda.device({self.device!r})")
            switches.append(f'switches.attribute(torch.backends.cudnn, "benchmark", {self.config.cudnn_benchmark})')
        switches += dict.fromkeys(switch for member in self.members for switch in member.recipe.switches)
        about = "What the measurement had switched. Each call runs in it, and puts it back afterwards."
        lines = ["with (", *(f"    {switch}," for switch in switches), "):", "    yield"]
        return "@contextmanager\n" + _function("settings()", lines, about)

    def _for_inference(self) -> list[str]:
        """Returns a function that loads each member, then `load`, and for a separator also `separate`."""
        names = ["model"]
        if len(self.members) > 1:
            names = [f"member_{index + 1}" for index in range(len(self.members))]
        pairs = zip(names, self.members, strict=True)
        parts = [_function(f"_{name}()", self._member_code(member)) for name, member in pairs]
        contexts = ["usage_statistics.switched_off()"]
        if not self._runs_torch:
            contexts += self._threads
        contexts.append(f"calling.as_measured(settings, {self._device_type!r})")
        lines = [*self.needs, f"with {', '.join(contexts)}:"]
        about = "Returns a callable with the original model's inputs and outputs."
        if not self.tracks:
            return [*parts, _function("load()", [*lines, "    return _model()"], about)]
        lines += [f"    {name} = _{name}()" for name in names]
        lines.append("passes = [")
        for name, passes in zip(names, self.tracks.passes, strict=True):
            lines.append(indent(_passes(name, passes), "    "))
        lines += ["]", f"return tracks.Separator(passes, {self.tracks.keywords()})"]
        return [
            *parts,
            _function("load()", lines, f"{about} It also has `separate`."),
            "_loaded = cache(load)",
            _function(
                "separate(audio, sample_rate)",
                ["return _loaded().separate(audio, sample_rate)"],
                "From [channels, time] to [sources, channels, time], at the audio's own rate.",
            ),
            'if __name__ == "__main__":\n    tracks.main(load)',
        ]

    def _member_code(self, member: Member) -> list[str]:
        """Returns the body of the function that loads one member."""
        part = ""
        if member.part:
            part = f", {member.part!r}"
        saved = f"storage.SavedModel(HERE / {self.saved!r}{part})"
        code = [*self._program_code(member), *self._runner_code(member, saved)]
        start = [*_late_imports(code), f"original = {saved}"]
        if any("folder" in line for line in code):
            start.append(f"folder = HERE / {member.folder!r}")
        return start + code

    def _program_code(self, member: Member) -> list[str]:
        """Returns the lines that leave the program in `model`."""
        dtype = DTYPES[self.precision.weights]
        channels_last = self.config.optimize.channels_last
        code = []
        if member.recipe.takes_module:
            module = 'storage.read(folder / "int8.pt")' if member.is_quantized else "original.module"
            code.append(f"model = {module}")
            if self.precision.weights != "fp32":
                code.append(f"precision.weights_to(model, {dtype})")
            if channels_last and not member.is_quantized:
                code.append("layout.weights_to_channels_last(model)")
            if member.pads_as_eager:
                code.append("padding.pad_as_eager(model)")
        layout = ""
        if channels_last:
            layout = ", channels_last=True"
        return [*code, *member.recipe.code, f"model = precision.taking(model, {dtype}{layout})"]

    def _runner_code(self, member: Member, saved: str) -> list[str]:
        """Returns the lines that put the guards around `model`, and return it."""
        code = ["inputs = [", *(f"    {_argument(argument)}," for argument in member.arguments), "]"]
        arguments = ["model", "inputs", repr(self.device), "settings", "original"]
        if member.fallback:
            code.append(f"for_other_shapes = {member.fallback.value}")
            arguments += ["for_other_shapes", f"splits_batches={member.splits_batches}"]
        if not member.keeps_state:
            # A program that takes the module has converted `original`, so fp32 needs a copy of its own.
            if member.recipe.takes_module:
                code.append(f"in_fp32 = {saved}")
            else:
                code.append("in_fp32 = original")
            arguments.append("in_fp32=in_fp32")
        if member.may_overflow:
            arguments.append("may_overflow=True")
        code.append(f"runner = calling.Runner({', '.join(arguments)})")
        if member.warm_up_calls:
            code.append(f'runner.warm_up(storage.read(folder / "example.pt"), calls={member.warm_up_calls})')
        code.append('return arguments.BoundCall(runner, *storage.read(HERE / "arguments.pt"))')
        return code

    def _for_training(self, options: TrainSpec) -> list[str]:
        """Returns the functions `_forward`, `wrap` and `load`."""
        precision = self.precision
        code = self.members[0].recipe.code
        numbers = [repr(self._device_type), f"weights={DTYPES[precision.weights]}"]
        if precision.autocast:
            numbers.append(f"autocast={DTYPES[precision.autocast]}")
        if self.config.optimize.channels_last:
            numbers.append("channels_last=True")
        if options.loss_scale != "dynamic":
            numbers.append(f"loss_scale={options.loss_scale}")
        numbers += [f"{name}={getattr(options, name)!r}" for name in STEP_SETTINGS if getattr(options, name)]
        lines = [*self.needs, f"numbers = training.Numbers({', '.join(numbers)})"]
        about = """Returns `step`, which takes a batch through the forward pass, the backward pass and the update.

`step(*batch)` calls your `loss_of(forward, *batch)`, in which `forward` stands for your model. Your model and
optimizer are changed in place, to the setting's type and layout.
"""
        if options.accumulate:
            about += f"""
The batch's tensors are cut into {options.accumulate} pieces along their first axis, and `loss_of` is called for each.
It must return a mean over the items.
"""
        return [
            _function("_forward(model, example)", [*_late_imports(code), *code, "return model"]),
            _function(
                "wrap(model, optimizer, loss_of)",
                [*lines, "return training.TrainingStep(model, optimizer, loss_of, numbers, settings, _forward)"],
                about,
            ),
            _function(
                "load()",
                [*self.needs[:1], f"return storage.read(HERE / {self.saved!r})"],
                "Returns the model that was measured, in fp32.",
            ),
        ]


def needs_code(device: str, features: Sequence[str], least: Releases, exactly: Releases) -> list[str]:
    """Returns the two calls that refuse an unsuitable machine: one for its device, and one for its packages."""
    on_device = f"needs.device({device!r})"
    if features:
        listed = indent(fill(", ".join(map(repr, features)), 100), "    ")
        on_device = f"needs.device({device!r}, [\n{listed},\n])"
    keywords = {"least": least, "exactly": exactly}
    packages = ", ".join(f"{name}={releases}" for name, releases in keywords.items() if releases)
    return [on_device, f"needs.packages({packages})"]


def _function(head: str, lines: Sequence[str], about: str | None = None) -> str:
    if about:
        lines = [f'"""{about}"""', *lines]
    return f"def {head}:\n" + indent("\n".join(lines), "    ")


def _import(modules: Sequence[str]) -> str:
    return f"from {support.package_name()} import {', '.join(modules)}"


def _late_imports(code: Sequence[str]) -> list[str]:
    modules = sorted(set(_IMPORTED_LATE.findall("\n".join(code))) & set(support.sources()))
    if modules:
        return [_import(modules) + "\n"]
    return []


def _argument(argument: Argument) -> str:
    parts = [repr(argument.name), str(list(argument.axes))]
    parts += [f"measured={list(argument.measured)}", f"dtype={argument.dtype}"]
    if argument.calibrated:
        parts.append(f"calibrated={argument.calibrated}")
    return f"calling.Argument({', '.join(parts)})"


def _passes(runner: str, passes: Passes) -> str:
    """Returns the code of one member's passes over a track. `runner` is the variable that holds the member."""
    chunking = passes.chunking
    is_fixed = chunking.length is not None and isinstance(chunking.input_length, int)
    input_length = chunking.input_length if is_fixed else f"{runner}.original.valid_length"
    sizes = f"length={chunking.length}, input_length={input_length}, overlap={chunking.overlap}"
    batches = f"batch_size={chunking.batch_size}, fills_batches={chunking.fills_batches}"
    lines = [
        f"{runner},",
        "separator.Chunking(",
        f"    {sizes},",
        f"    {batches}, is_centred={chunking.is_centred},",
        f"    joining={chunking.joining!r}, normalises={chunking.normalises},",
        "),",
        f"leads={list(passes.leads)},",
        f"shares={list(map(float, passes.shares))},",
    ]
    return "separator.Passes(\n" + indent("\n".join(lines), "    ") + "\n),"
