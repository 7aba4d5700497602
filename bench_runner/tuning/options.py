"""What a `tune` command asks for."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields

from bench_runner.benchmarks.spec import TrackSpec
from bench_runner.config.chunk import Chunk
from bench_runner.config.compose.composer import Composer
from bench_runner.config.config import Config
from bench_runner.config.experiment import Experiment, Plan
from bench_runner.config.planning.data_checks import UNUSED_DATA
from bench_runner.config.planning.planner import Planner
from bench_runner.config.setting import SETTING
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.exporting.export import ExportOptions
from bench_runner.exporting.record import EXPORTABLE
from bench_runner.run.sweep import device_kind_for
from bench_runner.store.task import in_groups, tasks_of
from bench_runner.tuning import defaults
from bench_runner.tuning.limits import Limits

_CHUNK_STEPS = {"classification": 32, "segmentation": 32, "separation": 1024, "tokens": 1, "generic": 1}
_MOST_STEPS = 4096
FUSED = "suite.train.fused"
# A model that fails at every size up to these is not failing for too small an input.
_ENOUGH_BATCH = 64
_ENOUGH_CHUNK = {"classification": 1024, "segmentation": 1024, "separation": 2**17, "tokens": 4096, "generic": 4096}


@dataclass(frozen=True)
class TuneOptions:
    """The command's options."""

    limits: Limits = field(default_factory=Limits)
    over: str = "batch_size"
    step: int | None = None
    max_size: int | None = None
    max_error: float | None = None
    min_snr_db: float | None = None
    min_agreement: float | None = None
    budget_s: float | None = None
    out: str | None = None
    untrained: bool = False
    keep_samples: bool = False

    @property
    def quality(self) -> list[str]:
        """As overrides."""
        limits = {"tolerance": self.max_error, "min_snr_db": self.min_snr_db, "min_agreement": self.min_agreement}
        return [f"verify.{name}={float(value)!r}" for name, value in limits.items() if value]

    def as_options(self) -> list[str]:
        memory, latency_s = self.limits.memory_bytes, self.limits.latency_s
        options = {
            "max-memory": memory and f"{memory:.0f}B",
            "max-latency": latency_s and f"{latency_s:.9f}s",
            "over": self.over,
            "step": self.step,
            "max-size": self.max_size,
            "max-error": self.max_error,
            "min-snr": self.min_snr_db and f"{self.min_snr_db:g}dB",
            "min-agreement": self.min_agreement and f"{100 * self.min_agreement:g}%",
            "budget": self.budget_s and f"{self.budget_s:.3f}s",
            "out": self.out,
        }
        flags = {"--untrained": self.untrained, "--keep-samples": self.keep_samples}
        return [*(f"--{name}={value}" for name, value in options.items() if value), *filter(flags.get, flags)]


@dataclass(frozen=True)
class Search:
    """Sizes count in steps. Queued jobs hold it as `dataclasses.asdict` gives it, so new fields need defaults."""

    experiments: list[Experiment]  # one for each setting
    key: str
    step: int
    least: int
    most: int
    limits: Limits
    budget_s: float | None = None
    out: str | None = None
    finds_largest: bool = True
    is_listed: bool = True  # whether the user chose the settings
    tweaks: list[str] = field(default_factory=list)  # the keys that may be changed on top of a setting
    hints: list[str] = field(default_factory=list)
    may_mix: bool = False  # accumulation and checkpointing, to make its smallest batch fit
    has_own: bool = True  # False if the user's own setting is left out, since it is predicted not to fit
    untrained: bool = False  # whether such weights may be exported
    keep_samples: bool = False

    @classmethod
    def plan(cls, composer: Composer, overrides: Sequence[str], wishes: TuneOptions) -> "Search":
        key, overrides = wishes.over, [*overrides, *wishes.quality]
        plan = _plan(composer, overrides, key)
        config, experiments, hints = plan.config, plan.experiments, list[str]()
        typed = {line.partition("=")[0].lstrip("+") for line in overrides}
        is_listed = bool({name.partition(".")[0] for name in typed} & {*SETTING, "sweep"})
        if not is_listed:
            kind = device_kind_for(config)
            grid = _plan(composer, [*defaults.as_lists(kind), *overrides], key)
            experiments, hints = defaults.chosen(grid.experiments, kind)
        (benchmark, options), *_ = config.suite.items()
        hints += [text for text in plan.warnings if text != UNUSED_DATA or not config.has_samples(benchmark)]
        if wishes.out and benchmark not in EXPORTABLE:
            raise UsageError(f"suite={benchmark} has no export. Drop --out.")

        is_track, is_for_use = isinstance(options, TrackSpec), wishes.budget_s or wishes.out or wishes.quality
        step = wishes.step or (1 if key == "batch_size" else _CHUNK_STEPS[config.model.task_name])
        least, most = -(-_typed_size(typed, key, config) // step), (wishes.max_size or _MOST_STEPS * step) // step
        if most < least:
            raise UsageError(f"--max-size is below the smallest {key} to try, {least * step}.")
        is_batch = options.is_training and key == "batch_size"
        has_mix = any(one.config.has_step_settings for one in experiments)
        if is_batch and (is_for_use or has_mix or key in typed) and not wishes.max_size:
            most = least  # Another batch would train another model.
        tweaks = [] if typed & {"threads", f"suite.{benchmark}.threads", "sweep"} else ["threads"]
        tweaks += ["suite.track.shifts", "suite.track.overlap", "chunk_size"] * is_track
        tweaks += [FUSED] * (is_batch and most == least and FUSED not in typed)
        tweaks = [name for name in tweaks if name not in (config.variants or ())]
        finds_largest = not (is_track or wishes.budget_s or (is_for_use and key == "batch_size"))
        is_limited = bool(wishes.limits.memory_bytes or config.memory_limit) or most == least
        may_mix = is_batch and benchmark == "train" and key in typed and is_limited and not has_mix
        more = (wishes.budget_s, wishes.out, finds_largest, is_listed, tweaks, hints, may_mix)
        return cls(
            experiments,
            key,
            step,
            least,
            most,
            wishes.limits,
            *more,
            untrained=wishes.untrained,
            keep_samples=wishes.keep_samples,
        )

    @classmethod
    def from_plain(cls, plain: Tree) -> "Search":
        known = {one.name: plain[one.name] for one in fields(cls) if one.name in plain}
        experiments = [Experiment(**experiment) for experiment in plain["experiments"]]
        known.update(experiments=experiments, limits=Limits(**plain["limits"]))
        return cls(**known)

    @property
    def export_options(self) -> ExportOptions:
        return ExportOptions(self.untrained, self.keep_samples)

    @property
    def config(self) -> Config:
        return self.experiments[0].config

    @property
    def benchmark(self) -> str:
        return self.experiments[0].benchmarks[0]

    @property
    def surely_enough(self) -> int:
        return (_ENOUGH_BATCH if self.key == "batch_size" else _ENOUGH_CHUNK[self.config.model.task_name]) // self.step


def _plan(composer: Composer, overrides: Sequence[str], key: str) -> Plan:
    # Any size will do for planning. Two make sure that the size reaches the model.
    plan = Planner(composer, ["suite=inference", f"{key}=2", *overrides], multirun=True).plan()
    if key == "chunk_size" and any("changes nothing" in text for text in plan.warnings if text != UNUSED_DATA):
        raise UsageError("model.input has no axis named chunk, so there is no chunk size to tune.")
    options, *others = plan.config.suite.values()
    if others or not options.is_tunable or getattr(options, key):
        raise UsageError(
            f"tune takes suite=inference or suite=train or suite=track or suite=generate, with no {key} of its own."
        )
    if isinstance(options, TrackSpec) and key == "chunk_size":
        raise UsageError("With suite=track, tune tries other chunks by itself, and measures their loss. Drop --over.")
    if plan.config.world_size > 1:
        raise UsageError("tune finds what fits on one device. Drop world_size, and multiply the batch size by it.")
    if plan.config.dry_run:
        raise UsageError("tune chooses each probe by the last one's result, so it has no dry run.")
    if len(in_groups(tasks_of(plan.experiments))) > 1:
        raise UsageError("tune takes lists only for precision, optimize, cudnn_benchmark, step settings and variants.")
    return plan


def _typed_size(typed: set[str], key: str, config: Config) -> int:
    """A size that is typed is the smallest to try."""
    if key not in typed:
        return 1
    sides = Chunk.parse(getattr(config, key)).sides
    if len(sides) != 1:
        raise UsageError("Give the smallest chunk_size to try as one number: samples, or an image's side.")
    return sides[0]
