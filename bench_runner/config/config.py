"""The typed config of one experiment. The defaults of its top-level keys are in conf/config.yaml.

Stored configs must keep opening with the same signature, so a hashed key that a later release adds
has to default to None.
"""

import mimetypes
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue

from bench_runner.benchmarks.spec import STEP_SETTINGS, TrainSpec
from bench_runner.config.choices import ChosenData, ChosenLauncher, ChosenMode, ChosenModel, Suite, other_runtimes
from bench_runner.config.chunk import Chunk
from bench_runner.config.folder_sample import FOLDER_PIN
from bench_runner.config.precision import Precision
from bench_runner.config.registry import BENCHMARKS
from bench_runner.config.roles import Role
from bench_runner.config.section import (
    AutoCount,
    AutoThreads,
    AutoWhole,
    Bytes,
    ChunkSize,
    Count,
    Positive,
    Section,
    Text,
    Whole,
    at_most,
)
from bench_runner.config.setting import SETTING, Baseline, Setting
from bench_runner.core import tree
from bench_runner.core.limits import MAX_RANKS, MAX_TIMEOUT_S, MAX_VERIFIED_STEPS
from bench_runner.core.targets import is_saved_file
from bench_runner.core.tree import Tree
from bench_runner.devices.spec import DeviceId
from bench_runner.protocol import SampleSet

# Two of the sources of samples. The others are the keys that name real input.
NOISE = "noise"
EXAMPLE = "model.example"

PROBE_TIMING = {"warmup": 0, "iterations": 1, "processes": 1}
_SCREENING_SEED_OFFSET = 1000


def _check_device(name: str) -> str:
    if name != "auto":
        DeviceId.parse(name)
    return name


class Verify(Section):
    """The `verify` section: how outputs are checked against the reference's."""

    enabled: bool = True
    """False checks no outputs, so that no setting can be recommended."""
    tolerance: Annotated[Positive | None, Role.SHAPES_INT8] = None
    """The relative error that is allowed. Default: [by precision](../guides/speedups.md#the-check)."""
    input: Annotated[Text | None, Role.PATH | Role.SHAPES_INT8] = None
    """An audio, image or text file, or saved tensors, to verify on and to calibrate int8 on. Default:
    `model.example`, or noise. [`replay`](../guides/replay.md) and [`generate`](../guides/generation.md) also time it,
    and take a folder too."""
    min_agreement: Annotated[Annotated[Positive, Field(le=1)] | None, Role.SHAPES_INT8] = None
    """The share of labels, nearest neighbours or boxes that must agree, such as 0.99. int8 has
    [defaults](../guides/runtimes.md)."""
    min_snr_db: Annotated[Positive | None, Role.SHAPES_INT8] = None
    """The least signal-to-noise ratio, of each stem too. int8's default, for separation: 30."""
    min_cosine: Annotated[Annotated[Positive, Field(le=1)] | None, Role.SHAPES_INT8] = None
    """The least mean cosine similarity of the items. int8's default, for other tasks: 0.99."""
    max_wer: Annotated[Annotated[Positive, Field(le=1)] | None, Role.SHAPES_INT8] = None
    """For `generate`: the word error that is allowed against the original's texts, such as 0.02. Default: the texts
    must be the same."""
    steps: Annotated[Count, at_most(MAX_VERIFIED_STEPS, ". A few hundred steps show most faults")] | None = None
    """In training, the steps over which the [loss curve](../methods/verification.md#the-loss-curve) must hold.
    Default: none, and in `tune` as many as its budget allows."""
    stage: Literal["screen", "confirm"] | None = None
    """`tune` sets it. `screen` is one comparison, on the first half of the real input. `confirm` is the whole check,
    on the second half."""

    @property
    def has_task_limits(self) -> bool:
        return bool(self.min_agreement or self.min_snr_db or self.min_cosine or self.max_wer)


class Timing(Section):
    """The `timing` section: how many steps are timed, and in how many processes."""

    warmup: AutoWhole
    """Untimed steps in each process. `auto` goes on until times settle. The first step is never timed."""
    iterations: AutoCount
    """Timed steps in each process."""
    processes: AutoCount
    """Fresh processes to measure in, and pairs of them for a speed-up. One gives no interval."""
    budget_s: Positive
    """Seconds of timed steps after which `auto` stops sampling a benchmark. A speed-up may take as long again."""
    target: Annotated[Positive, Field(lt=1)]
    """The interval's half-width, as a share of the time, at which `auto` stops sampling, or adding pairs."""


class HelperKey(Section):
    """A key of the user's own, from which interpolations took values."""

    value: JsonValue
    used_by: list[str]


class Config(Section):
    """The whole config of one experiment."""

    model: ChosenModel
    precision: Precision
    optimize: ChosenMode
    suite: Suite
    data: ChosenData
    batch_size: Count
    """Items in a step, on all ranks together."""
    world_size: Annotated[Count, Field(le=MAX_RANKS)] = 1
    """The ranks that run `train`, `pipeline` and `validate`, each on a GPU of its own, or all on the CPU."""
    chunk_size: ChunkSize | None
    """Audio: samples (`131584`) or seconds (`7.8s`). Images: `224` or `512x1024`. Null: the model's own."""
    cudnn_benchmark: bool
    """Lets cuDNN time its algorithms and pick the fastest. It does nothing on a CPU."""
    threads: AutoThreads
    """PyTorch's CPU threads. `auto` is PyTorch's own choice, within the cores that the job may use."""
    seed: Annotated[Whole, Field(ge=0, lt=2**32)]
    """Seeds the weights and the inputs."""

    device: Annotated[Annotated[Text, AfterValidator(_check_device)], Role.UNHASHED]
    """`auto` (a GPU if there is one, else the CPU), `cpu`, `cuda` or `cuda:N`."""
    memory_limit: Annotated[Bytes | None, Role.UNHASHED] = None
    """The memory that a run may use on its device, such as `12GiB`. Beyond it the row is `oom`. Default: what is
    [free](../methods/memory.md#how-limits-are-enforced)."""
    timing: Annotated[Timing, Role.EFFORT]
    baseline: Annotated[Baseline, Role.UNHASHED] = Baseline()
    variants: Annotated[list[Text] | None, Role.EFFORT] = None
    """Swept keys that give the same result by another way. They are paired with, and verified against, their first
    values."""
    verify: Annotated[Verify, Role.EFFORT] = Verify()
    profile: Annotated[bool, Role.EFFORT] = False
    """Adds an untimed pass that saves a trace, finds the top operators and modules, and counts FLOPs."""
    save_artifact: Annotated[bool, Role.EFFORT] = False
    """Keeps the program of `jit`, `aot` or a runtime beside the run's record, and names it in `artifact`."""
    save_allocations: Annotated[bool, Role.EFFORT] = False
    """Keeps a step's allocations beside the run's record, for predictions. `fit` and `tune` set it."""
    timeout_s: Annotated[
        Annotated[Positive, at_most(MAX_TIMEOUT_S, ". For no time limit, set timeout_s=null")] | None, Role.EFFORT
    ]
    """Seconds that one benchmark of one experiment may take, compiling included. Null: no limit."""
    launcher: Annotated[ChosenLauncher, Role.UNHASHED]
    name: Annotated[Text | None, Role.SWEEP_WIDE | Role.TEXT]
    """A name for the sweep, which commands take in place of its id."""
    output_dir: Annotated[Text, Role.SWEEP_WIDE | Role.PATH]
    """The store."""
    dry_run: Annotated[bool, Role.SWEEP_WIDE]
    """Lists the experiments and saves their signatures, but runs nothing."""
    fail_fast: Annotated[bool, Role.SWEEP_WIDE]
    """Stops at the first failure. The rest are `cancelled`."""
    strict: Annotated[bool, Role.SWEEP_WIDE]
    """Counts every status but `ok` as a failure."""
    workdir: Annotated[Text | None, Role.UNHASHED | Role.PATH] = None
    """The folder that relative paths start from and that workers run in. Default: the current one."""
    # The code to run, if not today's.
    snapshot: Annotated[Annotated[str, Field(pattern="^[0-9a-f]{12}$")] | None, Role.UNHASHED | Role.FILLED_IN] = None
    swept: Annotated[list[str] | None, Role.UNHASHED | Role.FILLED_IN] = None  # the keys that get columns
    helper_keys: Annotated[dict[str, HelperKey] | None, Role.UNHASHED | Role.FILLED_IN] = None
    data_stamp: Annotated[Text | None, Role.UNHASHED | Role.FILLED_IN] = None  # of the contents of `data.path`
    pins: Annotated[dict[str, str], Role.UNHASHED | Role.FILLED_IN] = {}

    def plain(self) -> Tree:
        """Returns the config as it is stored and hashed. A built-in benchmark that does not run is null there."""
        plain = self.model_dump(mode="json")
        return plain | {"suite": dict.fromkeys(BENCHMARKS.builtin) | plain["suite"]}

    @property
    def setting(self) -> Setting:
        return Setting(**{key: getattr(self, key) for key in SETTING})

    @property
    def has_step_settings(self) -> bool:
        """Whether a training benchmark has one of `STEP_SETTINGS` on."""
        trainings = (options for options in self.suite.values() if isinstance(options, TrainSpec))
        return any(getattr(options, name) for options in trainings for name in STEP_SETTINGS)

    @property
    def may_be_variant(self) -> bool:
        return bool(self.baseline.sections) or self.has_step_settings

    @property
    def is_memory_probe(self) -> bool:
        """Whether the experiment only records its allocations, and takes no more steps than that needs."""
        return self.save_allocations and all(getattr(self.timing, key) == value for key, value in PROBE_TIMING.items())

    def with_setting(self, setting: Setting) -> Self:
        return self.model_copy(update=dict(setting))

    def with_options(self, benchmark: str, **changes: Any) -> Self:
        """Returns the config with changes to one benchmark's options. A value of None changes nothing."""
        changes = {name: value for name, value in changes.items() if value is not None}
        if not changes:
            return self
        options = self.suite[benchmark].model_copy(update=changes)
        update: dict[str, Any] = {"suite": self.suite | {benchmark: options}}
        sections = tree.copy(self.baseline.sections)
        if sections and "suite" in sections:
            sections["suite"][benchmark].update(changes)  # so that a variant and its first value stay alike in them
            update["baseline"] = self.baseline.model_copy(update={"sections": sections})
        return self.model_copy(update=update)

    def is_lossy(self, benchmark: str) -> bool:
        """Returns whether a benchmark is judged by its task's measures on many samples, and not by rounding errors."""
        return (bool(self.precision.quantize) or self.verify.has_task_limits) and self._is_inference(benchmark)

    def has_samples(self, benchmark: str) -> bool:
        """Returns whether a benchmark of inference has real input to be verified on."""
        return self._is_inference(benchmark) and self._verification_source(benchmark) != NOISE

    def sample_set(self, benchmark: str) -> SampleSet | None:
        """Returns the samples that a benchmark and its reference are compared on, or None for just a few calls."""
        if self.verify.stage and self.has_samples(benchmark):
            if self.verify.stage == "screen" and not self.is_lossy(benchmark):
                return "few"
            return "held_out"
        if self.is_lossy(benchmark):
            if self.precision.quantize:
                return "held_out"
            return "any"
        options = self.suite[benchmark]
        if not (options.verifies and (options.replays_calls or self._verification_source(benchmark) == "data")):
            return None
        if self._is_inference(benchmark) and self.precision.computes_in != "fp32":
            return "any"
        return "few"

    def _is_inference(self, benchmark: str) -> bool:
        options = self.suite[benchmark]
        return options.runs_model and not options.is_training

    def verifies_steps(self, benchmark: str) -> bool:
        """Returns whether `verify.steps` applies to a benchmark."""
        return self.verify.enabled and bool(self.verify.steps) and isinstance(self.suite[benchmark], TrainSpec)

    @property
    def input_seed(self) -> int:
        """The seed of the inputs that outputs are checked on. A confirming run must not meet those that chose it."""
        if self.verify.stage == "screen":
            return self.seed + _SCREENING_SEED_OFFSET
        return self.seed

    def sample_sources(self, benchmark: str) -> tuple[str, str]:
        """Returns what int8 is calibrated on, and what a lossy setting is verified on. Each is a key, or `noise`."""
        sources = []
        if self.data.is_real:
            sources.append("data")
        if self.verify.input:
            sources.append("verify.input")
        elif self.suite[benchmark].has_real_input:
            sources.append(f"suite.{benchmark}.file")
        if sources:
            return sources[0], sources[-1]
        if self.model.has_real_example:
            return EXAMPLE, EXAMPLE
        return NOISE, NOISE

    def _verification_source(self, benchmark: str) -> str:
        _, source = self.sample_sources(benchmark)
        return source

    @property
    def verifies_on_a_picture(self) -> bool:
        """Whether `verify.input` is to be read as an image."""
        path = self.verify.input
        if not path or is_saved_file(path) or self.pins.get("verify.input", "").startswith(FOLDER_PIN):
            return False
        if self.model.makes_own_input:
            media_type, _ = mimetypes.guess_type(path)
            return media_type is not None and media_type.startswith("image/")
        return not self._takes_audio

    @property
    def _takes_audio(self) -> bool:
        return self.model.task_name == "separation" or bool(getattr(self.model, "sample_rate", None))

    def batch_size_of(self, benchmark: str) -> int:
        return self.suite[benchmark].batch_size or self.batch_size

    @property
    def reads_data(self) -> bool:
        """Whether a benchmark runs on `data`."""
        return any(options.reads_data for options in self.suite.values())

    @property
    def uses_data(self) -> bool:
        """Whether a benchmark runs on `data`, or calibrates or verifies on samples."""
        return self.reads_data or any(self.sample_set(benchmark) for benchmark in self.suite)

    def ranks_of(self, benchmark: str) -> int:
        return self.world_size if self.suite[benchmark].uses_ranks else 1

    def chunk_of(self, benchmark: str) -> Chunk | None:
        """Returns a benchmark's chunk size, with its `aspect` applied to a lone side."""
        options = self.suite[benchmark]
        size = options.chunk_size or self.chunk_size
        if size is None:
            return None
        chunk = Chunk.parse(size)
        if options.aspect and len(chunk.sides) == 1:
            height = chunk.sides[0]
            return Chunk(sides=(height, height * options.aspect))
        return chunk

    def threads_of(self, benchmark: str) -> int | None:
        """Returns a benchmark's CPU threads, or None for PyTorch's choice."""
        threads = self.suite[benchmark].threads or self.threads
        if threads == "auto":
            return None
        return threads

    def device_of(self, benchmark: str) -> str:
        return "cpu" if self.suite[benchmark].cpu_only else self.device

    @property
    def libraries(self) -> dict[str, str]:
        """The optional modules that this experiment needs, each with what needs it."""
        modules = [module for options in self.suite.values() for module in options.libraries]
        if self.uses_data:
            modules += self.data.libraries
        for mode in (self.optimize, *other_runtimes(self.optimize)):
            modules += mode.libraries_for(self.precision)
        baseline = self.baseline.resolved
        if self.baseline.enabled and baseline:
            modules += baseline.optimize.libraries_for(baseline.precision)
        if self.verify.input and not (self.model.makes_own_input or is_saved_file(self.verify.input)):
            modules.append("soundfile" if self._takes_audio else "PIL")
        needed_by = dict.fromkeys(modules, "This experiment")
        return needed_by | dict.fromkeys(self.model.libraries, f"model={self.model.label}")
