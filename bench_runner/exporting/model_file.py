"""The text of an export's model.py. Whatever comes from the user enters it through `repr`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Member:
    """One program. Only a bag of models, in `track`, has several."""

    part: str  # its name in the saved module
    folder: str
    recipe: Recipe
    arguments: Sequence[Argument]
    is_quantized: bool  # Its module is in its folder.
    otherwise: str | None  # the expression for inputs of other shapes
    splits_batches: bool
    warm_up_calls: int
    keeps_state: bool = False
    may_overflow: bool = False
    pads_as_eager: bool = False


@dataclass(frozen=True)
class Tracks:
    passes: Sequence[Passes]  # of each member
    keywords: str  # the others of `Separator`


@dataclass(frozen=True)
class ModelFile:
    config: Config
    benchmark: str
    precision: Precision  # in torch
    device: str
    saved: str  # the original module's file
    members: Sequence[Member]
    needs: Sequence[str]  # the calls that refuse an unsuitable machine
    tracks: Tracks | None = None

    def text(self, depth: int) -> str:
        """`depth` is the number of folders between the export's and this file."""
        options = self.config.suite[self.benchmark]
        if isinstance(options, TrainSpec):
            about, parts = _FOR_TRAINING, self._for_training(options)
        else:
            about, parts = _FOR_INFERENCE + _FOR_TRACKS * bool(self.tracks), self._for_inference()
        body = "\n\n\n".join([self._settings(), *parts])
        used = [name for name in support.sources() if re.search(rf"(?<![\w./'\"]){name}\.\w+\b(?!\")", body)]
        head = [
            f'"""{about}"""\n',
            "import sys",
            "from contextlib import contextmanager",
            *["from functools import cache"] * bool(self.tracks),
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
        return [f"switches.threads({count})"] if count else []

    @property
    def _runs_torch(self) -> bool:
        return any(member.recipe.computes_in_torch for member in self.members)

    def _settings(self) -> str:
        switches = [f"switches.tf32({self._device_type!r}, {self.precision.tf32})", *self._threads * self._runs_torch]
        if self._device_type == "cuda":
            switches.append(f"torch.cuda.device({self.device!r})")
            switches.append(f'switches.attribute(torch.backends.cudnn, "benchmark", {self.config.cudnn_benchmark})')
        switches += dict.fromkeys(switch for member in self.members for switch in member.recipe.switches)
        about = "What the measurement had switched. Each call runs in it, and puts it back afterwards."
        lines = ["with (", *(f"    {switch}," for switch in switches), "):", "    yield"]
        return "@contextmanager\n" + _function("settings()", lines, about)

    def _for_inference(self) -> list[str]:
        names = ["_model"] if len(self.members) == 1 else [f"_member_{n + 1}" for n in range(len(self.members))]
        parts = [_function(f"{name}()", self._runner(one)) for name, one in zip(names, self.members, strict=True)]
        contexts = ["usage_statistics.switched_off()", *self._threads * (not self._runs_torch)]
        contexts.append(f"calling.as_measured(settings, {self._device_type!r})")
        lines = [*self.needs, f"with {', '.join(contexts)}:"]
        about = "Returns a callable with the original model's inputs and outputs."
        if not self.tracks:
            return [*parts, _function("load()", [*lines, "    return _model()"], about)]
        lines += [f"    {name[1:]} = {name}()" for name in names] + ["passes = ["]
        lines += [indent(_passes(name[1:], own), "    ") for name, own in zip(names, self.tracks.passes, strict=True)]
        lines += ["]", f"return tracks.Separator(passes, {self.tracks.keywords})"]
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

    def _runner(self, member: Member) -> list[str]:
        recipe, dtype, layout = member.recipe, DTYPES[self.precision.weights], self.config.optimize.channels_last
        part = f", {member.part!r}" if member.part else ""
        code = []
        if recipe.takes_module:
            code.append(
                'model = storage.read(folder / "int8.pt")' if member.is_quantized else "model = original.module"
            )
            code += [f"precision.weights_to(model, {dtype})"] * (self.precision.weights != "fp32")
            code += ["layout.weights_to_channels_last(model)"] * (layout and not member.is_quantized)
            code += ["padding.pad_as_eager(model)"] * member.pads_as_eager
        code += [*recipe.code, f"model = precision.taking(model, {dtype}{', channels_last=True' * layout})"]
        code += ["inputs = [", *(f"    {_argument(one)}," for one in member.arguments), "]"]
        code += [f"for_other_shapes = {member.otherwise}"] * bool(member.otherwise)
        more = f", for_other_shapes, splits_batches={member.splits_batches}" if member.otherwise else ""
        saved = f"storage.SavedModel(HERE / {self.saved!r}{part})"
        if not member.keeps_state:
            code.append(f"in_fp32 = {saved if recipe.takes_module else 'original'}")
            more += ", in_fp32=in_fp32"
        if member.may_overflow:
            more += ", may_overflow=True"
        code.append(f"runner = calling.Runner(model, inputs, {self.device!r}, settings, original{more})")
        if member.warm_up_calls:
            code.append(f'runner.warm_up(storage.read(folder / "example.pt"), calls={member.warm_up_calls})')
        code.append('return arguments.Bound(runner, *storage.read(HERE / "arguments.pt"))')
        folder = [f"folder = HERE / {member.folder!r}"] * any("folder" in line for line in code)
        return [*_late_imports(code), f"original = {saved}", *folder, *code]

    def _for_training(self, options: TrainSpec) -> list[str]:
        precision, code = self.precision, self.members[0].recipe.code
        numbers = [repr(self._device_type), f"weights={DTYPES[precision.weights]}"]
        numbers += [f"autocast={DTYPES[precision.autocast]}"] if precision.autocast else []
        numbers += ["channels_last=True"] * self.config.optimize.channels_last
        numbers += [f"loss_scale={options.loss_scale}"] * (options.loss_scale != "dynamic")
        numbers += [f"{name}={value!r}" for name in STEP_SETTINGS if (value := getattr(options, name))]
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
    listed = indent(fill(", ".join(map(repr, features)), 100), "    ")
    packages = ", ".join(f"{name}={own}" for name, own in (("least", least), ("exactly", exactly)) if own)
    on_device = f"needs.device({device!r}, [\n{listed},\n])" if features else f"needs.device({device!r})"
    return [on_device, f"needs.packages({packages})"]


def _function(head: str, lines: Sequence[str], about: str | None = None) -> str:
    return f"def {head}:\n" + indent("\n".join([*[f'"""{about}"""'] * bool(about), *lines]), "    ")


def _import(modules: Sequence[str]) -> str:
    return f"from {support.package_name()} import {', '.join(modules)}"


def _late_imports(code: Sequence[str]) -> list[str]:
    modules = sorted(set(_IMPORTED_LATE.findall("\n".join(code))) & set(support.sources()))
    return [_import(modules) + "\n"] if modules else []


def _argument(one: Argument) -> str:
    more = f", calibrated={one.calibrated}" if one.calibrated else ""
    return f"calling.Argument({one.name!r}, {list(one.axes)}, measured={list(one.measured)}, dtype={one.dtype}{more})"


def _passes(runner: str, passes: Passes) -> str:
    chunking = passes.chunking
    is_fixed = chunking.length is not None and isinstance(chunking.input_length, int)
    given = chunking.input_length if is_fixed else f"{runner}.original.valid_length"
    sizes = f"length={chunking.length}, input_length={given}, overlap={chunking.overlap}"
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
