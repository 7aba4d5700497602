"""Writes the files of one side of an export: the module, each of its programs, and the code that loads them."""

import traceback
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bench_runner.backends.routing.edges import edge_calls
from bench_runner.backends.routing.program import RoutedProgram
from bench_runner.backends.workload import Inputs
from bench_runner.benchmarks.benchmark import Benchmark, ProgramSource
from bench_runner.benchmarks.own_step import SAVED_STEP, OwnStep
from bench_runner.benchmarks.spec import TrackSpec
from bench_runner.benchmarks.track import TrackBenchmark
from bench_runner.benchmarks.train import Train
from bench_runner.benchmarks.verification_input import preprocessing_for
from bench_runner.core.columns import Figures
from bench_runner.data.spec import FileData
from bench_runner.exporting import layout, numpy_form, pickling, signatures, sizes, support
from bench_runner.exporting.alignment import save_alignment
from bench_runner.exporting.describing import CannotApply, class_name_of, describe
from bench_runner.exporting.members import Member, Tracks
from bench_runner.exporting.model_file import BINDING, ModelFile, needs_code
from bench_runner.exporting.probing import patterns_like
from bench_runner.exporting.ranges import write_ranges
from bench_runner.exporting.reading import MOST_TRACK_S
from bench_runner.exporting.samples import batches_of, in_fp32, write_samples
from bench_runner.models.precision import DTYPES
from bench_runner.models.sources.script.spec import ScriptModel
from bench_runner.models.state import random_state_kept, seed_everything, state_kept
from bench_runner.models.tasks import Separation
from bench_runner.portable import needs
from bench_runner.portable.arguments import Called
from bench_runner.portable.binding import Binding, Keywords
from bench_runner.portable.calling import Argument
from bench_runner.portable.exported_module import DESCRIPTION
from bench_runner.portable.loading import STATEFUL
from bench_runner.portable.outputs import is_finite, main_output
from bench_runner.portable.separator import Chunking, Passes
from bench_runner.portable.shapes import size_of
from bench_runner.portable.storage import SavedModel
from bench_runner.portable.tracing import reads_values
from bench_runner.protocol import ExportOrder, SideSummary
from bench_runner.status import Unsupported
from bench_runner.verify.checks.callables import are_close, record_calls


class SideWriter:
    """Takes the module, then each program, and at last writes the code."""

    def __init__(self, order: ExportOrder) -> None:
        self._order = order
        self._folder = Path(order["folder"])
        self._side = order["side"]
        is_first_variant = order["is_other_model"] and self._side != "export"
        self._module_file = layout.FIRST_VARIANT if is_first_variant else layout.ORIGINAL
        self._part_names: dict[nn.Module, str] = {}
        self._members: list[Member] = []
        self._packages = {"torch", "numpy"}  # that the files need
        self._binding: Binding | None = None  # of the first member, in inference

    def add_module(self, module: nn.Module) -> None:
        """Saves the module. That must be before it is cast, and before any call can change its state."""
        self._part_names = {part: name for name, part in module.named_modules()}
        if not (self._folder / self._module_file).exists():
            methods = [part.method or "" for part in module.modules() if isinstance(part, Called)]
            step = getattr(module, SAVED_STEP, {}).get("step")
            if isinstance(step, str):
                methods.append(step)
            self._write_module(module, entry_points=[name for method in methods for name in method.split(".")])

    def _write_module(self, module: nn.Module, entry_points: Sequence[str]) -> None:
        file = self._folder / self._module_file
        self._write(module, file, entry_points)
        save_alignment(module, file)

    def add_program(self, benchmark: Benchmark, source: ProgramSource) -> None:
        """Saves one program in a folder of its own, with all that its loading code needs."""
        config = benchmark.config
        model = benchmark.samples.model
        example = source.workload.example.tensors
        ranges = [source.workload.shapes]
        if isinstance(source.program, RoutedProgram):
            ranges += source.program.ranges
        arguments = signatures.arguments_of(model, source.module, example, ranges)
        if config.precision.quantize == "int8":
            arguments = signatures.with_ranges(arguments, benchmark.context.calibration(example))
        member = self._handed_over(benchmark, source, self._part_names[source.module], arguments)
        folder = self._folder / member.folder

        if not benchmark.training:
            batches = batches_of(benchmark, member)
            member = self._for_other_calls(benchmark, source, member, batches)
            if member.warm_up_calls:
                self._write(list(map(patterns_like, _warm_up_examples(source))), folder / "example.pt")
            binding = signatures.binding_of(source.module, len(example), config.model.has_real_example)
            keywords = Keywords()
            if self._side == "export":
                write_ranges(source.program, self._folder)
                keywords = self._describe_module(benchmark, member, binding, in_fp32(example))
            if not self._members:
                self._binding = binding
                if self._side != "baseline":  # which comes after the export
                    self._write((binding, keywords), self._folder / BINDING)
        if self._side == "export" and not any(folder.iterdir()):
            folder.rmdir()
        self._members.append(member)

    def _handed_over(
        self, benchmark: Benchmark, source: ProgramSource, part: str, arguments: Sequence[Argument]
    ) -> Member:
        """Has the program save itself in the next member's folder, and returns that member."""
        name = f"artifacts/{len(self._members) + 1}"
        folder = self._folder / name
        if self._side == "export":
            folder.mkdir(parents=True)
        recipe = source.program.hand_over(folder, self._write)
        is_quantized = recipe.takes_module and bool(benchmark.config.precision.quantize)
        if is_quantized:
            self._write(source.converted, folder / "int8.pt")
        return Member(part, name, recipe, arguments, is_quantized, class_name_of(source.module))

    def _for_other_calls(
        self, benchmark: Benchmark, source: ProgramSource, member: Member, batches: Sequence[Inputs]
    ) -> Member:
        """Returns the member with what may be done about a call that its program was not built for."""
        spec = benchmark.config.optimize
        recipe = member.recipe
        original = self._original(member.part)
        sample = min(batches, key=lambda batch: size_of([x.shape for x in batch]))
        if self._side == "reference":
            _require_same(source.module, self._original(member.part), sample)
        is_fp16 = benchmark.config.precision.computes_in == "fp16"
        member = replace(
            member,
            keeps_state=sizes.keeps_state(original, sample),
            changes_inputs=sizes.changes_inputs(original, sample),
            may_overflow=is_fp16 and is_finite(original(*(x.clone() for x in sample))),
            pads_as_eager=source.pads_as_eager,
            warm_up_calls=spec.settling_steps if recipe.compiles_on_load else 0,
        )
        if isinstance(source.program, RoutedProgram):
            return replace(member, takes="its ranges")
        if spec.is_eager:
            return member
        if member.keeps_state:
            return replace(member, takes="one shape", warm_up_calls=0)

        # A branch that a part of a batch takes may not be the one that the whole batch would.
        if recipe.compiles_on_load:
            may_branch = reads_values(original, sample)
        else:
            may_branch = bool(source.program.notes.guarded_lines)
        splits_batches = not may_branch and sizes.splits_batches(original, member.arguments, batches)
        return replace(member, takes="one shape", splits_batches=splits_batches)

    def _describe_module(self, benchmark: Benchmark, member: Member, binding: Binding, inputs: Inputs) -> Keywords:
        """Writes what `apply` needs, or why it cannot be used. Returns the keywords that change nothing."""
        file = self._folder / member.folder / DESCRIPTION
        module = self._original(member.part).module
        try:
            exported = describe(
                module, member, binding, inputs, self._is_built_in(benchmark), self._autocast_of(benchmark)
            )
        except CannotApply as reason:
            self._write(str(reason), file)
            return Keywords()
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # The model's own code may fail in any way, and `load` needs none of this.
            traceback.print_exc()
            self._write(f"examining the model raised a {type(error).__name__}. Use load()", file)
            return Keywords()
        self._write(exported, file)
        return exported.keywords

    @staticmethod
    def _is_built_in(benchmark: Benchmark) -> bool:
        """Whether the mode is known not to write to the weights that it is given."""
        return type(benchmark.mode).__module__.startswith("bench_runner.")

    @staticmethod
    def _autocast_of(benchmark: Benchmark) -> torch.dtype | None:
        """Returns the type of the autocast under which the measured script calls its model."""
        spec = benchmark.config.model
        if isinstance(spec, ScriptModel) and spec.autocast:
            return DTYPES[spec.autocast]
        return None

    def finish(self, benchmark: Benchmark) -> SideSummary:
        """Writes the side's code, and for the reference also the samples."""
        first = self._members[0]
        tracks = self._tracks(benchmark)
        packages = self._write_code(benchmark, tracks)
        if self._side == "reference":
            write_samples(benchmark, first, tracks, self._original(), self._order)
        if tracks:
            packages |= {"scipy", "soundfile"}
        facts = self._facts_of(benchmark)
        if isinstance(benchmark, TrackBenchmark):
            facts["track_s"] = min(facts["track_s"], MOST_TRACK_S)
        call = ""
        if self._binding:
            call = signatures.call_as_code(self._binding.form, first.arguments, self._binding.implied)
        return {
            "requirements": self._requirements(packages),
            "facts": facts,
            "inputs": [f"{argument.name} {list(argument.measured)}" for argument in first.arguments],
            "call": call,
            "other_sizes": _other_sizes_text(first, benchmark.training),
            "separates": bool(tracks),
            "preprocessing": _preprocessing_text(benchmark, first),
        }

    def _requirements(self, packages: set[str]) -> dict[str, str | None]:
        """Returns the release of each of these packages, and of those that the written files need."""
        return {name: needs.release_of(name) for name in sorted(packages | self._packages)}

    @staticmethod
    def _facts_of(benchmark: Benchmark) -> Figures:
        return benchmark.facts | benchmark.program_columns() | {"verified_items": benchmark.verified_items}

    def _write_code(self, benchmark: Benchmark, tracks: Tracks | None) -> set[str]:
        """Writes the side's Python file and the support package. Returns the packages that the code needs."""
        device = str(benchmark.device.torch_device)
        recipes = [member.recipe for member in self._members]
        exactly = _releases([name for recipe in recipes for name in recipe.exactly])
        libraries = ["torch", "transformers"] if benchmark.options.generates else ["torch"]
        least = _releases([*libraries, *(name for recipe in recipes for name in recipe.least)])
        least = {name: release for name, release in least.items() if name not in exactly}
        features = []
        if any(recipe.is_native for recipe in recipes):
            features = needs.features_of(device)
        numpy_code = None
        if self._binding and self._side == "export":
            numpy_code = numpy_form.hand_over(self._folder, self._members, self._binding)
            support.copy_launcher_into(self._folder)
        step_parts = None
        if isinstance(benchmark, Train) and isinstance(benchmark.training_step, OwnStep):
            step_parts = benchmark.training_step.parts
        file = ModelFile(
            config=benchmark.config,
            benchmark=benchmark.name,
            precision=benchmark.precision,
            device=device,
            saved=self._module_file,
            members=self._members,
            needs=needs_code(device, features, least, exactly),
            tracks=tracks,
            numpy_code=numpy_code,
            step_parts=step_parts,
            changes_module=benchmark.mode.changes_module,
            is_export=self._side == "export",
        )
        support.copy_into(self._folder)
        (self._folder / "check").mkdir(exist_ok=True)
        name = layout.CODE[self._side]
        (self._folder / name).write_text(file.text(depth=name.count("/")), encoding="utf-8")
        return {*least, *exactly}

    def _write(self, value: Any, file: Path, entry_points: Sequence[str] = ()) -> None:
        file.parent.mkdir(exist_ok=True)
        self._packages |= pickling.write(value, file, entry_points)

    def _original(self, part: str = "") -> SavedModel:
        """Returns a fresh copy of the saved module, which is read when it is first called."""
        return SavedModel(self._folder / self._module_file, part)

    def _tracks(self, benchmark: Benchmark) -> Tracks | None:
        """Returns how the export separates whole tracks, or None if its model is no separator."""
        model = benchmark.samples.model
        audio = model.audio
        member = self._members[0]
        axes = member.arguments[0].axes
        is_separator = isinstance(model.task, Separation) and len(member.arguments) == 1 and len(axes) == 3
        if benchmark.training or not (audio and is_separator and axes[0] == "batch"):
            return None
        if isinstance(benchmark, TrackBenchmark):
            if not (benchmark.options.split or benchmark.config.optimize.is_eager):
                raise Unsupported(
                    "With split=false, this mode takes tracks of one length only. Measure with split=true."
                )
            passes = benchmark.passes.models
        else:
            passes = [self._plain_pass(benchmark, member)]
        return Tracks(
            passes,
            sample_rate=audio.sample_rate,
            channels=member.arguments[0].measured[1],
            sources=audio.sources,
            output_key=model.output_key,
        )

    def _plain_pass(self, benchmark: Benchmark, member: Member) -> Passes:
        """Returns one unshifted pass over a track, for a separator that was measured on single batches."""
        model = benchmark.samples.model
        audio = model.audio
        assert audio is not None
        original = self._original()
        batch_size, _, length = member.arguments[0].measured
        returned = length
        if not audio.keeps_length:
            returned = main_output(original(*batches_of(benchmark, member)[0]), model.output_key).shape[-1]
        chunking = Chunking(
            length=min(length, returned),
            input_length=length,
            overlap=TrackSpec().overlap if audio.overlap is None else audio.overlap,
            batch_size=batch_size,
            fills_batches=True,
            is_centred=audio.is_centred,
            joining=audio.joining,
            normalises=audio.normalises,
        )
        return Passes(original, chunking)


def _warm_up_examples(source: ProgramSource) -> list[Inputs]:
    """Returns the calls after which nothing is left to compile: the measured one, and the edges of each range."""
    examples = [source.workload.example.tensors]
    if isinstance(source.program, RoutedProgram):
        examples += [call.tensors for shapes in source.program.ranges for call in edge_calls(source.workload, shapes)]
    return examples


def _require_same(module: nn.Module, saved: SavedModel, inputs: Inputs) -> None:
    """Raises unless the saved model gives the module's output. Its file leaves out what the code seems not to use."""
    records = []
    for forward in (module, saved):
        with state_kept(module), random_state_kept():
            seed_everything(0)
            records.append(record_calls(forward, [inputs]))
    if not are_close(*records):
        raise Unsupported(
            "The saved model gives another output than the measured one. Does it read a file or a variable of the "
            "environment, look a name up that it builds as it runs, or draw from a generator that has no seed?"
        )


def _releases(modules: list[str]) -> dict[str, str | None]:
    """Returns the installed release of each module's package, by package."""
    packages = (pickling.package_of(module) or module for module in modules)
    return {package: needs.release_of(package) for package in packages}


def _preprocessing_text(benchmark: Benchmark, member: Member) -> str | None:
    """Returns how a picture is prepared, if the model has its own way or pictures were read for it."""
    model = benchmark.samples.model
    config = benchmark.config
    shape = member.arguments[0].measured
    reads_pictures = config.verifies_on_a_picture or isinstance(config.data, FileData)
    if len(shape) != 4 or model.audio or not (model.preprocessing() or reads_pictures):
        return None
    return preprocessing_for(model, config.data).describe(shape[2], shape[3])


def _other_sizes_text(member: Member, is_training: bool) -> str:
    """Returns what becomes of an input of other sizes than the measured ones."""
    if is_training:
        return "The first batch's shapes get the mode. Others, such as a short last batch, run eagerly."
    if member.takes == "any size":
        return "It takes every batch and chunk size that the original takes."
    if member.takes == "its ranges":
        return "Sizes beyond those that were proven run in eager PyTorch."
    if member.keeps_state:
        return f"It takes no other shape, since {STATEFUL}."
    if member.splits_batches:
        return "load() cuts and pads other batch sizes to this one. All other sizes run in eager PyTorch."
    return "Other sizes run in eager PyTorch. For a program of any size, measure with suite=replay."
