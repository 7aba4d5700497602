"""The text of an export's model.py. Whatever comes from the user enters it through `repr`.

It imports no torch at its top, since `load(framework="numpy")` must run without. So each function has its own imports.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import fill, indent

from bench_runner.benchmarks.spec import STEP_SETTINGS, TrainSpec
from bench_runner.config.config import Config
from bench_runner.config.precision import Precision
from bench_runner.exporting import support
from bench_runner.exporting.members import Member, Tracks
from bench_runner.models.precision import DTYPES
from bench_runner.portable.calling import Argument
from bench_runner.portable.separator import Passes

Releases = dict[str, str | None]
BINDING = "arguments.pt"
_AT_THE_TOP = ("needs", "storage", "usage_statistics", "weights_file")  # which import no torch

_FOR_INFERENCE = """A model in its measured setting. README.md says what was measured.

    import model
    model.apply(net)  # Your own module is now faster.
    y = model.load()(x)  # the same program, without your module

With no edit of your script: python run.py script.py ARGS
"""
_FOR_GENERATION = """A model's `generate` in its measured setting. README.md says what was measured.

    import model
    model.apply(pipe)  # Your own pipeline, or your model's `generate`, is now faster.
    tokens = model.load().generate(**inputs)  # the same engine, without your model

With no edit of your script: python run.py script.py ARGS
"""
_FOR_TRACKS = """For a whole track: model.separate(audio, sample_rate), or python model.py song.flac stems
"""
_FOR_TRAINING = """A measured setting, for your own model and training step. README.md says what was measured.

    import model
    step = model.wrap(net, optimizer, lambda forward, x, target: loss_fn(forward(x).float(), target))
    for x, target in loader:
        loss = step(x, target)
"""
_FOR_OWN_STEP = """A measured setting, for your own model and training step. README.md says what was measured.

    import model
    step = model.wrap(net, optimizer, lambda batch: your_step(net, batch, optimizer))
    for batch in loader:
        step(batch)
"""
_ABOUT_WRAP = """Returns `step`, which takes a batch through the forward pass, the backward pass and the update.

`step(*batch)` calls your `loss_of(forward, *batch)`, in which `forward` stands for your model. Your model and
optimizer are changed in place, to the setting's type and layout.
"""
_ABOUT_OWN_WRAP = """Returns your `step` in the setting. That is a function of a batch, which does a whole step.

Your model and optimizer are changed in place. `optimizer` may be None, unless the setting fuses it.
"""
_ABOUT_APPLY = """Speeds up your own module in place, and returns it. `net` may also be what holds that module.

It raises ValueError unless the module is the one that was exported. A call that the program was not proven for
goes to your own code.
"""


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
    numpy_code: Sequence[str] | None = None  # the body of `_numpy_model`. Only the export's own file has one.
    step_parts: Sequence[str] | None = None  # with the user's own step: the modules that have a program each
    changes_module: bool = False  # The mode does, so that step needs no such programs.
    is_export: bool = False  # and no side that it is compared with

    def text(self, depth: int) -> str:
        """Returns the file's text. `depth` is the number of folders between the export's and this file."""
        options = self.config.suite[self.benchmark]
        if isinstance(options, TrainSpec):
            about = _FOR_TRAINING if self.step_parts is None else _FOR_OWN_STEP
            parts = self._for_training(options)
        elif options.generates:
            about = _FOR_GENERATION
            parts = self._for_generation()
        else:
            about = _FOR_INFERENCE
            if self.tracks:
                about += _FOR_TRACKS
            parts = self._for_inference()
        head = [f'"""{about}"""\n', "import sys"]
        if not isinstance(options, TrainSpec):
            head.append("from contextlib import contextmanager")
        if self.tracks:
            head.append("from functools import cache")
        head += [
            "from pathlib import Path\n",
            f"HERE = Path(__file__).resolve(){'.parent' * (depth + 1)}",
            "sys.path.insert(0, str(HERE))",
            _import(_AT_THE_TOP) + "\n",
            "sys.path.remove(str(HERE))",
        ]
        return "\n\n\n".join(["\n".join(head), *parts]) + "\n"

    @property
    def _device_type(self) -> str:
        return self.device.partition(":")[0]

    @property
    def _threads(self) -> int | None:
        return self.config.threads_of(self.benchmark)

    @property
    def _runs_torch(self) -> bool:
        return any(member.recipe.computes_in_torch for member in self.members)

    @property
    def _switches(self) -> list[str]:
        return list(dict.fromkeys(switch for member in self.members for switch in member.recipe.switches))

    def _context(self) -> str:
        """Returns the function `_context`, which gives the switches."""
        keywords = [repr(self.device), f"tf32={self.precision.tf32}"]
        if self._runs_torch and self._threads:
            keywords.append(f"threads={self._threads}")
        if self._device_type == "cuda":
            keywords.append(f"cudnn_benchmark={self.config.cudnn_benchmark}")
        lines = []
        if self._switches:
            lines = ["of_mode = lambda: [", *(f"    {switch}," for switch in self._switches), "]"]
            keywords.append("of_mode=of_mode")
        lines.append(f"return call_context.CallContext({', '.join(keywords)})")
        return _function("_context()", lines, "What the measurement had switched. Each call puts it back afterwards.")

    def _for_inference(self) -> list[str]:
        """Returns the public functions, and then those that load each member."""
        loaders = ["_runner"]
        if len(self.members) > 1:
            loaders = [f"_runner_{number}" for number in range(1, len(self.members) + 1)]
        parts = [self._load(loaders)]
        if self.numpy_code is not None:
            parts = [*self._drop_in(), *parts]
        if self.tracks:
            about = "From [channels, time] to [sources, channels, time], at the audio's own rate."
            separate = _function(
                "separate(audio, sample_rate)", ["return _loaded().separate(audio, sample_rate)"], about
            )
            parts += ["_loaded = cache(load)", separate]
        parts += [self._loading(), self._context()]
        for loader, member in zip(loaders, self.members, strict=True):
            lines = [*self._program_code(member), self._placing_code(), *self._runner_code(member)]
            parts.append(_function(f"{loader}(measured_module)", lines, "Returns a program, within its guards."))
        if self.numpy_code is not None:
            parts.append(_function("_numpy_model()", self.numpy_code))
            parts += self._for_scripts(loaders)
        if self.tracks:
            parts.append('if __name__ == "__main__":\n' + _body(["tracks.main(load)"]))
        return parts

    def _for_generation(self) -> list[str]:
        """Returns the public functions, and the one that loads the engine. The other sides only load the model."""
        saved = f"storage.read(HERE / {self.saved!r})"
        if not self.is_export:
            return [_function("load()", [*self.needs, f"return {saved}"], "Returns the model with its own code.")]
        (member,) = self.members
        arguments = ["model", "_context()", "decoding.Decoding.load(HERE)", DTYPES[self.precision.weights]]
        if member.recipe.runs_side_by_side:
            arguments.append("runs_side_by_side=True")
        if self.config.verify.max_wer:
            arguments.append("may_change_words=True")
        lines = [*self._program_code(member), f"return generating.EngineRunner({', '.join(map(str, arguments))})"]
        about = "Returns a copy of the model that was measured, with the export applied."
        return [
            *self._drop_in(),
            _function("load()", [f"return apply({saved})"], about),
            self._loading(),
            self._context(),
            _function("_runner(measured_module)", lines, "Returns the engine, within its guards."),
            *self._for_scripts(["_runner"]),
        ]

    def _for_scripts(self, loaders: Sequence[str]) -> list[str]:
        """Returns the table of the loaders, and what run.py calls."""
        pairs = zip(self.members, loaders, strict=True)
        by_folder = ", ".join(f"HERE / {member.folder!r}: {loader}" for member, loader in pairs)
        class_names = sorted({member.class_name for member in self.members})
        report = 'script_report.report({folder: code["_CLASSES"] for folder, code in codes.items()}, counts_folder)'
        return [
            f"_LOADERS = {{{by_folder}}}\n\n# The rest is for run.py.\n_CLASSES = {class_names!r}",
            _function("_script_run(*arguments)", ["return script_run.ScriptRun(*arguments)"]),
            _function(
                "_script_applier(script)",
                ["return script_applier.ScriptApplier(_loading, _LOADERS, script)"],
            ),
            _function("_script_report(codes, counts_folder)", [report]),
        ]

    def _drop_in(self) -> list[str]:
        """Returns the functions `apply`, `remove` and `calls`."""
        body = _body(["return drop_in.apply(net, _LOADERS)"])
        return [
            _function("apply(net)", ["with _loading():", body], _ABOUT_APPLY),
            _function("remove(net)", ["return applied.remove(net)"], "Undoes `apply`, and returns `net`."),
            _function(
                "calls(net)",
                ["return applied.calls(net)"],
                "Returns how many calls were `fast`, how many went to the `original` code, and for which `reasons`.",
            ),
        ]

    def _load(self, loaders: Sequence[str]) -> str:
        """Returns the function `load`."""
        about = "Returns a callable with the original model's inputs and outputs."
        code = [f"called, keywords = storage.read(HERE / {BINDING!r})"]
        if not self.tracks:
            code += self._loaded_code(self.members[0], loaders[0], "return ")
        else:
            about += " It also has `separate`."
            code.append("passes = []")
            for member, loader, passes in zip(self.members, loaders, self.tracks.passes, strict=True):
                code += [*self._loaded_code(member, loader, "model = "), f"passes.append({_passes(passes)})"]
            code.append(f"return tracks.Separator(passes, {self.tracks.keywords()})")
        lines = ["with _loading():", _body(code)]
        if self.numpy_code is None:
            return _function("load()", lines, about)
        choice = [
            'if framework == "numpy":',
            "    return _numpy_model()",
            'if framework != "torch":',
            """    raise ValueError(f"framework must be 'torch' or 'numpy', not {framework!r}.")""",
        ]
        return _function('load(framework="torch")', [*choice, *lines], about)

    def _loaded_code(self, member: Member, loader: str, start: str) -> list[str]:
        """Returns the lines that make one member's callable. `start` stands before that in the last one."""
        part = ""
        if member.part:
            part = f", {member.part!r}"
        saved = f"storage.SavedModel(HERE / {self.saved!r}{part})"
        if member.keeps_state:
            in_fp32 = "None"
        elif member.recipe.takes_module:  # It has converted `original`, so fp32 needs a copy of its own.
            in_fp32 = saved
        else:
            in_fp32 = "original"
        arguments = "runner, called, keywords, original, in_fp32"
        if member.splits_batches:
            arguments += ", splits_batches=True"
        return [
            f"original = {saved}",
            f"in_fp32 = {in_fp32}",
            f"runner = {loader}(lambda: original.module)",
            f"{start}loading.LoadedModel({arguments})",
        ]

    def _loading(self) -> str:
        """Returns the function `_loading`."""
        contexts = ["usage_statistics.switched_off()"]
        if self._threads and not self._runs_torch:
            contexts.append(f"switches.threads({self._threads})")
        contexts.append("_context().entered()")
        lines = [*self.needs, *_with_imports([f"with {', '.join(contexts)}:", "    yield"])]
        about = "Refuses an unsuitable machine, and enters what a program is loaded in."
        return "@contextmanager\n" + _function("_loading()", lines, about)

    def _program_code(self, member: Member) -> list[str]:
        """Returns the lines that leave the program in `model`."""
        dtype = DTYPES[self.precision.weights]
        channels_last = self.config.optimize.channels_last
        code = []
        if member.recipe.takes_module:
            module = 'storage.read(folder / "int8.pt")' if member.is_quantized else "measured_module()"
            code.append(f"model = {module}")
            if self.precision.weights != "fp32":
                code.append(f"precision.weights_to(model, {dtype})")
            if channels_last and not member.is_quantized:
                code.append("layout.weights_to_channels_last(model)")
            if member.pads_as_eager:
                code.append("padding.pad_as_eager(model)")
        code += member.recipe.code
        if any("folder" in line for line in code):
            code.insert(0, f"folder = HERE / {member.folder!r}")
        return code

    def _placing_code(self) -> str:
        """Returns the line that has `model` take inputs of any floating type and layout."""
        keyword = ""
        if self.config.optimize.channels_last:
            keyword = ", channels_last=True"
        return f"model = precision.taking(model, {DTYPES[self.precision.weights]}{keyword})"

    def _runner_code(self, member: Member) -> list[str]:
        """Returns the lines that put the guards around `model`, and return it."""
        recipe = member.recipe
        is_outside_torch = self._device_type == "cpu" and not (recipe.computes_in_torch or recipe.switches)
        flags = {
            "runs_side_by_side": recipe.runs_side_by_side and not member.keeps_state,
            "is_outside_torch": is_outside_torch,
            "computes_in_half": self.config.precision.computes_in in ("fp16", "bf16"),
            "may_overflow": member.may_overflow,
            "changes_inputs": member.changes_inputs,
        }
        keywords = [f"takes={member.takes!r}", *(f"{name}=True" for name, is_set in flags.items() if is_set)]
        code = ["inputs = [", *(f"    {_argument(argument)}," for argument in member.arguments), "]"]
        runner = f"calling.Runner(model, inputs, _context(), {', '.join(keywords)})"
        if not member.warm_up_calls:
            return [*code, f"return {runner}"]
        examples = f"storage.read(HERE / {member.folder + '/example.pt'!r})"
        return [
            *code,
            f"runner = {runner}",
            f"runner.warm_up({examples}, calls={member.warm_up_calls})",
            "return runner",
        ]

    def _for_training(self, options: TrainSpec) -> list[str]:
        """Returns the functions `wrap` and `load`, and those that they call."""
        precision = self.precision
        numbers = [repr(self._device_type), f"weights={DTYPES[precision.weights]}"]
        if precision.autocast:
            numbers.append(f"autocast={DTYPES[precision.autocast]}")
        if self.config.optimize.channels_last:
            numbers.append("channels_last=True")
        if options.loss_scale != "dynamic":
            numbers.append(f"loss_scale={options.loss_scale}")
        numbers += [f"{name}={getattr(options, name)!r}" for name in STEP_SETTINGS if getattr(options, name)]
        return [
            self._wrap(options),
            _function(
                "load()",
                [*self.needs[:1], f"return storage.read(HERE / {self.saved!r})"],
                "Returns the model that was measured, in fp32.",
            ),
            _function("_numbers()", [f"return training.Numbers({', '.join(numbers)})"]),
            self._context(),
            _function("_forward(model, example)", [*self.members[0].recipe.code, "return model"]),
        ]

    def _wrap(self, options: TrainSpec) -> str:
        """Returns the function `wrap`, which takes a loss, or the whole step if the user's own was measured."""
        if self.step_parts is None:
            head = "wrap(model, optimizer, loss_of)"
            line = "return training.TrainingStep(model, optimizer, loss_of, _numbers(), _context(), _forward)"
            about = _ABOUT_WRAP
            called = "`loss_of` is called for each.\nIt must return"
        else:
            parts = None if self.changes_module else list(self.step_parts)
            head = "wrap(model, optimizer, step)"
            line = (
                f"return training.OwnTrainingStep(model, optimizer, step, _numbers(), _context(), _forward, {parts!r})"
            )
            about = _ABOUT_OWN_WRAP
            called = "`step` runs on each.\nOnly on the last does it go on after its backward pass. Its loss must be"
        if options.accumulate:
            cut = f"The batch's tensors are cut into {options.accumulate} pieces along their first axis"
            about += f"\n{cut}, and {called} a mean over the items.\n"
        return _function(head, [*self.needs, *_with_imports([line])], about)


def needs_code(device: str, features: Sequence[str], least: Releases, exactly: Releases) -> list[str]:
    """Returns the calls that refuse an unsuitable machine or folder: for its device, its packages and its weights."""
    on_device = f"needs.device({device!r})"
    if features:
        listed = indent(fill(", ".join(map(repr, features)), 100), "    ")
        on_device = f"needs.device({device!r}, [\n{listed},\n])"
    keywords = {"least": least, "exactly": exactly}
    packages = ", ".join(f"{name}={releases}" for name, releases in keywords.items() if releases)
    return [on_device, f"needs.packages({packages})", "weights_file.check(HERE)"]


def _function(head: str, lines: Sequence[str], about: str | None = None) -> str:
    lines = _with_imports(lines)
    if about:
        lines = [f'"""{about}"""', *lines]
    return f"def {head}:\n" + indent("\n".join(lines), "    ")


def _body(lines: Sequence[str]) -> str:
    return indent("\n".join(_with_imports(lines)), "    ")


def _with_imports(lines: Sequence[str]) -> list[str]:
    """Returns the lines, after the imports of what they use and do not import themselves."""
    text = "\n".join(lines)
    imported = {name for names in re.findall(r"\bimport (.+)", text) for name in names.split(", ")}

    def is_missing(name: str) -> bool:
        # A module is used where its name stands before a dot, outside a string or a path.
        is_used = re.search(rf"(?<![\w./'\"]){name}\.\w+\b(?![\"'])", text)
        return bool(is_used) and name not in imported and name not in _AT_THE_TOP

    imports = []
    if is_missing("torch"):
        imports.append("import torch")
    modules = sorted(filter(is_missing, support.sources()))
    if modules:
        imports.append(_import(modules))
    if imports:
        imports[-1] += "\n"
    return [*imports, *lines]


def _import(modules: Sequence[str]) -> str:
    return f"from {support.package_name()} import {', '.join(modules)}"


def _argument(argument: Argument) -> str:
    parts = [repr(argument.name), str(list(argument.axes))]
    parts += [f"measured={list(argument.measured)}", f"dtype={argument.dtype}"]
    if argument.calibrated:
        parts.append(f"calibrated={argument.calibrated}")
    return f"calling.Argument({', '.join(parts)})"


def _passes(passes: Passes) -> str:
    """Returns the code of the passes over a track of the member in `model`."""
    chunking = passes.chunking
    is_fixed = chunking.length is not None and isinstance(chunking.input_length, int)
    input_length = chunking.input_length if is_fixed else "original.valid_length"
    sizes = f"length={chunking.length}, input_length={input_length}, overlap={chunking.overlap}"
    batches = f"batch_size={chunking.batch_size}, fills_batches={chunking.fills_batches}"
    lines = [
        "model,",
        "separator.Chunking(",
        f"    {sizes},",
        f"    {batches}, is_centred={chunking.is_centred},",
        f"    joining={chunking.joining!r}, normalises={chunking.normalises},",
        "),",
        f"leads={list(passes.leads)},",
        f"shares={list(map(float, passes.shares))},",
    ]
    return "separator.Passes(\n" + indent("\n".join(lines), "    ") + "\n)"
