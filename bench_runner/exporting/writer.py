"""Writes one side of an export while its benchmark is built: the module, the mode's program, and the code."""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from inspect import Parameter
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from bench_runner.benchmarks.benchmark import Benchmark
from bench_runner.benchmarks.spec import TrackSpec
from bench_runner.benchmarks.track import TrackBenchmark
from bench_runner.benchmarks.train import Train
from bench_runner.benchmarks.verification_input import preprocessing_for
from bench_runner.data.spec import FileData
from bench_runner.exporting import pickling, sizes, support
from bench_runner.exporting.model_file import Member, ModelFile, Tracks, needs_code
from bench_runner.exporting.reading import describe_reading
from bench_runner.exporting.sizes import Inputs
from bench_runner.exporting.synthetic_samples import made_up
from bench_runner.models.model import Model
from bench_runner.models.state import random_state_kept, seed_everything, state_kept
from bench_runner.models.tasks import Separation
from bench_runner.models.user_code import import_target
from bench_runner.portable import needs
from bench_runner.portable.arguments import PLAIN, TENSOR, Called, CallForm, function_of
from bench_runner.portable.calling import Argument
from bench_runner.portable.int8_graph import Int8Graph
from bench_runner.portable.outputs import is_finite, main_output
from bench_runner.portable.separator import Chunking, Passes
from bench_runner.portable.storage import SavedModel
from bench_runner.portable.tracing import reads_values
from bench_runner.protocol import Handed, HandOver
from bench_runner.status import Unsupported
from bench_runner.verify.checks.awkward_inputs import is_signal
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs

CODE = {"export": "model.py", "reference": "check/reference.py", "baseline": "check/baseline.py"}
SAMPLES = "check/samples.pt"
_MOST_TRACK_S, _SHORT_TRACK_S = 40, 0.1
_MADE_UP_CALLS = 3
_RANGE_MARGIN = 0.1  # of the calibrated range, on each side
_STATEFUL = "the model keeps a state from one call to the next"


class FolderWriter:
    def __init__(self, order: HandOver) -> None:
        self._folder, self._side = Path(order["folder"]), order["side"]
        is_apart = order["is_other_model"] and self._side != "export"
        self._saved = "check/original.pt" if is_apart else "original.pt"
        self._order, self._members = order, list[Member]()
        self._packages, self._call = {"torch", "numpy"}, ""

    def add_module(self, module: nn.Module) -> None:
        """Before it is cast, and before any call can change its state."""
        self._parts = {part: name for name, part in module.named_modules()}
        if not (self._folder / self._saved).exists():
            methods = [
                name for one in module.modules() if isinstance(one, Called) for name in (one.method or "").split(".")
            ]
            self._write(module, self._folder / self._saved, methods)

    def add_program(self, benchmark: Benchmark, module: nn.Module, wrapped: nn.Module, example: Inputs) -> None:
        mode, name = benchmark.mode, f"artifacts/{len(self._members) + 1}"
        folder = self._folder / name
        if self._side == "export":
            folder.mkdir(parents=True)
        mode.write = self._write
        recipe = mode.hand_over(folder)
        is_quantized = recipe.takes_module and bool(benchmark.config.precision.quantize)
        if is_quantized:
            self._write(wrapped, folder / "int8.pt")
        arguments = _arguments(benchmark.samples.model, module, example)
        if benchmark.config.precision.quantize == "int8":
            arguments = _with_ranges(arguments, mode.context.calibration(example))
        member = Member(self._parts[module], name, recipe, arguments, is_quantized, None, False, 0)
        if not benchmark.training:
            member = self._for_other_calls(benchmark, member, module, wrapped)
            if member.warm_up_calls:
                self._write(made_up(_in_fp32(example)), folder / "example.pt")
            if not self._members:
                self._write(binding := _binding(benchmark, module, len(example)), self._folder / "arguments.pt")
                self._call = _as_code(binding[0], arguments, binding[2])
        if self._side == "export" and not any(folder.iterdir()):
            folder.rmdir()
        self._members.append(member)

    def _for_other_calls(self, benchmark: Benchmark, member: Member, module: nn.Module, wrapped: nn.Module) -> Member:
        """Finds out what may be done with a call that the program was not built for."""
        original, samples = SavedModel(self._folder / self._saved, member.part), self._samples(benchmark, member)
        mode, recipe = benchmark.mode, member.recipe
        if self._side == "reference":
            _require_same(module, original, samples[0])
        keeps_state = sizes.keeps_state(original, samples[0])
        member = replace(member, keeps_state=keeps_state or sizes.changes_inputs(original, samples[0]))
        is_fp16 = benchmark.config.precision.computes_in == "fp16"
        may_overflow = is_fp16 and is_finite(original(*(x.clone() for x in samples[0])))
        member = replace(member, may_overflow=may_overflow, pads_as_eager=benchmark.pads_as_eager)
        if mode.spec.is_eager:
            return member
        if keeps_state:
            return replace(member, otherwise=repr(_STATEFUL))
        # A branch that a piece of a batch takes may not be the one that the whole batch would.
        may_branch = reads_values(original, samples[0]) if recipe.compiles_on_load else "guarded_lines" in mode.facts
        has_eager_form = recipe.takes_module and not isinstance(wrapped, Int8Graph)
        return replace(
            member,
            otherwise="compiling.uncompiled(model)" if has_eager_form else _IN_THE_ORIGINAL,
            splits_batches=not may_branch and sizes.splits_batches(original, member.arguments, samples),
            warm_up_calls=mode.spec.settling_steps * recipe.compiles_on_load,
        )

    def finish(self, benchmark: Benchmark) -> Handed:
        device, tracks = str(benchmark.device.torch_device), self._tracks(benchmark)
        recipes = [member.recipe for member in self._members]
        exactly = _releases([name for recipe in recipes for name in recipe.exactly])
        least = _releases(["torch", *(name for recipe in recipes for name in recipe.least)])
        least = {name: release for name, release in least.items() if name not in exactly}
        features = needs.features_of(device) if any(recipe.is_native for recipe in recipes) else []
        checks = needs_code(device, features, least, exactly)
        file = ModelFile(
            benchmark.config, benchmark.name, benchmark.precision, device, self._saved, self._members, checks, tracks
        )
        support.copy_into(self._folder)
        (self._folder / "check").mkdir(exist_ok=True)
        (self._folder / CODE[self._side]).write_text(file.text(CODE[self._side].count("/")), encoding="utf-8")
        has_other_sizes = self._side == "reference" and self._write_samples(benchmark, tracks)
        packages = self._packages | set(least) | set(exactly) | ({"scipy", "soundfile"} if tracks else set())
        facts: dict[str, Any] = benchmark.facts | benchmark.mode.facts | {"verified_items": benchmark.verified_items}
        if isinstance(benchmark, TrackBenchmark):
            facts["track_s"] = min(facts["track_s"], _MOST_TRACK_S)
        return {
            "requirements": {name: needs.release_of(name) for name in sorted(packages)},
            "facts": facts,
            "inputs": [f"{one.name} {list(one.measured)}" for one in self._members[0].arguments],
            "call": self._call,
            "other_sizes": _of_other_sizes(self._members[0], benchmark.training),
            "separates": bool(tracks),
            "has_other_sizes": has_other_sizes,
            "preprocessing": _preprocessing_of(benchmark, self._members[0]),
        }

    def _write(self, value: Any, file: Path, entry_points: Sequence[str] = ()) -> None:
        file.parent.mkdir(exist_ok=True)
        self._packages |= pickling.write(value, file, entry_points)

    def _samples(self, benchmark: Benchmark, member: Member) -> list[Inputs]:
        """Batches of the measured shape, other than the one that the program was built on."""
        if not isinstance(benchmark, TrackBenchmark):
            return [_in_fp32(benchmark.inputs_of_call(call)) for call in benchmark.calls_to_verify() if call]
        size, channels, length = member.arguments[0].measured
        track = benchmark.mix.repeat(1, math.ceil(2 * size * length / benchmark.mix.shape[-1]))
        batches = track[:, : 2 * size * length].reshape(channels, 2, size, length).permute(1, 2, 0, 3)
        return [(batch.contiguous().to(benchmark.device.torch_device),) for batch in batches]

    def _tracks(self, benchmark: Benchmark) -> Tracks | None:
        model, member = benchmark.samples.model, self._members[0]
        axes, audio = member.arguments[0].axes, model.audio
        is_separator = isinstance(model.task, Separation) and len(member.arguments) == 1 and len(axes) == 3
        if benchmark.training or not (audio and is_separator and axes[0] == "batch"):
            return None
        size, channels, length = member.arguments[0].measured
        is_eager = benchmark.config.optimize.is_eager
        if isinstance(benchmark, TrackBenchmark):
            if not (benchmark.options.split or is_eager):
                raise Unsupported(
                    "With split=false, this mode takes tracks of one length only. Measure with split=true."
                )
            passes = benchmark.passes.models
        else:
            original, returned = SavedModel(self._folder / self._saved), length
            if not audio.keeps_length:
                returned = main_output(original(*self._samples(benchmark, member)[0]), model.output_key).shape[-1]
            overlap = TrackSpec().overlap if audio.overlap is None else audio.overlap
            as_its_tool = {"is_centred": audio.is_centred, "joining": audio.joining, "normalises": audio.normalises}
            chunking = Chunking(min(length, returned), length, overlap, size, fills_batches=True, **as_its_tool)  # type: ignore[arg-type]
            passes = [Passes(original, chunking)]
        keywords = f"sample_rate={audio.sample_rate}, channels={channels}"
        keywords += f", sources={list(map(str, audio.sources))}" if audio.sources else ""
        return Tracks(passes, keywords + f", output_key={model.output_key!r}" * (model.output_key is not None))

    def _write_samples(self, benchmark: Benchmark, tracks: Tracks | None) -> bool:
        """Each call is a method's name, or None for the model itself, and its arguments."""
        member, audio = self._members[0], benchmark.samples.model.audio
        samples, rate = self._samples(benchmark, member), audio.sample_rate if audio else 0
        claim: list[tuple[str | None, Any]] = [(None, inputs) for inputs in samples]
        others: list[tuple[str | None, Any]] = []
        if isinstance(benchmark, TrackBenchmark):
            claim = [("separate", (benchmark.mix[:, : _MOST_TRACK_S * rate].clone(), rate))]
        original = SavedModel(self._folder / self._saved)
        if not benchmark.training and not sizes.keeps_state(original, samples[0]):
            resized = sizes.one_more_item(member.arguments, samples), sizes.half_a_chunk(member.arguments, samples[0])
            others = [(None, inputs) for inputs in resized if sizes.takes(original, inputs)]
            if tracks and tracks.passes[0].chunking.length:
                others.append(("separate", (samples[0][0][0, :, : int(_SHORT_TRACK_S * rate)].cpu().clone(), rate)))
        objective = benchmark.objective if isinstance(benchmark, Train) else None
        saved: dict[str, Any] = {"claim": claim, "other sizes": others, "objective": objective}
        saved["output_key"] = benchmark.samples.model.output_key
        saved["reading"] = describe_reading(benchmark, samples[0], self._folder)
        if ":" in (optimizer := getattr(benchmark.options, "optimizer", "")):
            saved["optimizer"] = import_target(optimizer)
        pickling.write(saved, Path(self._order["samples"]))
        if not self._order["keeps_samples"]:
            saved |= made_up({"claim": claim[:_MADE_UP_CALLS], "other sizes": others})
            if objective and objective.target is not None:
                objective.target = made_up(objective.target)
        pickling.write(saved, self._folder / SAMPLES)
        return bool(others)


_IN_THE_ORIGINAL = "precision.taking(original, torch.float32)"


def _in_fp32(inputs: Inputs) -> Inputs:
    return tuple(x.float().contiguous() if x.is_floating_point() else x for x in inputs)


def _require_same(module: nn.Module, saved: SavedModel, inputs: Inputs) -> None:
    """The file leaves out what the model's code does not seem to use."""
    records = RecordedOutputs(), RecordedOutputs()
    forwards: list[Callable[..., Any]] = [module, SavedModel(saved.file, saved.part)]
    for forward, record in zip(forwards, records, strict=True):
        with state_kept(module), random_state_kept():
            seed_everything(0)
            record.add_output(forward(*(x.clone() for x in inputs)), None)
    if not sizes.are_close(*records):
        raise Unsupported(
            "The saved model gives another output than the measured one. Does it read a file or a variable of the "
            "environment, look a name up that it builds as it runs, or draw from a generator that has no seed?"
        )


def _with_ranges(arguments: list[Argument], batches: list[Inputs]) -> list[Argument]:
    def with_range(one: Argument, seen: Sequence[Tensor]) -> Argument:
        if not is_signal(seen[0]):
            return one
        low, high = min(float(x.min()) for x in seen), max(float(x.max()) for x in seen)
        margin = _RANGE_MARGIN * (high - low)
        return replace(one, calibrated=(float(f"{min(0, low - margin):.3g}"), float(f"{max(0, high + margin):.3g}")))

    return list(map(with_range, arguments, zip(*batches, strict=True)))


def _preprocessing_of(benchmark: Benchmark, member: Member) -> str | None:
    """If the model has its own, or pictures were read for it."""
    model, config, shape = benchmark.samples.model, benchmark.config, member.arguments[0].measured
    reads_pictures = config.verifies_on_a_picture or isinstance(config.data, FileData)
    if len(shape) != 4 or model.audio or not (model.preprocessing() or reads_pictures):
        return None
    return preprocessing_for(model, config.data).describe(shape[2], shape[3])


def _binding(benchmark: Benchmark, module: nn.Module, count: int) -> tuple[CallForm, inspect.Signature, dict[str, Any]]:
    """What `Bound` takes."""
    form = module.form if isinstance(module, Called) else CallForm.of_tensors([None] * count)
    is_ours = not benchmark.config.model.has_real_example
    implied = {name: value for name, kind, value in form.parts if name and kind == PLAIN and is_ours}
    return form, _signature_of(benchmark.samples.model, module), implied


def _as_code(form: CallForm, arguments: Sequence[Argument], implied: Collection[str]) -> str:
    """The measured call's arguments, for the export's page."""
    if any(kind != TENSOR and name not in implied for name, kind, _ in form.parts):
        words = [(name, name or f"argument_{place}", kind, x) for place, (name, kind, x) in enumerate(form.parts, 1)]
        values = [(name, repr(x) if kind == PLAIN else word) for name, word, kind, x in words if name not in implied]
    else:
        values = [(name, one.name) for name, one in zip(form.names, arguments, strict=False)]
    return ", ".join(f"{name}={value}" if name else value for name, value in values)


def _signature_of(model: Model, module: nn.Module) -> inspect.Signature:
    """With no annotations, and `...` for a default that is no plain value."""
    function = function_of(module.inner, model.method) if isinstance(module, Called) else module.forward
    if schema := getattr(function, "schema", None):  # TorchScript's
        defaults = {
            one.name: one.default_value if one.has_default_value() else Parameter.empty for one in schema.arguments[1:]
        }
        parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=x) for name, x in defaults.items()]
    else:
        parameters = list(inspect.signature(function).parameters.values())

    def plain(one: Parameter) -> Parameter:
        is_plain = one.default is one.empty or isinstance(one.default, bool | int | float | str | tuple | None)
        return one.replace(annotation=one.empty, default=one.default if is_plain else ...)

    return inspect.Signature(list(map(plain, parameters)))


def _releases(modules: list[str]) -> dict[str, str | None]:
    packages = (pickling.package_of(module) or module for module in modules)
    return {package: needs.release_of(package) for package in packages}


def _parameter_names(model: Model, module: nn.Module) -> Iterator[str]:
    """Of those that can be given by position, and then made-up ones."""
    parameters = _signature_of(model, module).parameters.values()
    yield from (one.name for one in parameters if one.kind == one.POSITIONAL_OR_KEYWORD)
    yield from (f"input_{place}" for place in count(1))


def _arguments(model: Model, module: nn.Module, example: Inputs) -> list[Argument]:
    """They have the names that the model's own forward gives them."""
    specs = [*model.inputs, *[None] * (len(example) - len(model.inputs))]  # The last may be a loss's target.
    is_flat = not model.draws or model.draws.form.is_flat
    names = _parameter_names(model, module) if is_flat else iter(())

    def argument(place: int, spec: Any, x: Tensor) -> Argument:
        name = (spec and spec.name) or next(names, f"input_{place + 1}")
        dtype = torch.float32 if x.is_floating_point() else x.dtype
        return Argument(name, spec.shape if spec else ["batch", *x.shape[1:]], list(x.shape), dtype)

    return [argument(place, *pair) for place, pair in enumerate(zip(specs, example, strict=True))]


def _of_other_sizes(member: Member, is_training: bool) -> str:
    if is_training:
        return "The first batch's shapes get the mode. Others, such as a short last batch, run eagerly."
    if member.otherwise is None:
        return "It takes every batch and chunk size that the original takes."
    if member.otherwise == repr(_STATEFUL):
        return f"It takes no other shape, since {_STATEFUL}."
    if member.splits_batches:
        batches = "Other batch sizes are cut and padded to this one."
    else:
        batches = "Other batch sizes run in eager PyTorch, since this model's batches cannot be cut."
    chunks = " A shorter chunk runs in eager PyTorch, with a warning, and a longer one is refused."
    return batches + chunks * any("chunk" in one.axes for one in member.arguments)
