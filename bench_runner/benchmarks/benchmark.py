"""What every benchmark shares: a seeded model and its workload, the program that a mode makes of them, and timing."""

import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bench_runner.backends.artifact_cache import ArtifactCache, name_for
from bench_runner.backends.context import Context
from bench_runner.backends.int8.in_torch import quantize_in_torch
from bench_runner.backends.mode import Mode
from bench_runner.backends.notes import BuildNotes, columns_of
from bench_runner.backends.program import Forward, Program
from bench_runner.backends.quantization_job import QuantizationJob
from bench_runner.backends.routing.build import build_for_workload
from bench_runner.backends.spec import Usage
from bench_runner.backends.workload import Call, Inputs, Workload
from bench_runner.benchmarks.input_guard import InputGuard
from bench_runner.benchmarks.recording import Recording
from bench_runner.benchmarks.samples import SampleSource, data_name
from bench_runner.benchmarks.verification_input import VERIFIED_CALLS, CheckInputs
from bench_runner.config.config import Config
from bench_runner.config.registry import BENCHMARKS, MODES
from bench_runner.core.columns import Figures
from bench_runner.devices import ranks
from bench_runner.devices.device import Device
from bench_runner.devices.spec import kind_of
from bench_runner.devices.switches import describe_changes, read_switches
from bench_runner.devices.threads import set_threads
from bench_runner.models.checkpoints.mapped_weights import unmap_weights
from bench_runner.models.examples.binding import with_example
from bench_runner.models.examples.sampler import InputSampler
from bench_runner.models.examples.source import InputRequest, Use
from bench_runner.models.model import Model, describe_weights, materialise_lazy_layers
from bench_runner.models.precision import cast_input, cast_weights, prove_precision, with_autocast
from bench_runner.models.sources.build import build_model
from bench_runner.models.spec import MODELS_OWN_LOSS
from bench_runner.models.state import seed_everything, state_kept
from bench_runner.models.training.objective import needs_target, target_in_advance
from bench_runner.portable.layout import input_to_channels_last, weights_to_channels_last
from bench_runner.portable.padding import pad_as_eager
from bench_runner.protocol import Samples, SampleSet, WorkSizes
from bench_runner.status import DataError, Unsupported

WeightLoader = Callable[[nn.Module], None]  # gives a module the weights to verify on, before it is cast
_QUEUED_S = 0.5  # how long steps are queued for, in `time_with_full_queue`
_LEAST_QUEUED = 3


@dataclass(frozen=True)
class Setup:
    """All that a benchmark is built from."""

    name: str  # of the benchmark
    config: Config
    device: Device
    verifying: WeightLoader | None = None  # if its results are recorded, and not timed
    samples: SampleSet | None = None  # to verify on, in place of a few calls
    cache_dir: Path = Path("cache")  # the measurement's own
    exports_dir: Path | None = None  # the job's
    is_for_export: bool = False  # Its programs are saved, and take no step.
    keeps_dropout: bool = False  # while verifying
    updates_weights: bool = False  # while verifying: it really trains, for a loss curve
    is_brief: bool = False  # Only its memory is wanted, so a step that repeats its work may end early.
    report: Callable[[str], None] = lambda text: None  # takes a few words on how far a long step is


@dataclass(frozen=True)
class ProgramSource:
    """A program with all that it was built from. Only an export keeps these, since they would count in the peak."""

    program: Program
    module: nn.Module  # the model's, or one member of a bag of models
    converted: nn.Module  # what the mode was given: that module, or its int8 form
    workload: Workload
    pads_as_eager: bool  # whether the module needed `pad_as_eager`


def build_benchmark(
    name: str, config: Config, device: Device, verifying: WeightLoader | None = None, **more: Any
) -> "Benchmark":
    """Builds the benchmark of that name. `more` are further fields of its `Setup`."""
    benchmark: Benchmark = BENCHMARKS.implementation(name)(Setup(name, config, device, verifying, **more))
    return benchmark


class Benchmark(Recording):
    """A piece of work to time, which is `step`. A benchmark owns its process, and sets process-wide switches.

    Its constructor usually calls `load_model`, `make_workload`, `convert` and `optimize`, in that order.
    """

    can_queue: ClassVar[bool] = False  # whether `step` is the same work each time, and returns without waiting
    takes_own_step: ClassVar[bool] = False  # whether it can train with the user's

    def __init__(self, setup: Setup) -> None:
        config = setup.config
        self.options = config.suite[setup.name]
        super().__init__(config, setup.device, self.options.is_training)
        self._setup = setup
        self.name = setup.name
        self.verifying = setup.verifying
        self.keeps_weights = bool(setup.verifying) and not setup.updates_weights  # so that they stay the reference's
        self.sample_set = setup.samples
        self.device_type = setup.device.torch_device.type
        self.shares = ranks.count() if self.options.shares_batch else 1  # the ranks that divide a batch
        self.batch_size = config.batch_size_of(self.name) // self.shares  # on this rank
        self.generator = torch.Generator().manual_seed(config.seed + ranks.rank())
        self.precision = config.optimize.precision_in_torch(config.precision)
        self._refuse_what_cannot_run()

        self.mode: Mode = MODES.implementation(config.optimize.mode)(config, self.device_type)
        self.programs: list[Program] = []
        self.program_sources: list[ProgramSource] = []  # for an export
        self.wrap_s = 0.0  # the time to build the programs, without exporting and quantizing
        self.eager_module: nn.Module | None = None
        self.guard = InputGuard(())
        # On several ranks: gives a context in which whole steps run as usual, but exchange no gradients.
        self.no_exchange: Callable[[], AbstractContextManager[object]] | None = None
        self.facts: Figures = {"world_size": ranks.count()}  # the columns that are known before any step
        self.work_sizes = WorkSizes(items=1, work=1, round=1)
        self.warnings: list[str] = []
        self.device.set_up(config.precision, config.cudnn_benchmark)  # Refuses before a large model is built.
        self._switches = read_switches(self.device_type)

    def _refuse_what_cannot_run(self) -> None:
        if not self.options.runs_model:
            return
        precision = self.config.precision
        refusal = self.config.optimize.why_unsupported(
            Usage(kind_of(self.device_type), self.training, ranks.count(), precision, self.options.generates)
        )
        if refusal:
            raise Unsupported(refusal)
        if precision.quantize and self.training:
            raise Unsupported("int8 is for inference only: rounded weights take no gradients.")

    def warn(self, warning: str) -> None:
        self.warnings.append(warning)

    # The model

    def load_model(self) -> Model:
        """Returns the model on the device, still with its own weight type."""
        torch.set_grad_enabled(True)
        seed_everything(self.config.seed)
        model = build_model(self.config.model)
        self.facts.update(model.facts)
        self.warnings += self.facts.pop("warnings", ())
        self.reset_switches()
        if model.step and self.training and self.options.runs_model and not self.takes_own_step:
            raise Unsupported(
                f"{self.name} trains with a step of its own, and cannot run {model.step}. Use suite=train."
            )
        model = self.bind_input(model)
        if torch.get_default_dtype() != torch.float32:
            self.warn(
                f"The model's code sets the default type to {torch.get_default_dtype()}. "
                "Its weights, its inputs and the tensors that it makes have the experiment's precision."
            )
            torch.set_default_dtype(torch.float32)
        torch.set_grad_enabled(self.training)
        model.module.train(self.training)
        if self.verifying:
            self._control_randomness(model.module, keeps_dropout=self._setup.is_for_export or self._setup.keeps_dropout)
        unmap_weights(model.module.to(self.device.torch_device))
        # Only if it is what runs. A frozen trace or an AOT program has its own weights, and these must then be freed.
        if self.config.optimize.is_eager:
            self.eager_module = model.module
        self.samples = SampleSource(self.config, self.name, model.without_module(), self.warn)
        return model

    def reset_switches(self) -> None:
        """Puts PyTorch's switches back as the experiment has them. Research code often sets them on import."""
        changes = describe_changes(self._switches, read_switches(self.device_type))
        if changes:
            self.warn(
                f"The model's code sets {changes}. The experiment's own settings hold: "
                "see threads, precision and cudnn_benchmark."
            )
        self.device.set_up(self.config.precision, self.config.cudnn_benchmark)
        set_threads(self._switches["the number of threads"])

    @property
    def use(self) -> Use:
        """What the model's example is asked for."""
        if self.training:
            return "training"
        return "inference"

    def bind_input(self, model: Model) -> Model:
        """Returns the model with its example bound, if it has one, at the experiment's sizes."""
        if not model.example:
            return model
        chunk = self.config.chunk_of(self.name)
        sides = model.sides(model.chunk_or_default(chunk, self.training))
        request = InputRequest(self.batch_size, sides, self.use, self.config.seed + ranks.rank())
        model = with_example(model, request, is_for_own_step=bool(model.step and self.training))
        assert model.sampler is not None
        if not (self.options.reads_data and self.config.data.source == "script"):  # Its batches are what is timed.
            self.warnings += model.sampler.warnings
        if chunk and not sides:
            self.warn("chunk_size changes nothing, because the example does not take it.")
        if self.config.model.has_real_example:
            self.facts["example_hash"] = model.sampler.digest()
            if not (self.config.optimize.is_eager or model.sampler.can_vary()):
                self.warn(
                    "The example has only the values that this mode was built on, so the check cannot see one that was "
                    "baked in. Give it more items than batch_size, or a function that draws them at random."
                )
        return model

    def convert(self, module: nn.Module) -> None:
        """Gives the weights the experiment's type and layout."""
        if self.verifying:
            self.verifying(module)
        cast_weights(module, self.precision)
        if self.config.optimize.channels_last:
            weights_to_channels_last(module)
        self.facts.update(describe_weights(module))

    # The workload

    def make_workload(self, model: Model) -> Workload:
        """Returns the calls to time, on the device: the model's example, or noise of its input's shape."""
        sides = self.settle_chunk(model)
        if model.sampler:
            inputs = tuple(map(self.place, model.sampler.take_timed()))
        else:
            noise = (model.make_tensor(spec, self.batch_size, sides, self.generator) for spec in model.inputs)
            inputs = tuple(map(self.place, noise))
        call = Call(inputs, form=model.sampler.form if model.sampler else None)
        self._note_sizes(model, call, sides)
        call = self._with_target(model, call, sides)
        materialise_lazy_layers(model.module, call.tensors)
        if self.sample_set:
            self._take_samples(self.sample_set, call.tensors)
        if self.verifying:
            self._check_inputs = CheckInputs(
                self.config, model, call.cloned().tensors, batch_size=self.batch_size, sides=sides, place=self.place
            )
        return Workload([call])

    def place(self, x: Tensor) -> Tensor:
        x = cast_input(x, self.precision).to(self.device.torch_device)
        if self.config.optimize.channels_last:
            return input_to_channels_last(x)
        return x

    def settle_chunk(self, model: Model) -> tuple[int, ...]:
        """Returns the sizes of the input's chunk axes, and records them."""
        chunk = model.chunk_or_default(self.config.chunk_of(self.name), self.training)
        sides = model.sides(chunk)
        if chunk:
            self.facts["chunk_size"] = str(chunk.spelling)
            self.facts["chunk_samples"] = sides[-1] if model.audio else None
        return sides

    def _note_sizes(self, model: Model, call: Call, sides: tuple[int, ...]) -> None:
        """Records the input's shapes, and how much one step gets through."""
        shapes = call.shapes
        self.facts["input_shape"] = shapes[0] if len(shapes) == 1 else shapes
        items = self.batch_size * self.shares
        chunk_axes = sides
        if len(sides) != 2:  # One size stands for each chunk axis.
            chunk_axes = sides * max(spec.shape.count("chunk") for spec in model.inputs)
        self.work_sizes |= {"items": items, "work": items * math.prod(chunk_axes)}
        if sides and model.audio:
            self.work_sizes["audio_s"] = items * sides[-1] / model.audio.sample_rate

    def note_real_input(self, x: Tensor) -> None:
        """Records the shape of a batch from the user's data set, in place of the planned one."""
        planned = self.facts["input_shape"]
        real = list(x.shape)
        if isinstance(planned[0], list) or real == planned:
            return
        growth = math.prod(real) / math.prod(planned)
        self.facts["input_shape"] = real
        self.work_sizes |= {"items": len(x) * self.shares, "work": self.work_sizes["work"] * growth}
        if "audio_s" in self.work_sizes:
            self.work_sizes["audio_s"] *= growth
        self.warn(f"The data's batches have the shape {real}, not the {planned} of batch_size and chunk_size.")

    def passes_target_to(self, model: Model) -> bool:
        """Whether the target is the model's last argument."""
        takes_target = self.config.model.loss == MODELS_OWN_LOSS and (self.training or needs_target(model))
        return takes_target and not model.sampler  # An example holds all that the model takes.

    def _with_target(self, model: Model, call: Call, sides: tuple[int, ...]) -> Call:
        """Returns the call with its target, if there is one that does not depend on the output."""
        passes_target = self.passes_target_to(model)
        target = None
        if model.sampler and model.sampler.rest:
            target = self._target_in(model.sampler)
        elif model.labels and (self.training or passes_target):
            target = model.make_tensor(model.labels, self.batch_size, sides, self.generator)
        elif passes_target:
            target = target_in_advance(model, call.tensors, self.generator)
        if target is None:
            return call
        if not passes_target:
            return replace(call, target=target.to(self.device.torch_device))
        target = cast_input(target, self.precision).to(self.device.torch_device)
        return replace(call, tensors=(*call.tensors, target), target=target)

    def _target_in(self, sampler: InputSampler) -> Tensor | None:
        """Returns the target among the parts of the example that the model does not take."""
        spec = self.config.model
        if self.training and spec.loss != MODELS_OWN_LOSS:
            target = sampler.target
            takes_labels = spec.task_name != "generic" or ":" in str(spec.loss)
            if target is not None and (takes_labels or target.is_floating_point()):
                return target
        if isinstance(sampler.rest, Mapping):
            self.warn(f"The model does not take the example's {', '.join(map(str, sampler.rest))}, which is left out.")
        elif self.training:
            self.warn("The model does not take the example's last part, which is left out.")
        return None

    def _take_samples(self, sample_set: SampleSet, example: Inputs) -> None:
        """Loads the real batches to verify on."""
        if not self.training:
            self._held_out, self.verified_items = self.samples.batches(sample_set, example)
            return
        with suppress(DataError):  # A training set may have other shapes than the step that is verified.
            batches, self.verified_items = self.samples.batches(sample_set, example)
            self._held_out = list(islice(cycle(batches), VERIFIED_CALLS - 1))

    # The programs

    def optimize(self, module: nn.Module, workload: Workload) -> Program:
        """Returns the module's program in the experiment's precision and mode."""
        is_eager = self.config.optimize.is_eager
        inputs = workload.example.tensors
        for_mode = workload if is_eager else workload.cloned()
        pads_as_eager = not (is_eager or self.training) and bool(pad_as_eager(module))

        converted = module
        quantization = None
        if self.config.precision.quantize and not self.mode.applies_precision:
            quantization = QuantizationJob(self.config, self.context)
            converted = quantize_in_torch(quantization, module, for_mode)
        with state_kept(converted) if self.verifying else nullcontext():  # Tracing calls the model.
            program = self.build_program(converted, for_mode)
        program.quantization = quantization

        if self._setup.is_for_export:
            self.program_sources.append(ProgramSource(program, module, converted, workload, pads_as_eager))
        if self.verifying:
            self._example_calls.append((program.forward, inputs))
        elif not (self.mode.applies_precision or self.config.precision.quantize):
            self._prove_precision(converted, program.forward, inputs)
        return program

    def build_program(self, module: nn.Module, workload: Workload) -> Program:
        """Has the mode build one program, and adds the time that this took to `wrap_s`."""
        before_s = self.wrap_s
        with self.building():
            program = build_for_workload(self.mode, module, workload)
        if program.build_s:
            self.wrap_s = before_s + program.build_s
        self.programs.append(program)
        return program

    @contextmanager
    def building(self) -> Iterator[None]:
        """Gives the mode its context, and adds the block's time to `wrap_s`, without what the caches made."""
        context = self.mode.context = self.context
        start = self.device.clock()
        spent_before_s = context.spent_s
        yield
        self.wrap_s += self.device.clock() - start - (context.spent_s - spent_before_s)

    def _prove_precision(self, module: nn.Module, forward: Forward, inputs: Inputs) -> None:
        """Raises Unsupported unless an operator is seen to compute in the experiment's precision."""
        precision = self.config.precision
        inner = module.module if isinstance(module, DistributedDataParallel) else module
        if self.mode.hides_operators or inner is not module:
            forward = with_autocast(inner, precision, self.device_type)
        prove_precision(inner, lambda: forward(*(x.clone() for x in inputs)), precision)

    @cached_property
    def context(self) -> Context:
        """What all of this benchmark's programs are built with."""
        config = self.config
        cache_dir = self._setup.cache_dir
        source_files = self.facts.get("source_files")
        return Context(
            device=self.device,
            job_cache=ArtifactCache(self._setup.exports_dir or cache_dir / "exports", user=str(cache_dir)),
            measurement_cache=ArtifactCache(cache_dir / "artifacts", user=str(cache_dir)),
            code_name=name_for(config.model, source_files, config.snapshot, config.workdir, config.seed),
            output_key=self.samples.model.output_key,
            report=self._setup.report,
            calibration=self._calibration,
            calibration_name=self._calibration_name(),
        )

    def _calibration_name(self) -> str:
        config = self.config
        return name_for(data_name(config), config.pins, config.verify.input, config.sample_sources(self.name))

    def _calibration(self, example: Inputs) -> list[Inputs]:
        batches, _ = self.samples.batches("calibration", example)
        return [tuple(map(self.place, batch)) for batch in batches]

    def _build_notes(self) -> list[BuildNotes]:
        return [*(notes for program in self.programs for notes in program.all_notes()), self.mode.notes]

    def program_columns(self) -> Figures:
        """Returns the columns that describe its programs together."""
        return columns_of(self._build_notes())

    @property
    def unseen_bytes(self) -> int:
        """What the mode and its programs hold outside torch's allocator."""
        return self.mode.unseen_bytes + sum(program.unseen_bytes for program in self.programs)

    # The steps

    @abstractmethod
    def step(self) -> None:
        """Does the work that is timed."""

    @abstractmethod
    def problem(self) -> str | None:
        """Returns why the results so far cannot be right, if they cannot."""

    def sample(self, count: int) -> Samples:
        """Times that many steps, each from an idle device to an idle device."""
        step = self.step  # Looked up once, outside the timed region.
        synchronize = self.device.synchronize
        clock = self.device.clock
        totals: list[float] = []
        seconds = {"step": totals}
        for _ in range(count):
            synchronize()
            start = clock()
            step()
            synchronize()
            totals.append(clock() - start)
            self.guard.restore()
            for stage, value in self.after_step().items():
                seconds.setdefault(stage, []).append(value)
        return seconds

    def sample_briefly(self, count: int) -> list[float]:
        """Times that many of `brief_step`."""
        return self.sample(count)["step"]

    def brief_step(self) -> None:
        """Takes a step that is no sample, such as the first or a watched one."""
        self.step()

    def aim_at_peak(self) -> None:
        """Is told before the first step that the memory is being watched."""

    def after_step(self) -> dict[str, float]:
        """Returns the seconds of the step's stages. It is called after each step, once the device is idle."""
        return {}

    def after_first_step(self) -> None:
        """Adds the facts and warnings that only a step shows."""
        for program in self.programs:
            while program.quantization and program.quantization.after_compiling:
                program.quantization.after_compiling.pop()()
        self.facts |= self.program_columns()
        self.warnings += dict.fromkeys(warning for notes in self._build_notes() for warning in notes.warnings)
        changes = describe_changes(self._switches, read_switches(self.device_type))
        if changes:
            self.warn(f"While it runs, the model sets {changes}. It was measured so, whatever the row's settings say.")

    def full_step(self) -> None:
        """Takes a step on a whole batch."""
        self.step()

    def is_settled(self) -> bool:
        """Whether steps are of the kind to time yet."""
        return True

    def settle(self) -> None:
        """Does what belongs between the warm-up and the timed steps."""

    def begin_epoch(self, number: int) -> int | None:
        """Starts an epoch, and returns its steps if they are known."""
        raise NotImplementedError

    def recent_loss(self) -> float | None:
        """Returns the loss of the last steps, if there is one to show."""
        return None

    def parts_alone(self) -> dict[str, float]:
        """Returns columns from timing the step in other ways. No step may follow it."""
        return {}

    def least_time_of(self, work: Callable[[], object]) -> float:
        """Times the work twice, since its first run may meet new shapes, and returns the shorter time."""
        seconds = []
        for _ in range(2):
            self.device.synchronize()
            start = self.device.clock()
            work()
            self.device.synchronize()
            seconds.append(self.device.clock() - start)
        return min(seconds)

    def time_with_full_queue(self, step_s: float) -> float | None:
        """Returns a step's time in a loop that never waits for the device. None where that is no other figure."""
        if not (self.device.is_asynchronous and self.can_queue) or self.guard.is_needed:
            return None
        count = max(_LEAST_QUEUED, math.ceil(_QUEUED_S / max(step_s, 1e-4)))
        ranks.barrier()
        self.device.synchronize()
        start = self.device.clock()
        for _ in range(count):
            self.step()
        self.device.synchronize()
        return (self.device.clock() - start) / count

    def counters(self) -> dict[str, int]:
        """Returns running totals, by column. What is recorded is their growth during the timed steps."""
        totals = Counter(self.mode.counters())
        for program in self.programs:
            totals.update(program.counters())
        return dict(totals)

    def figures(self) -> Figures:
        """Returns the columns that are known after the last step."""
        return self.mode.figures()

    # Memory

    def given_tensors(self) -> Iterable[object]:
        """Returns the tensors that count as the inputs in a breakdown of the memory."""
        return getattr(self, "inputs", ())

    def memory_figures(self) -> Figures:
        """Returns the columns that go with the peak."""
        return {}

    def release(self) -> None:
        """Frees what the last step left behind and the next would free."""
