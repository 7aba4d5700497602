"""Plans a search: from the overrides and the options to the settings and the sizes that it may try."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench_runner.benchmarks.spec import STEP_SETTINGS, TrackSpec
from bench_runner.config.chunk import Chunk
from bench_runner.config.compose.composer import Composer
from bench_runner.config.config import EXAMPLE, Config
from bench_runner.config.experiment import Experiment, Plan
from bench_runner.config.planning.data_checks import UNUSED_DATA
from bench_runner.config.planning.generation import NO_REAL_PROMPTS
from bench_runner.config.planning.planner import Planner
from bench_runner.config.planning.real_calls import varies_in_size
from bench_runner.config.planning.sizes import UNUSED_CHUNK
from bench_runner.config.variants import step_settings
from bench_runner.core import units
from bench_runner.core.errors import UsageError
from bench_runner.core.limits import MAX_PROMPTS
from bench_runner.exporting.record import EXPORTABLE
from bench_runner.run.sweep import device_kind_for
from bench_runner.store.task import in_groups, tasks_of
from bench_runner.tuning.candidates import SETTING_TWEAKS
from bench_runner.tuning.limits import Limits
from bench_runner.tuning.options import TuneOptions
from bench_runner.tuning.settings import DefaultSettings, lists_settings
from bench_runner.tuning.sizing import SizeRange

FUSED = "suite.train.fused"
_TRACK_TWEAKS = ("suite.track.shifts", "suite.track.overlap", "chunk_size")
_CHUNK_STEPS = {"classification": 32, "segmentation": 32, "separation": 1024, "tokens": 1, "generic": 1}
_MOST_STEPS = 4096
_LARGER_BATCHES = (4, 16)
# A model that fails at every size up to these is not failing for too small an input.
_ENOUGH_BATCH = 64
_ENOUGH_CHUNK = {"classification": 1024, "segmentation": 1024, "separation": 2**17, "tokens": 4096, "generic": 4096}


@dataclass(frozen=True, kw_only=True)
class SearchPlan:
    """All that a search needs to know before its first probe.

    A sweep's folder keeps the plan as JSON, so that the search can be resumed. A new field therefore needs a default.
    """

    experiments: list[Experiment]  # one for each setting, the user's own first
    key: str  # the size that is searched: batch_size or chunk_size. A replay searches none.
    step: int
    least: int  # in steps
    most: int
    limits: Limits
    budget_s: float | None = None
    out: str | None = None
    finds_largest: bool = True  # False raises a size only while the throughput rises.
    is_listed: bool = True  # whether the user chose all of the settings
    tweaks: list[str] = field(default_factory=list)  # the keys that may be changed on top of a setting
    hints: list[str] = field(default_factory=list)
    plans_memory: bool = False  # whether step settings may be added, to make the smallest batch fit
    fixed_step_settings: list[str] = field(default_factory=list)  # those that a memory plan must leave alone
    has_users_setting: bool = True  # False if it is left out, since it cannot run
    untrained: bool = False  # whether such weights may be exported
    keep_samples: bool = False
    larger_batches: list[int] = field(default_factory=list)  # to try the answer at, in free decoding
    extends_claim: bool = False  # whether the export may be timed for longer than `timing` says

    @property
    def config(self) -> Config:
        """The config of the first setting."""
        return self.experiments[0].config

    @property
    def benchmark(self) -> str:
        return self.experiments[0].benchmarks[0]

    @property
    def grace_s(self) -> float:
        """How far the first confirmation may overrun the budget.

        Without it, a slow `generate` is exported in the user's own setting, which takes longer and gains nothing.
        """
        if self.out and self.budget_s and self.benchmark == "generate":
            return self.budget_s / 2
        return 0.0

    @property
    def summary(self) -> str:
        """What is about to be searched, in a line."""
        settings = units.counted(len(self.experiments), "setting")
        if not self.is_replay:
            return f"Searching {settings} with suite={self.benchmark}."
        if self.benchmark == "generate":
            return f"Searching {settings} with suite=generate: your own input, decoded to the model's own stop."
        return (
            f"Searching {settings} with suite=replay: your own calls, each at its own size. "
            "To search one shape and its batch size instead, add suite=inference."
        )

    @property
    def is_replay(self) -> bool:
        return self.config.suite[self.benchmark].replays_calls

    @property
    def sizes(self) -> SizeRange:
        enough = _ENOUGH_BATCH if self.key == "batch_size" else _ENOUGH_CHUNK[self.config.model.task_name]
        return SizeRange(
            least=self.least,
            most=self.most,
            key=self.key,
            step=self.step,
            surely_enough=enough // self.step,
            finds_largest=self.finds_largest,
            is_searched=not self.is_replay,
        )


def plan_search(composer: Composer, overrides: Sequence[str], options: TuneOptions) -> SearchPlan:
    """Returns the plan of a `tune` command. Raises UsageError for a request that cannot be searched.

    Several values of a setting's key list the settings. One value fixes its key, and leaves the others to be searched.
    """
    overrides = [*overrides, *options.quality_overrides]
    typed_keys = {line.partition("=")[0].lstrip("+") for line in overrides}
    overrides = [*_suite_overrides(composer, overrides, typed_keys, options), *overrides]
    planner = Planner(composer, overrides, multirun=True)
    requested = _checked(planner.plan(), options)
    named_keys = typed_keys | planner.preset_keys
    plan = _plan_as_listed(requested, typed_keys, named_keys, options)
    if lists_settings(requested.experiments):
        return plan

    defaults = DefaultSettings(requested.config, named_keys, device_kind_for(requested.config))
    if not defaults.overrides:
        return plan
    grid = Planner(composer, [*defaults.overrides, *overrides], multirun=True).plan()
    experiments, hints = defaults.choose(_checked(grid, options).experiments)
    return replace(
        plan,
        experiments=experiments,
        is_listed=False,
        hints=hints + plan.hints,
        has_users_setting=experiments[0].config.setting == requested.config.setting,
    )


def _suite_overrides(
    composer: Composer, overrides: Sequence[str], typed_keys: set[str], options: TuneOptions
) -> list[str]:
    """Returns the overrides that go before the user's: `replay` for real input of many sizes, and else `inference`."""
    replay = ["suite=replay"]
    # Any size will do for planning. Two make sure that the size reaches the model.
    inference = ["suite=inference", f"{options.size_key}=2"]
    typed_suites = [line.partition("=")[2].strip("[]") for line in overrides if line.lstrip("+").startswith("suite=")]
    if typed_suites[-1:] == ["generate"] or (options.max_wer and not typed_suites):
        return _generation_overrides(composer, overrides, options)
    if typed_suites:
        return replay if typed_suites[-1] == "replay" else inference
    if any(key.startswith("suite.replay.") for key in typed_keys):
        return replay

    planner = Planner(composer, [*inference, *overrides], multirun=True)
    named_sections = {key.partition(".")[0] for key in typed_keys | planner.preset_keys}
    if options.asks_for_sizes or named_sections & {"suite", "chunk_size"}:
        return inference
    typed_inputs = [line.partition("=")[2] for line in overrides if line.lstrip("+").startswith("verify.input=")]
    if typed_inputs and Path(typed_inputs[-1].strip("'\"")).expanduser().is_dir():  # which only a replay reads
        return replay
    config = planner.plan().config
    _, source = config.sample_sources("inference")
    has_declared_shape = config.chunk_size or (source == "data" and not config.model.makes_own_input)
    if not has_declared_shape and varies_in_size(config):
        return replay
    return inference


def _generation_overrides(composer: Composer, overrides: Sequence[str], options: TuneOptions) -> list[str]:
    """Real input keeps its sizes. Otherwise one is searched, as in inference."""
    generate = ["suite=generate"]
    if Planner(composer, [*generate, *overrides], multirun=True).plan().config.suite["generate"].replays_calls:
        return generate
    return [*generate, f"{options.size_key}=2"]


def _checked(plan: Plan, options: TuneOptions) -> Plan:
    """Returns the plan, or raises UsageError if `tune` cannot search its experiments."""
    key = options.size_key
    if key == "chunk_size" and UNUSED_CHUNK in plan.warnings:
        raise UsageError("model.input has no axis named chunk, so there is no chunk size to tune.")
    (benchmark, spec), *other_benchmarks = plan.config.suite.items()
    is_replay = spec.replays_calls
    if other_benchmarks or not spec.is_tunable or (getattr(spec, key) and not is_replay):
        raise UsageError(
            "tune takes suite=inference or suite=replay or suite=train or suite=track or suite=generate, "
            f"with no {key} of its own."
        )
    if is_replay and spec.generates and (key != "batch_size" or options.step):
        raise UsageError("Real prompts keep their own lengths. Drop --over and --step.")
    if is_replay and options.asks_for_sizes and not spec.generates:
        raise UsageError("A replay's calls keep their own sizes. Drop --over, --step and --max-size, or suite=replay.")
    if isinstance(spec, TrackSpec) and key == "chunk_size":
        raise UsageError("With suite=track, tune tries other chunks by itself, and measures their loss. Drop --over.")
    if plan.config.world_size > 1:
        raise UsageError("tune finds what fits on one device. Drop world_size, and multiply the batch size by it.")
    if plan.config.dry_run:
        raise UsageError("tune chooses each probe by the last one's result, so it has no dry run.")
    if len(in_groups(tasks_of(plan.experiments))) > 1:
        raise UsageError("tune takes lists only for precision, optimize, cudnn_benchmark, step settings and variants.")
    if options.out and spec.generates and not is_replay:
        raise UsageError(f"An export of generate {NO_REAL_PROMPTS}")
    if options.out and benchmark not in EXPORTABLE:
        raise UsageError(f"suite={benchmark} has no export. Drop --out.")
    return plan


def _plan_as_listed(requested: Plan, typed_keys: set[str], named_keys: set[str], options: TuneOptions) -> SearchPlan:
    """Returns the plan of a search among the requested experiments alone. `named_keys` include a preset's."""
    config = requested.config
    ((benchmark, spec),) = config.suite.items()
    key = options.size_key
    is_track = isinstance(spec, TrackSpec)
    is_replay = spec.replays_calls
    is_training_batch = spec.is_training and key == "batch_size"

    step = least = most = 1
    if not is_replay:
        step, least, most = _size_steps(config, typed_keys, options)
    has_step_settings = any(experiment.config.has_step_settings for experiment in requested.experiments)
    if is_training_batch and (options.is_for_use or has_step_settings or key in typed_keys) and not options.max_size:
        most = least  # Another batch would train another model.

    tweaks: list[str] = []
    if not typed_keys & {"threads", f"suite.{benchmark}.threads", "sweep"}:
        tweaks.append("threads")
    if is_track:
        tweaks += _TRACK_TWEAKS
    if benchmark == "replay" and not (config.optimize.by_length or config.optimize.routes):
        tweaks += [name for name in SETTING_TWEAKS if name not in named_keys]
    if is_training_batch and most == least and FUSED not in named_keys:
        tweaks.append(FUSED)

    has_memory_to_meet = bool(options.limits.memory_bytes or config.memory_limit) or most == least
    has_typed_batch = is_training_batch and benchmark == "train" and key in typed_keys
    plans_memory = has_typed_batch and has_memory_to_meet and not _lists_step_settings(requested.experiments)
    fixed_step_settings = []
    if plans_memory:
        fixed_step_settings = _fixed_step_settings(requested.experiments[0], named_keys)
    return SearchPlan(
        experiments=requested.experiments,
        key=key,
        step=step,
        least=least,
        most=most,
        limits=options.limits,
        budget_s=options.budget_s,
        out=options.out,
        finds_largest=not (is_track or is_replay or options.budget_s or (options.is_for_use and key == "batch_size")),
        tweaks=[name for name in tweaks if name not in (config.variants or ())],
        hints=[text for text in requested.warnings if text != UNUSED_DATA or not config.has_samples(benchmark)],
        plans_memory=plans_memory,
        fixed_step_settings=fixed_step_settings,
        untrained=options.untrained,
        keep_samples=options.keep_samples,
        larger_batches=_larger_batches(config, named_keys, options),
        extends_claim=is_replay and not any(name.startswith("timing.") for name in named_keys),
    )


def _larger_batches(config: Config, named_keys: set[str], options: TuneOptions) -> list[int]:
    """Returns the batch sizes to try in free decoding, unless the user or their code has chosen one."""
    ((benchmark, spec),) = config.suite.items()
    is_chosen = "batch_size" in named_keys or config.batch_size_of(benchmark) > 1 or spec.batch_size
    if not (spec.generates and spec.replays_calls) or is_chosen or config.sample_sources(benchmark)[1] == EXAMPLE:
        return []
    most = min(options.max_size or _LARGER_BATCHES[-1], MAX_PROMPTS)
    return [size for size in (*(size for size in _LARGER_BATCHES if size < most), most) if size > 1]


def _size_steps(config: Config, typed_keys: set[str], options: TuneOptions) -> tuple[int, int, int]:
    """Returns the step between sizes, and the smallest and the largest size as numbers of steps."""
    key = options.size_key
    step = options.step or 1
    if key == "chunk_size" and not options.step:
        step = _CHUNK_STEPS[config.model.task_name]
    smallest = 1
    if key in typed_keys:
        sides = Chunk.parse(getattr(config, key)).sides
        if len(sides) != 1:
            raise UsageError("Give the smallest chunk_size to try as one number: samples, or an image's side.")
        smallest = sides[0]
    least = (smallest + step - 1) // step
    most = (options.max_size or _MOST_STEPS * step) // step
    if most < least:
        raise UsageError(f"--max-size is below the smallest {key} to try, {least * step}.")
    return step, least, most


def _lists_step_settings(experiments: Sequence[Experiment]) -> bool:
    first = step_settings(experiments[0].plain)
    return any(step_settings(experiment.plain) != first for experiment in experiments)


def _fixed_step_settings(experiment: Experiment, named_keys: set[str]) -> list[str]:
    """Returns the names of the step settings that are on, or that the user has switched off by name."""
    fixed_keys = named_keys | set(step_settings(experiment.plain))
    return [name for name in STEP_SETTINGS if f"suite.train.{name}" in fixed_keys]
