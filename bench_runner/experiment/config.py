"""The typed config of one experiment. The defaults of its top-level keys are in conf/config.yaml.

Stored configs must keep opening with the same signature, so a hashed key that a later release adds
has to default to None.
"""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from bench_runner.errors import nearest
from bench_runner.experiment.chunk import Chunk
from bench_runner.experiment.data_config import DataConfig
from bench_runner.experiment.labels import READ_DATA
from bench_runner.experiment.launcher_config import Launcher
from bench_runner.experiment.limits import MAX_RANKS, MAX_TIMEOUT_S
from bench_runner.experiment.model_config import ModelConfig
from bench_runner.experiment.section import (
    AutoCount,
    AutoThreads,
    AutoWhole,
    ChunkSize,
    Count,
    Positive,
    Section,
    Text,
    Whole,
    at_most,
)
from bench_runner.experiment.suite_config import Suite
from bench_runner.experiment.tree import Tree


def _device(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ValueError(nearest("cuda" if "gpu" in name.lower() else name, ["auto", "cpu", "cuda", "cuda:N"]))
    return name


class Precision(Section):
    weights: Literal["fp32", "fp16", "bf16"] = "fp32"
    """The type of the weights and the inputs."""
    autocast: Literal["fp16", "bf16"] | None = None
    """The type that `torch.autocast` computes in."""
    tf32: bool | None = None
    """Allows TF32 everywhere or nowhere. Null leaves PyTorch's own settings."""

    @model_validator(mode="after")
    def _autocast_needs_fp32_weights(self) -> Self:
        if self.autocast and self.weights != "fp32":
            raise ValueError("precision.autocast needs precision.weights=fp32")
        return self


class Optimize(Section):
    mode: Literal["eager", "jit", "compile", "aot"] = "eager"
    """How the model is executed."""
    channels_last: bool = False
    """Keeps 4-D weights and inputs in the channels-last layout. It combines with any mode."""
    compile_mode: Literal["reduce-overhead", "max-autotune"] | None = None
    """The mode of `torch.compile`."""

    @model_validator(mode="after")
    def _compile_mode_needs_compile(self) -> Self:
        if self.compile_mode and self.mode != "compile":
            raise ValueError("optimize.compile_mode needs optimize=compile")
        return self


class Setting(Section):
    precision: Precision
    optimize: Optimize


class Baseline(Section):
    enabled: bool = True
    """False measures no speed-ups."""
    precision: Text = "fp32"
    """The precision that speed-ups are measured against."""
    optimize: Text = "default"
    """Its optimize mode."""
    cudnn_benchmark: bool = False
    """Whether it has cuDNN's autotuning on."""
    batch_size: Count | None = None
    """Its batch size, if not the experiment's. The speed-up is then in throughput."""
    chunk_size: ChunkSize | None = None
    """Likewise its chunk size."""
    resolved: Setting | None = None


class Verify(Section):
    enabled: bool = True
    """False checks no outputs, so that no setting can be recommended."""
    tolerance: Positive | None = None
    """The relative error that is allowed. Default: [by precision](verification.md#what-is-compared)."""
    input: Text | None = None
    """An audio or image file to verify on. Default: noise."""


class Timing(Section):
    warmup: AutoWhole
    """Untimed steps in each process. `auto` goes on until times settle. The first step is never timed."""
    iterations: AutoCount
    """Timed steps in each process."""
    processes: AutoCount
    """Fresh processes to measure in, and pairs of them for a speed-up. One gives no interval."""
    budget_s: Positive
    """Seconds of timed steps after which `auto` stops sampling a benchmark. A speed-up gets as long again."""
    target: Annotated[Positive, Field(lt=1)]
    """The interval's half-width, as a share of the time, at which `auto` stops sampling."""


class Config(Section):
    model: ModelConfig
    precision: Precision
    optimize: Optimize
    suite: Suite
    data: DataConfig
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

    device: Annotated[Text, AfterValidator(_device)]
    """`auto` (a GPU if there is one, else the CPU), `cpu`, `cuda` or `cuda:N`."""
    timing: Timing
    baseline: Baseline = Baseline()
    verify: Verify = Verify()
    profile: bool = False
    """Adds an untimed pass that saves a trace, finds the top operators and modules, and counts FLOPs."""
    save_artifact: bool = False
    """Keeps what `jit` or `aot` built beside the run's record, and names it in the `artifact` column."""
    timeout_s: Annotated[Positive, at_most(MAX_TIMEOUT_S, ". For no time limit, set timeout_s=null")] | None
    """Seconds that one benchmark of one experiment may take, compiling included. Null: no limit."""
    launcher: Launcher
    name: Text | None
    """A name for the sweep, which commands take in place of its id."""
    output_dir: Text
    """The store."""
    dry_run: bool
    """Lists the experiments and saves their signatures, but runs nothing."""
    fail_fast: bool
    """Stops at the first failure. The rest are `cancelled`."""
    strict: bool
    """Counts every status but `ok` as a failure."""
    workdir: Text | None = None
    """The folder that relative paths start from and that workers run in. Default: the current one."""
    snapshot: Annotated[str, Field(pattern="^[0-9a-f]{12}$")] | None = None  # the code to run, if not today's
    pins: dict[str, str] = {}

    def tree(self) -> Tree:
        return self.model_dump(mode="json")

    def batch_size_of(self, benchmark: str) -> int:
        return self.suite.benchmarks[benchmark].batch_size or self.batch_size

    @property
    def reads_data(self) -> bool:
        return any(name in READ_DATA for name in self.suite.benchmarks)

    def ranks_of(self, benchmark: str) -> int:
        return self.world_size if self.suite.benchmarks[benchmark].uses_ranks else 1

    def chunk_of(self, benchmark: str) -> Chunk | None:
        options = self.suite.benchmarks[benchmark]
        if (size := options.chunk_size or self.chunk_size) is None:
            return None
        chunk = Chunk.parse(size)
        if options.aspect and len(chunk.sides) == 1:
            return Chunk(sides=(chunk.sides[0], chunk.sides[0] * options.aspect))
        return chunk

    def threads_of(self, benchmark: str) -> int | None:
        return self.suite.benchmarks[benchmark].threads or (None if self.threads == "auto" else self.threads)

    def device_of(self, benchmark: str) -> str:
        return "cpu" if self.suite.benchmarks[benchmark].cpu_only else self.device

    @property
    def libraries(self) -> tuple[str, ...]:
        """The optional modules that this experiment needs."""
        readers = ["soundfile"] if self.suite.track and self.suite.track.file else []
        if self.verify.input:
            is_audio = self.model.task_name == "separation" or getattr(self.model, "sample_rate", None)
            readers.append("soundfile" if is_audio else "PIL")
        if self.reads_data:
            readers += self.data.needs
        if self.suite.pipeline and self.suite.pipeline.diffq is not None:
            readers.append("diffq")
        return (*self.model.libraries, *readers)
