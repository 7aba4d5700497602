"""What every benchmark shares: a seeded model and inputs, set to the experiment's precision and mode."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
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
from bench_runner.backends.spec import Usage
from bench_runner.benchmarks.input_guard import InputGuard
from bench_runner.benchmarks.samples import SampleSource
from bench_runner.benchmarks.verification_input import batch_from_file, batch_from_tensors, saved_tensors
from bench_runner.config.config import Config
from bench_runner.config.registry import BENCHMARKS, MODES
from bench_runner.core.columns import Figures
from bench_runner.core.targets import is_saved_file
from bench_runner.devices import ranks
from bench_runner.devices.device import Device
from bench_runner.devices.spec import kind_of
from bench_runner.devices.switches import describe_changes, read_switches
from bench_runner.devices.threads import set_threads
from bench_runner.models.examples.binding import with_example
from bench_runner.models.examples.draws import InputSampler
from bench_runner.models.examples.source import InputRequest, Use
from bench_runner.models.mapped_weights import unmap_weights
from bench_runner.models.model import Dropout, Model, describe_weights, disable_dropout, materialise_lazy_layers
from bench_runner.models.objective import needs_target, target_in_advance
from bench_runner.models.precision import cast_input, cast_weights, prove_precision, with_autocast
from bench_runner.models.sources.build import build_model
from bench_runner.models.spec import MODELS_OWN_LOSS
from bench_runner.models.state import seed_everything, state_kept
from bench_runner.portable.layout import input_to_channels_last, weights_to_channels_last
from bench_runner.portable.padding import pad_as_eager
from bench_runner.protocol import OTHER_TORCH_SEED, Samples, SampleSet, WorkSizes
from bench_runner.status import DataError, Unsupported
from bench_runner.verify.checks.awkward_inputs import awkward_inputs
from bench_runner.verify.checks.dropout_calls import DropoutCalls, ListingDropout
from bench_runner.verify.checks.randomness import DRAWS, summary_of
from bench_runner.verify.checks.recorded_outputs import RecordedOutputs

Preparation = Callable[[nn.Module], None]  # gives a module the weights to verify on, before it is cast
# Calls to verify on. The first is on the input that the mode was built on and is not compared. By the last, every mode
# has its final form.
VERIFIED_CALLS = 4
_QUEUED_S, _LEAST_QUEUED = 0.5, 3


class BringsOwnStep(Unsupported):
    def __init__(self, benchmark: str, model: Model) -> None:
        super().__init__(f"{benchmark} trains with a step of its own, and cannot run {model.step}. Use suite=train.")
        self.model = model


def _chunk_axes(model: Model, sides: tuple[int, ...]) -> tuple[int, ...]:
    return sides if len(sides) == 2 else sides * max(spec.shape.count("chunk") for spec in model.inputs)


@dataclass(frozen=True)
class Setup:
    name: str  # of the benchmark
    config: Config
    device: Device
    verifying: Preparation | None = None
    samples: SampleSet | None = None  # to verify on, in place of a few calls
    cache_dir: Path = Path("cache")  # the measurement's own
    exports_dir: Path | None = None  # the job's
    # For an export: is told of each module that was optimized, what its mode was given, and the example.
    on_program: Callable[["Benchmark", nn.Module, nn.Module, tuple[Tensor, ...]], None] | None = None
    model: Model | None = None  # if it is built already
    keeps_dropout: bool = False  # while verifying
    is_brief: bool = False  # Only its memory is wanted, so a step that repeats its work may end early.
    report: Callable[[str], None] = lambda text: None  # takes a few words on how far a long step is


def build_benchmark(
    name: str, config: Config, device: Device, verifying: Preparation | None = None, **more: Any
) -> "Benchmark":
    benchmark: Benchmark = BENCHMARKS.implementation(name)(Setup(name, config, device, verifying, **more))
    return benchmark


class Benchmark(ABC):
    """Only `step` is timed. A benchmark owns its process, and sets process-wide switches."""

    can_queue: ClassVar[bool] = False  # whether `step` is the same work each time, and returns without waiting
    runs_own_step: ClassVar[bool] = False  # the user's, in training

    def __init__(self, setup: Setup) -> None:
        config, device = setup.config, setup.device
        self.name, self.config, self.device, self.verifying = setup.name, config, device, setup.verifying
        self.options = config.suite[self.name]
        self.training = self.options.is_training
        self.shares = ranks.count() if self.options.shares_batch else 1
        self.batch_size = config.batch_size_of(self.name) // self.shares  # on this rank
        self.generator = torch.Generator().manual_seed(config.seed + ranks.own())
        self._setup, self.sample_set = setup, setup.samples
        self.precision = config.optimize.precision_in_torch(config.precision)
        self._refuse_what_cannot_run()
        self.mode: Mode = MODES.implementation(config.optimize.mode)(config, device.torch_device.type)
        self.facts: Figures = {"world_size": ranks.count()}  # those that are known before any step
        self.workload = WorkSizes(items=1, work=1, round=1)
        self.warnings: list[str] = []
        self.wrap_s = 0.0
        # Whether a guard may raise for an awkward input. An export then runs the original, but not in training.
        self.may_refuse = not (config.optimize.is_eager or self.training)
        self.pads_as_eager = False  # whether the last module that was optimized needed that
        self.guard = InputGuard(())
        self.eager_module: nn.Module | None = None
        self.verified_items: int | None = None
        self._held_out: list[tuple[Tensor, ...]] = []
        self._awkward: tuple[Tensor, ...] | None = None  # the input of the call that is being recorded
        self._dropout, self._generators = Dropout(), list[torch.Generator]()
        self._programs: list[tuple[Callable[..., Any], tuple[Tensor, ...]]] = []  # kept only when verifying
        device.set_up(config.precision, config.cudnn_benchmark)  # Refuses before a large model is built.
        self._switches = read_switches(device.torch_device.type)

    def _refuse_what_cannot_run(self) -> None:
        precision, kind = self.config.precision, kind_of(self.device.torch_device.type)
        if not self.options.runs_model:
            return
        if refusal := self.config.optimize.refusal(Usage(kind, self.training, ranks.count(), precision)):
            raise Unsupported(refusal)
        if precision.quantize and self.training:
            raise Unsupported("int8 is for inference only: rounded weights take no gradients.")

    def warn(self, warning: str) -> None:
        self.warnings.append(warning)

    def reset_switches(self) -> None:
        """Research code often sets PyTorch's switches when it is imported."""
        if changes := describe_changes(self._switches, read_switches(self.device.torch_device.type)):
            self.warn(
                f"The model's code sets {changes}. The experiment's own settings hold: "
                "see threads, precision and cudnn_benchmark."
            )
        self.device.set_up(self.config.precision, self.config.cudnn_benchmark)
        set_threads(self._switches["the number of threads"])

    def after_first_step(self) -> None:
        """Adds the facts that a step shows."""
        while self.mode.after_compiling:
            self.mode.after_compiling.pop()()
        self.facts |= self.mode.facts
        self.warnings += dict.fromkeys(self.mode.warnings)
        if changes := describe_changes(self._switches, read_switches(self.device.torch_device.type)):
            self.warn(f"While it runs, the model sets {changes}. It was measured so, whatever the row's settings say.")

    def load_model(self) -> Model:
        """The model on the device, still with its own weight type."""
        torch.set_grad_enabled(True)
        seed_everything(self.config.seed)
        model = self._setup.model or build_model(self.config.model)
        self.facts.update(model.facts)
        self.warnings += self.facts.pop("warnings", ())
        self.reset_switches()
        if model.step and self.training and self.options.runs_model and not self.runs_own_step:
            raise BringsOwnStep(self.name, replace(model, facts=model.facts | {"warnings": self.warnings}))
        if model.example:
            model = self._with_example(model)
        if torch.get_default_dtype() != torch.float32:
            self.warn(
                f"The model's code sets the default type to {torch.get_default_dtype()}. "
                "Its weights, its inputs and the tensors that it makes have the experiment's precision."
            )
            torch.set_default_dtype(torch.float32)
        torch.set_grad_enabled(self.training)
        model.module.train(self.training)
        if self.verifying and self.training and not (self._setup.on_program or self._setup.keeps_dropout):
            self._dropout = disable_dropout(model.module)
        if self.verifying:
            self._generators = [
                x for one in model.module.modules() for x in vars(one).values() if isinstance(x, torch.Generator)
            ]
        unmap_weights(model.module.to(self.device.torch_device))
        # Only if it is what runs. A frozen trace or an AOT program has its own weights, and these must then be freed.
        self.eager_module = model.module if self.config.optimize.is_eager else None
        self.samples = SampleSource(self.config, self.name, model.without_module(), self.warn)
        return model

    @property
    def use(self) -> Use:
        return "training" if self.training else "inference"

    def _with_example(self, model: Model) -> Model:
        chunk = self.config.chunk_of(self.name)
        sides = model.sides(model.chunk_or_own(chunk, self.training))
        asked = InputRequest(self.batch_size, sides, self.use, self.config.seed + ranks.own())
        model = with_example(model, asked, self.runs_own_step)
        assert model.draws is not None
        self.warnings += model.draws.warnings
        if chunk and not sides:
            self.warn("chunk_size changes nothing, because the example does not take it.")
        if self.config.model.has_real_example:
            self.facts["example_hash"] = model.draws.digest()
            if not (self.config.optimize.is_eager or model.draws.can_vary()):
                self.warn(
                    "The example has only the values that this mode was built on, so the check cannot see one that was "
                    "baked in. Give it more items than batch_size, or a function that draws them at random."
                )
        return model

    def settle_chunk(self, model: Model) -> tuple[int, ...]:
        """The size of the input's chunk axes, which is also recorded."""
        chunk = model.chunk_or_own(self.config.chunk_of(self.name), self.training)
        sides = model.sides(chunk)
        if chunk:
            self.facts["chunk_size"] = str(chunk.spelling)
            self.facts["chunk_samples"] = sides[-1] if model.audio else None
        return sides

    def make_batch(self, model: Model) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """The model's arguments, on the device, and the target if it does not depend on the output."""
        sides = self.settle_chunk(model)
        noise = (model.make_tensor(spec, self.batch_size, sides, self.generator) for spec in model.inputs)
        inputs = tuple(map(self.place, model.draws.take_timed() if model.draws else noise))
        shapes = [list(x.shape) for x in inputs]
        self.facts["input_shape"] = shapes[0] if len(shapes) == 1 else shapes
        items = self.batch_size * self.shares
        self.workload |= {"items": items, "work": items * math.prod(_chunk_axes(model, sides))}
        if sides and model.audio:
            self.workload["audio_s"] = items * sides[-1] / model.audio.sample_rate

        passes_target = self.passes_target_to(model)
        target = None
        if model.draws and model.draws.rest:
            target = self._target_in(model.draws)
        elif model.labels and (self.training or passes_target):
            target = model.make_tensor(model.labels, self.batch_size, sides, self.generator)
        elif passes_target:
            target = target_in_advance(model, inputs, self.generator)
        if target is not None:
            target = (cast_input(target, self.precision) if passes_target else target).to(self.device.torch_device)
            inputs = (*inputs, target) if passes_target else inputs
        materialise_lazy_layers(model.module, inputs)
        if self.sample_set:
            self._take_samples(self.sample_set, inputs)
        if self.verifying:
            self.inputs_of_call = partial(self._inputs_of_call, model, sides, tuple(x.clone() for x in inputs))
        return inputs, target

    def _take_samples(self, sample_set: SampleSet, example: tuple[Tensor, ...]) -> None:
        if not self.training:
            self._held_out, self.verified_items = self.samples.batches(sample_set, example)
            return
        with suppress(DataError):  # A training set may have other shapes than the step that is verified.
            batches, self.verified_items = self.samples.batches(sample_set, example)
            self._held_out = list(islice(cycle(batches), VERIFIED_CALLS - 1))

    def passes_target_to(self, model: Model) -> bool:
        """An example holds all that the model takes."""
        takes_one = self.config.model.loss == MODELS_OWN_LOSS and (self.training or needs_target(model))
        return takes_one and not model.draws

    def _target_in(self, draws: InputSampler) -> Tensor | None:
        """Among the parts of the example that the model does not take."""
        config = self.config.model
        target = draws.target if self.training and config.loss != MODELS_OWN_LOSS else None
        takes_labels = config.task_name != "generic" or ":" in str(config.loss)
        if target is not None and (takes_labels or target.is_floating_point()):
            return target
        if self.training or isinstance(draws.rest, Mapping):
            parts = ", ".join(map(str, draws.rest)) if isinstance(draws.rest, Mapping) else "last part"
            self.warn(f"The model does not take the example's {parts}, which is left out.")
        return None

    def _inputs_of_call(
        self, model: Model, sides: tuple[int, ...], example: tuple[Tensor, ...], call: int
    ) -> tuple[Tensor, ...]:
        """After the first call, not the ones that were traced, so that a branch or value which was baked in shows."""
        if not call or self._awkward:
            return tuple(x.clone() for x in self._awkward or example)
        if self._held_out:
            return tuple(self.place(x).clone() for x in self._held_out[call - 1])
        path = self.config.verify.input
        if path and is_saved_file(path):
            batch = batch_from_tensors(path, saved_tensors(path, [spec.name for spec in model.inputs]), example, call)
            return (*map(self.place, batch), *(x.clone() for x in example[len(batch) :]))
        if model.draws:
            own = model.draws.for_call(call, self.config.input_seed, path)
            if path and not model.draws.source.reads_files:
                own[0] = batch_from_file(path, own[0].shape, model, self.config.data, call / VERIFIED_CALLS)
            return tuple(map(self.place, own))
        generator = torch.Generator().manual_seed(self.config.input_seed + call)
        inputs = [model.make_tensor(spec, self.batch_size, sides, generator) for spec in model.inputs]
        if path:
            inputs[0] = batch_from_file(path, inputs[0].shape, model, self.config.data, call / VERIFIED_CALLS)
        return (*map(self.place, inputs), *(x.clone() for x in example[len(inputs) :]))

    def note_real_input(self, x: Tensor) -> None:
        """A user's data set decides its own shapes, so the row is to have those and not the planned ones."""
        planned, real = self.facts["input_shape"], list(x.shape)
        if isinstance(planned[0], list) or real == planned:
            return
        growth = math.prod(real) / math.prod(planned)
        self.facts["input_shape"] = real
        self.workload |= {"items": len(x) * self.shares, "work": self.workload["work"] * growth}
        if "audio_s" in self.workload:
            self.workload["audio_s"] *= growth
        self.warn(f"The data's batches have the shape {real}, not the {planned} of batch_size and chunk_size.")

    def place(self, x: Tensor) -> Tensor:
        x = cast_input(x, self.precision).to(self.device.torch_device)
        return input_to_channels_last(x) if self.config.optimize.channels_last else x

    def convert(self, module: nn.Module) -> None:
        """Gives the weights the experiment's type and layout."""
        if self.verifying:
            self.verifying(module)
        cast_weights(module, self.precision)
        if self.config.optimize.channels_last:
            weights_to_channels_last(module)
        self.facts.update(describe_weights(module))

    def optimize(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> Callable[..., Any]:
        """The forward pass in the experiment's precision and mode."""
        mode, precision = self.mode, self.config.precision
        context = mode.context = self._context
        example = tuple(x.clone() for x in inputs) if not self.config.optimize.is_eager else inputs
        original = module
        self.pads_as_eager = not (self.config.optimize.is_eager or self.training) and bool(pad_as_eager(module))
        if precision.quantize and not mode.applies_precision:
            module = quantize_in_torch(mode, module, example)
        with state_kept(module) if self.verifying else nullcontext():  # Tracing calls the model.
            start, spent_s = self.device.clock(), context.spent_s
            forward = mode.wrap(module, example)
            self.wrap_s += mode.build_s or self.device.clock() - start - (context.spent_s - spent_s)
        if self._setup.on_program:
            self._setup.on_program(self, original, module, inputs)
        if self.verifying:
            self._programs.append((forward, inputs))
        elif not (mode.applies_precision or precision.quantize):
            alone = module.module if isinstance(module, DistributedDataParallel) else module
            watched = forward
            if mode.hides_operators or alone is not module:
                watched = with_autocast(alone, precision, self.device.torch_device.type)
            prove_precision(alone, lambda: watched(*(x.clone() for x in inputs)), precision)
        return forward

    @cached_property
    def _context(self) -> Context:
        config, cache_dir = self.config, self._setup.cache_dir
        return Context(
            self.device,
            ArtifactCache(self._setup.exports_dir or cache_dir / "exports", str(cache_dir)),
            ArtifactCache(cache_dir / "shelf", str(cache_dir)),
            name_for(config.model, self.facts.get("source_files"), config.snapshot, config.workdir, config.seed),
            self.samples.model.output_key,
            self._calibration,
            name_for(config.data, config.pins, config.verify.input, config.sample_sources(self.name)),
        )

    def _calibration(self, example: tuple[Tensor, ...]) -> list[tuple[Tensor, ...]]:
        return [tuple(map(self.place, batch)) for batch in self.samples.batches("calibration", example)[0]]

    @abstractmethod
    def step(self) -> None: ...

    def sample(self, count: int) -> Samples:
        """Times that many steps, each from an idle device to an idle device."""
        step, synchronize, clock = self.step, self.device.synchronize, self.device.clock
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

    def full_step(self) -> None:
        """A step on a whole batch."""
        self.step()

    def settle(self) -> None:  # noqa: B027
        """Called between the warm-up and the timed steps."""

    def recent_loss(self) -> float | None:
        """Of the last steps, if there is one to show."""
        return None

    def begin_epoch(self, number: int) -> int | None:
        raise NotImplementedError

    def parts_alone(self) -> dict[str, float]:
        """Columns from timing the step in other ways. No step follows it."""
        return {}

    def time_with_full_queue(self, step_s: float) -> float | None:
        """A step's time in a loop that never waits for the device. None where that is no other figure."""
        if not (self.device.is_asynchronous and self.can_queue) or self.guard.is_needed:
            return None
        count = max(_LEAST_QUEUED, math.ceil(_QUEUED_S / max(step_s, 1e-4)))
        ranks.line_up()
        self.device.synchronize()
        start = self.device.clock()
        for _ in range(count):
            self.step()
        self.device.synchronize()
        return (self.device.clock() - start) / count

    def after_step(self) -> dict[str, float]:
        """Called after each step, once the device is idle. Returns the seconds of the step's stages."""
        return {}

    def given_tensors(self) -> Iterable[object]:
        """Those that count as the inputs in a breakdown of the memory."""
        return getattr(self, "inputs", ())

    def memory_figures(self) -> Figures:
        """Columns that go with the peak."""
        return {}

    def release(self) -> None:  # noqa: B027
        """Frees what the last step left behind and the next would free."""

    def is_settled(self) -> bool:
        """False while steps are not yet the kind to time."""
        return True

    def counters(self) -> dict[str, int]:
        """Running totals, by column. What is recorded is their growth during the timed steps."""
        return self.mode.counters()

    def figures(self) -> Figures:
        """Columns that are known after the last step."""
        return self.mode.figures()

    def call_on_example(self) -> list[Any]:
        """When verifying: the output of each program that was optimized."""
        return [forward(*(x.clone() for x in inputs)) for forward, inputs in self._programs]

    def record(self, seed: int) -> RecordedOutputs:
        """When verifying: what consecutive calls give. `seed` is for the random numbers that the model draws."""
        record = RecordedOutputs(is_fp16="fp16" in (self.config.precision.autocast, self.config.precision.weights))
        for call in self.calls_to_verify():
            before = self._seeded(seed, call)
            self.record_call(call, record if call else RecordedOutputs(), partial(self._seeded, seed, call))
            record.draws_random_numbers |= not torch.equal(before, self.device.random_state())
        record.has_dropout = self._dropout.was_on
        return record

    def _seeded(self, seed: int, call: int) -> Any:
        """Seeds a call, and returns the device's random state."""
        own = (self.config.seed + VERIFIED_CALLS * seed + call) % 2**32
        seed_everything((self.config.seed + call) % 2**32 if seed == OTHER_TORCH_SEED else own)
        torch.manual_seed(own)
        return self.device.random_state()

    def awkward_inputs(self, is_rounded: bool) -> dict[str, tuple[Tensor, ...]]:
        return self.awkward_forms_of(self.inputs_of_call(1), is_rounded) if hasattr(self, "inputs_of_call") else {}

    def awkward_forms_of(self, inputs: tuple[Tensor, ...], is_rounded: bool) -> dict[str, tuple[Tensor, ...]]:
        """Half precision has a narrow range, so it gets less large values. Batch statistics need some that vary."""
        if self.training:
            return awkward_inputs(inputs, None)
        return awkward_inputs(inputs, 4.0 if is_rounded else 100.0)

    def record_on(self, inputs: tuple[Tensor, ...], seed: int) -> RecordedOutputs:
        """When verifying: what one further call gives on that input."""
        record, self._awkward = RecordedOutputs(), tuple(map(self.place, inputs))
        try:
            self._seeded(seed, VERIFIED_CALLS)
            self.record_call(VERIFIED_CALLS - 1, record, partial(self._seeded, seed, VERIFIED_CALLS))
        finally:
            self._awkward = None
        return record

    def record_draws(self) -> RecordedOutputs:
        """When verifying with dropout on: what calls on one input give with other seeds."""

        def begin(draw: int, record: RecordedOutputs) -> None:
            """fp16 takes a step again, until its loss scale has settled."""
            self._seeded(0, draw)
            for place, generator in enumerate(self._generators):
                generator.manual_seed(draw * len(self._generators) + place)
            if is_eager:
                record.dropout_calls = listing.found = DropoutCalls()

        def draws() -> Iterator[RecordedOutputs]:
            for draw in range(DRAWS + 1):
                begin(draw, record := RecordedOutputs())
                with listing if is_eager else nullcontext():
                    self.record_call(VERIFIED_CALLS - 1, record, partial(begin, draw, record))
                yield record

        listing, is_eager = ListingDropout(), self.config.optimize.is_eager
        return summary_of(islice(draws(), 1, None))  # The first call may compile.

    def calls_to_verify(self) -> Iterable[int]:
        return range(len(self._held_out) + 1 if self._held_out else VERIFIED_CALLS)

    def record_call(self, call: int, record: RecordedOutputs, reseed: Callable[[], None]) -> None:
        raise NotImplementedError(f"{type(self).__name__} needs record_call, or `verifies = False` in its spec.")

    @abstractmethod
    def problem(self) -> str | None:
        """Why the results so far cannot be right, if they cannot."""
