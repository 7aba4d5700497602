"""How a supervisor and its workers talk: one JSON object a message. This module imports no torch.

A request is `{"op": NAME, "args": [...], "kwargs": {...}}`, where NAME is a method of `Requests`. The reply is
`{"value": ...}`, or `{"status": ..., "error": ...}` after which the worker exits. Any number of
`{"progress": TEXT}` may come before it.
"""

import json
from multiprocessing.connection import Connection
from typing import Any, Literal, NotRequired, Protocol, TypedDict

from bench_runner.core.columns import Figures
from bench_runner.core.memory_parts import Block, Part
from bench_runner.core.tree import Tree

Message = dict[str, Any]
Samples = dict[str, list[float]]  # the seconds of each step, by stage
SampleSet = Literal["held_out", "few", "any"]
# What a check runs: a few usual inputs, awkward ones after those, one input several times with dropout on,
# or real updates on many batches.
Trial = Literal["usual", "awkward", "dropout", "curves"]
SideName = Literal["export", "reference", "baseline"]  # the three ways to run an export's folder
FindingKind = Literal["output", "labels", "loss", "gradient", "layer", "state", "update", "awkward", "call"]
# For a check of eager fp32 against itself. A type or a layout changes what torch draws, but not what numpy does.
OTHER_TORCH_SEED = 1
OTHER_SEEDS = 2
RUNTIME_NS = "runtime_ns"  # the counter that `runtime_share` comes from
# In place of an exit code, less the MiB that the worker held: it was ended because the host ran short of memory.
HOST_WAS_SHORT = -1000


class ExportSide(TypedDict):
    """What to run of an export's folder, in place of the config's model."""

    folder: str
    side: SideName
    samples: str | None  # a file of samples, in place of the folder's own
    input: str | None  # the user's file of real input, in place of those
    notes: NotRequired[str]  # a file in which the export's side says how it fared through `apply` and in NumPy
    adds_own_samples: NotRequired[bool]  # whether the folder's synthetic samples are run after those of `samples`


class Build(TypedDict):
    """What a worker is to build."""

    config: Tree
    benchmark: str
    device: str
    cache_dir: str  # the measurement's own
    exports_dir: NotRequired[str]  # the job's
    samples: NotRequired[SampleSet]  # To verify on many real samples: those that int8 was not calibrated on, or any.
    trial: NotRequired[Trial]
    export: NotRequired[ExportSide]


class TrainingOrder(TypedDict):
    """A run for `verify.steps`. The first run of a check saves the weights that all start from."""

    steps: int
    most_s: float | None  # after which it ends early
    replica: int  # counted from 1. It seeds the jitter, and any other dropout masks.
    jitter: float  # of the first weights, as a share of each
    redraws: bool  # whether it draws other dropout masks than the baseline
    to_skip: list[tuple[int, int]]  # updates, as `TrainingRun.overflowed` has them
    weights: Literal["all", "fitting", "none"]  # which of the saved ones it takes


class CallShape(TypedDict):
    """One call of a replay."""

    size: int
    shape: list[int]  # of its largest tensor
    kind: int  # the same for calls whose tensors all have the same shapes


class Generated(TypedDict):
    """What one timed call of `generate` made. A benchmark's figures list them under `GENERATED`."""

    call: int
    tokens: int  # of all its items
    steps: int  # the tokens of the longest
    refusal: str | None  # why the model's own code ran it, and not the engine


GENERATED = "generated"


class CallsSummary(TypedDict):
    """What planning knows of the calls that the user's code or a saved file gives."""

    digest: str
    batch_size: int | None  # if they are one batch of a fixed size, which can be cut into requests
    varies: bool  # in size


class WorkSizes(TypedDict):
    """What one step gets through."""

    items: int
    work: float  # in any unit that is proportional to the input's size
    audio_s: NotRequired[float]
    tokens: NotRequired[int]  # that it generates
    round: int  # the steps over which a loader's workers each deliver once
    steps: NotRequired[int | None]  # of a whole pass, if that is known
    calls: NotRequired[list[CallShape]]  # if a step is several calls, which are timed one by one
    brief_call: NotRequired[int]  # the one of those that the first steps make


class Description(TypedDict):
    """What is known of a benchmark once it is built."""

    facts: Figures
    work_sizes: WorkSizes
    warnings: list[str]


class FirstStepReport(Description):
    """A benchmark after its first steps."""

    wrap_s: float  # the time to build its programs, without exporting and quantizing
    first_steps: list[float]  # their seconds
    settling_steps: int


class SampleReply(TypedDict):
    """Some timed steps."""

    seconds: Samples
    counters: dict[str, int]  # how much each grew
    loss: float | None


class TimedBlock(TypedDict):
    """A step or a few short ones, with the kernel's account of waiting for a core."""

    seconds: list[float]
    lost_s: float  # the wait that is known to have lengthened them
    doubt_s: float  # the longest that may have
    crowds_itself: bool  # whether the process had more threads at work than cores


class CoreLoad(TypedDict):
    """What other programs leave of the cores that the job may use."""

    free_cores: float
    busiest_core: int


class TimedTurn(TypedDict):
    """One side's turn in an interleaved measurement."""

    stretches: list[TimedBlock]
    core: int | None  # for the next turn of either side


class TimedStretch(TypedDict):
    """One side's turn where the benchmark reads data."""

    seconds: Samples
    core: int | None  # for the next turn of either side


class CallsReply(TimedTurn):
    """Some calls of a replay, each a block of its own."""

    counters: dict[str, int]  # how much each grew


class Allocations(TypedDict):
    """The allocations of one step."""

    held: dict[Part, int]  # when it began
    blocks: list[Block]  # In a message they are plain lists.
    calls: list[tuple[str, str, int]]  # how often each module called each operator
    python_bytes: NotRequired[int]  # the most that NumPy and Python held for it
    uses_numpy: NotRequired[bool]  # whether the model passed tensors to NumPy, or took them from it
    leaks: NotRequired[bool]  # whether each step leaves more behind


class Peak(TypedDict):
    """The memory of one step, and its time."""

    columns: Figures
    seconds: list[float]
    allocations: NotRequired[Allocations]  # with `save_allocations`


class Extent(TypedDict):
    """The sizes that an experiment comes to with its model."""

    sides: list[int]  # of a chunk, or of a track that is not split. Empty if the model takes none.
    chunk_axes: int
    sample_rate: int | None
    stride: int  # Lengths that differ by a multiple of it are rounded alike.
    threads: int
    model_digest: str  # differs if the model is built otherwise, or from other files
    track_samples: NotRequired[int]
    most_batch: NotRequired[int]  # the chunks of a track that can share a batch, unless batches are filled up


class FinalFigures(TypedDict):
    problem: str | None  # why the results cannot be right
    figures: Figures


class Discrepancy(TypedDict):
    """How one compared thing differs from the reference's."""

    kind: FindingKind
    error: float
    count: int
    obstacle: str | None  # why no error could be taken
    has_nan: NotRequired[bool]  # whether the obstacle is a NaN or an infinity where the reference has a number


Findings = dict[str, Discrepancy]  # by what a message calls the thing compared


class Overlap(TypedDict):
    """The overlap between the weights of a variant and those of its first value."""

    share: float  # of the variant's parameters, that have the name and shape of one of the other's
    is_whole: bool  # whether each has all of the other's
    differing: int  # the tensors among those whose values were not the same


class Randomness(TypedDict):
    """How the two sides compare with dropout on."""

    gradient_error: float | None  # if both sides drew the same numbers
    problem: str | None  # else, how its amount differs


class OutputComparison(TypedDict):
    findings: Findings
    columns: Figures
    has_dropout: NotRequired[bool]  # that was off on either side
    randomness: NotRequired[Randomness]
    overlap: NotRequired[Overlap]


class SampleOrder(TypedDict):
    """How to record a loader's samples."""

    most_batches: int | None  # from the start of each epoch. A data set with indices adds its last ones.
    most_s: float | None  # for the first epoch
    seeds_items: bool  # whether the global generators are seeded for each item of a data set with indices


class PartFingerprint(TypedDict):
    """One tensor, number or text of a sample."""

    name: str
    form: str  # its kind and shape, in words
    digest: str
    norm: NotRequired[float]  # of floats
    sketch: NotRequired[str]  # of floats: a few float32 in base64, whose distances are about those of the tensors


class RecordedSample(TypedDict):
    position: int  # in its epoch
    index: int | None  # in the data set
    parts: list[PartFingerprint]


class RecordedEpoch(TypedDict):
    samples: list[RecordedSample]
    batch_sizes: list[int]
    is_whole: bool  # If not, it has more samples than these.
    length: int | None  # of the whole epoch, if the data set has indices
    workers: int  # the processes that read it, which may be the main one


class Weights(TypedDict):
    facts: Figures  # of the model
    digests: dict[str, tuple[str, int]]  # of each parameter, with its number of values


class LayerSensitivity(TypedDict):
    is_changed: bool  # whether any weight was made up
    layers: dict[str, list[float]]  # each one's effect on the output, and its parameters


class ExportOrder(TypedDict):
    """What to write into an export's folder."""

    folder: str
    side: SideName  # The reference comes first, and writes the samples.
    is_other_model: bool  # The export is of a variant, with another module than the reference's.
    shares_weights: bool  # Then it takes those of the reference's weights that fit.
    samples: str  # the file, outside the folder, for the samples that it is proven on
    keeps_samples: bool  # If not, the folder gets made-up ones.
    generates: NotRequired[bool]  # whether it is an export of `generate`


class SideSummary(TypedDict):
    """What a worker wrote into an export's folder."""

    requirements: dict[str, str | None]  # the release of each package, if it is installed
    facts: Figures
    inputs: list[str]  # each with its shape
    call: str  # the arguments, as code
    preprocessing: str | None  # of a picture, in a sentence
    other_sizes: str  # what becomes of them, in a sentence
    separates: bool


class ImportedModule(TypedDict):
    module: str
    file: str
    twin_root: str | None  # the folder of the checkout in question that has its package too


class TimeSpent(TypedDict):
    """What a module or an operator spends in one step, less what it calls."""

    calls: float
    time_s: float
    allocated_bytes: int


Costs = dict[str, dict[str, TimeSpent]]  # by `module` or `operator`, and then by name


class Accelerators(TypedDict):
    cards: list[Figures]
    reason: str | None  # why there is none


class Requests(Protocol):
    """What a worker serves."""

    def accelerators(self) -> Accelerators:
        """Returns the cards of the first kind of accelerator that has any."""

    def describe(self, device: str) -> Figures:
        """Returns the columns of the device and the machine."""

    def imports(self, module: str) -> None:
        """Fails unless the module imports."""

    def freeze_imports(self, top: str) -> None:
        """Takes the user's modules from the snapshot that is unpacked there."""

    def import_first(self, folders: list[str]) -> None:
        """Has these folders come before any installed package."""

    def keep_writes_within(self, top: str) -> None:
        """Has a write below that folder go to a copy, where a link would lead it elsewhere."""

    def imported_code(self, checkout: str | None) -> list[ImportedModule]:
        """Returns the user's modules so far, and those that should have come from that checkout."""

    def host_ranks(self, count: int) -> int:
        """Opens the meeting place for ranks on several machines, and returns its port."""

    def join(self, rank: int, count: int, neighbours: int, meeting: str | list[str | int], device: str) -> None:
        """Joins the ranks. `neighbours` are those on this machine. `device` takes the place of any later build's."""

    def prepare(self, build: Build, watches_memory: bool = False) -> FirstStepReport:
        """Builds the benchmark and takes its first step, which compiles, and is never a sample.

        With `watches_memory`, the next step must be that of `peak`.
        """

    def described(self) -> Description:
        """Returns what is known of the benchmark that was built."""

    def sample(self, count: int) -> SampleReply:
        """Times that many steps."""

    def turn(self, counts: list[int], core: int | None) -> TimedTurn:
        """Times each of those numbers of steps, with its main thread on that core."""

    def stretch(self, count: int, core: int | None) -> TimedStretch:
        """Drains the loader's queue, and at once times that many steps, with its main thread on that core."""

    def time_calls(self, indices: list[int], core: int | None) -> CallsReply:
        """Times each of those calls of a replay, with its main thread on that core."""

    def mind_load(self, load: CoreLoad) -> None:
        """Before it builds: keeps its threads apart, if they will be short of cores."""

    def settle(self) -> None:
        """Does what belongs between the warm-up and the timed steps."""

    def exchange_gradients(self, enabled: bool) -> bool:
        """Switches the ranks' exchange of gradients on or off for later steps, and returns whether it can."""

    def rest(self) -> None:
        """Waits until its threads have stopped spinning."""

    def begin_epoch(self, number: int) -> int | None:
        """Starts an epoch, and returns its steps if they are known."""

    def finish(self) -> FinalFigures:
        """Returns what is known after the timed steps."""

    def parts_alone(self) -> dict[str, float]:
        """Returns columns from timing the step in other ways. No step follows it."""

    def time_with_full_queue(self, step_s: float) -> float | None:
        """Returns a step's time in a loop that never waits for the device."""

    def peak(self) -> Peak:
        """Returns the memory of one step after the first, when optimizer state exists and autotuning is over.

        That ends the watch, so the steps that follow can be timed.
        """

    def memory(self, build: Build) -> Peak:
        """Returns `peak`, from a process that does nothing else."""

    def extent(self, build: Build) -> Extent:
        """Returns the experiment's sizes. It builds the model, and runs nothing."""

    def host_memory(self) -> Figures:
        """Returns the memory of this process at its peak, and of its loader's workers."""

    def is_crowded(self) -> bool:
        """Whether the device's memory is so short that libraries may have taken slower ways."""

    def watch_growth(self) -> None:
        """Notes what is held now, for `growth`."""

    def growth(self) -> int:
        """Returns the bytes that each step adds for good, or 0. It takes further steps only if some were added."""

    def profile(self, build: Build, steps: int, trace: str) -> Figures:
        """Profiles that many steps, writes their trace, and returns what took the most time."""

    def costs(self, steps: int) -> Costs:
        """Profiles that many steps."""

    def flops(self) -> Figures:
        """Takes one more step, and counts its operations."""

    def save_artifact(self, stem: str) -> str | None:
        """Saves the program and returns its path, if the mode builds a file."""

    def valid_chunks(self, build: Build) -> list[int | str]:
        """Returns chunk sizes near the experiment's own that the model takes, if it does not take that one."""

    def reference(self, build: Build, folder: str, is_rounded: bool = False) -> None:
        """Saves what the model gives into the folder. The first one also saves the weights that the others take.

        `is_rounded` says that the other side computes in less than fp32.
        """

    def check(self, build: Build, folder: str, jitter_share: float = 0.0, seed: int = 0) -> OutputComparison:
        """Compares with the saved reference. `seed` is for the model's random numbers and the jitter."""

    def reference_layers(self, build: Build, folder: str) -> None:
        """Saves a sample of each layer's output, on the inputs of the latest `reference`."""

    def layer_errors(self, build: Build, folder: str) -> list[dict[str, float]]:
        """Returns for each of those inputs how far each layer's output lies from the saved one, in the calls' order."""

    def check_variant(self, build: Build, folder: str, shares_weights: bool) -> OutputComparison:
        """Compares another model than the reference's, which may take those of its weights that fit."""

    def record_samples(self, build: Build, order: SampleOrder) -> list[RecordedEpoch]:
        """Returns the samples of the first two epochs of the `loader` benchmark."""

    def train(self, build: Build, folder: str, order: TrainingOrder) -> dict[str, Any]:
        """Trains on seeded batches, and returns the fields of its `TrainingRun`."""

    def weights(self, build: Build) -> Weights:
        """Returns the digests of the model's weights. It builds the model, and runs nothing."""

    def layer_sensitivity(
        self, build: Build, folder: str, tolerance: float, may_amplify: bool, may_change: bool = True
    ) -> LayerSensitivity:
        """Returns each layer's effect on the output.

        With `may_change`, it replaces the saved weights by those under which the most can be seen.
        """

    def write_export_side(self, build: Build, folder: str, order: ExportOrder) -> SideSummary:
        """Writes one side of an export. `folder` carries the weights from one side to the next."""


def send(connection: Connection, message: Message) -> None:
    connection.send_bytes(json.dumps(message).encode())


def receive(connection: Connection) -> Message:
    """Raises EOFError once the other side is gone."""
    try:
        message: Message = json.loads(connection.recv_bytes())
    except OSError:
        raise EOFError from None
    return message
