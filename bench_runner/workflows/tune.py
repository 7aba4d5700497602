"""Finds the largest size that fits, and the setting with the best throughput."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

import psutil

from bench_runner import tree, units
from bench_runner.analysis.tuning import Candidate, Limits, Rival, Tuner, Tuning
from bench_runner.config.baseline import variant_of
from bench_runner.config.config import Config
from bench_runner.config.labels import optimize_label, precision_label
from bench_runner.config.setting import SETTING, Resolved
from bench_runner.config.variants import typed
from bench_runner.errors import UsageError
from bench_runner.launch.growing import growing
from bench_runner.launch.launcher import JobCommand
from bench_runner.launch.listener import Listener
from bench_runner.launch.local import machine
from bench_runner.launch.preflight import check_and_fetch
from bench_runner.plan.compose.composer import Composer
from bench_runner.plan.experiment import Experiment, Plan
from bench_runner.plan.planner import Planner
from bench_runner.plan.signature import signature
from bench_runner.specs.chunk import Chunk
from bench_runner.specs.devices import kind_of
from bench_runner.store.json_files import names_in, read_json, write_json
from bench_runner.store.rows import Row
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from bench_runner.store.task import in_groups, tasks_of
from bench_runner.supervisor.free_gpus import avoiding_busy_gpus
from bench_runner.supervisor.machine import Devices
from bench_runner.system import scheduler
from bench_runner.tree import Tree
from bench_runner.workflows.sweep import Outcome, device_kind_for, new_sweep, submit_as_job

_GPU_SETTINGS = {"precision": "fp32,tf32,amp_fp16,amp_bf16", "optimize": "default,channels_last,compile"}
_CPU_SETTINGS = {"optimize": "default,channels_last"}
_CHUNK_STEPS = {"classification": 32, "segmentation": 32, "separation": 1024, "generic": 1}
_MOST_STEPS = 4096
_ANSWER = "tuning.json"
_OF_THE_BEST = (
    *("signature", "run_id", "batch_size", "chunk_size", *SETTING, "variant"),
    *("throughput", "time_p99_s", "peak_memory_bytes", "speedup", "verdict", "verification"),
)
# A model that fails at every size up to these is not failing for too small an input.
_ENOUGH_BATCH = 64
_ENOUGH_CHUNK = {"classification": 1024, "segmentation": 1024, "separation": 2**17, "generic": 4096}


@dataclass(frozen=True)
class Search:
    """Sizes count in steps."""

    experiments: list[Experiment]  # one for each setting
    key: str
    step: int
    least: int
    most: int
    limits: Limits

    @classmethod
    def plan(
        cls,
        composer: Composer,
        overrides: Sequence[str],
        limits: Limits,
        key: str,
        step: int | None,
        max_size: int | None,
    ) -> "Search":
        plan = _plan(composer, overrides, key, {})
        given = {line.partition("=")[0].partition(".")[0] for line in overrides}
        if not given & {*SETTING, "sweep", "variants"}:
            on_gpu = device_kind_for(plan.config).is_accelerator
            plan = _plan(composer, overrides, key, _GPU_SETTINGS if on_gpu else _CPU_SETTINGS)
        step = step or (1 if key == "batch_size" else _CHUNK_STEPS[plan.config.model.task_name])
        least, most = -(-_typed_size(overrides, key, plan.config) // step), (max_size or _MOST_STEPS * step) // step
        if most < least:
            raise UsageError(f"--max-size is below the smallest {key} to try, {least * step}.")
        return cls(plan.experiments, key, step, least, most, limits)

    @classmethod
    def from_plain(cls, plain: Tree) -> "Search":
        """From `dataclasses.asdict`, as a job gets it."""
        experiments = [Experiment(**experiment) for experiment in plain["experiments"]]
        return cls(experiments, plain["key"], plain["step"], plain["least"], plain["most"], Limits(**plain["limits"]))

    @property
    def config(self) -> Config:
        return self.experiments[0].config

    @property
    def surely_enough(self) -> int:
        return (_ENOUGH_BATCH if self.key == "batch_size" else _ENOUGH_CHUNK[self.config.model.task_name]) // self.step


def tune_here(store: Store, search: Search, command: str, listener: Listener) -> tuple[Sweep, Tuning]:
    check_and_fetch(store, search.experiments)
    with machine(search.experiments) as devices, new_sweep(store, [], search.config.name, command) as sweep:
        return sweep, _tune(store, sweep, search, devices, listener)


def submit_tuning(
    store: Store, search: Search, command: str, listener: Listener, job: Callable[[str, Tree], int]
) -> Outcome:
    """`job` is called on the node, with the sweep's folder and the search."""
    check_and_fetch(store, search.experiments)

    def job_for(sweep: Sweep, prepared: list[Experiment]) -> JobCommand:
        return partial(job, str(sweep.folder), asdict(replace(search, experiments=prepared)))

    return submit_as_job(store, search.experiments, command, listener, job_for)


def tune_in_job(store: Store, sweep: Sweep, search: Search, listener: Listener) -> Tuning:
    with machine(search.experiments, device_kind_for(search.config)) as devices:
        return _tune(store, sweep, search, devices, listener)


def answer_of(sweep: Sweep) -> Tree | None:
    """What the search of this sweep found, once it has ended."""
    if _ANSWER not in names_in(sweep.folder):
        return None
    answer = read_json(sweep.folder / _ANSWER, ("best", "settings", "note"))
    del answer["format"]
    return answer


def _tune(store: Store, sweep: Sweep, search: Search, devices: Devices, listener: Listener) -> Tuning:
    experiments, key, step, limits = search.experiments, search.key, search.step, search.limits
    with (
        avoiding_busy_gpus(devices, [search.config], listener.note) as devices,
        growing(store, sweep, devices, listener) as measure,
    ):
        # A machine that runs out of memory takes other programs with it.
        if not kind_of(devices.resolve(search.config.device)).is_accelerator and not limits.memory_bytes:
            limits = Limits(_free_host_bytes() // 4, limits.latency_s)
            listener.note(f"Without --max-memory, the limit on a CPU is {units.size(limits.memory_bytes or 0)}.")

        def probe(candidate: Candidate, size: int, rival: Rival | None) -> Row:
            plain = tree.copy(experiments[candidate.index].plain) | {key: size * step}
            if rival is None:
                plain["baseline"]["enabled"] = plain["verify"]["enabled"] = False
                plain["timing"]["processes"] = 1
            else:
                plain["baseline"] |= _as_baseline(experiments[rival.candidate.index].plain) | {key: rival.size * step}
            return measure(Experiment(signature(plain), plain))[0]

        names = [_name_of(experiment.config) for experiment in experiments]
        tuning = Tuner(names, probe, limits, search.least, search.most, search.surely_enough).run()
    write_json(sweep.folder / _ANSWER, {"sweep_id": sweep.id, "over": key, **_answer(tuning, step)})
    return tuning


def _name_of(config: Config) -> str:
    (benchmark,) = config.suite
    return f"{config.setting.label(with_keys=False)} {typed(variant_of(config, benchmark))}".strip()


def _answer(tuning: Tuning, step: int) -> Tree:
    def of_setting(candidate: Candidate) -> Tree:
        sizes = {"smallest": candidate.smallest, "largest": candidate.largest, "quickest_at": candidate.best}
        sizes = {name: size and size * step for name, size in sizes.items()}
        return {"setting": candidate.name, "probes": len(candidate.probes), **sizes, "dropped": candidate.dropped}

    best = tuning.winner and {name: tuning.winner[name] for name in _OF_THE_BEST}
    return {"best": best, "settings": list(map(of_setting, tuning.candidates)), "note": tuning.note or None}


def _free_host_bytes() -> int:
    free, of_the_job = psutil.virtual_memory().available, scheduler.own_memory_bytes()
    return min(free, of_the_job or free)


def _plan(composer: Composer, overrides: Sequence[str], key: str, settings: dict[str, str]) -> Plan:
    # Any size will do for planning. Two make sure that the size reaches the model.
    defaults = ["suite=inference", f"{key}=2", *(f"{name}={values}" for name, values in settings.items())]
    plan = Planner(composer, [*defaults, *overrides], multirun=True).plan()
    if key == "chunk_size" and any("changes nothing" in text for text in plan.warnings):
        raise UsageError("model.input has no axis named chunk, so there is no chunk size to tune.")
    options, *others = plan.config.suite.values()
    if others or not options.is_tunable or getattr(options, key):
        raise UsageError(f"tune takes suite=inference or suite=train, with no {key} of its own.")
    if plan.config.world_size > 1:
        raise UsageError("tune finds what fits on one device. Drop world_size, and multiply the batch size by it.")
    if plan.config.dry_run:
        raise UsageError("tune chooses each probe by the last one's result, so it has no dry run.")
    if len(in_groups(tasks_of(plan.experiments))) > 1:
        raise UsageError("tune takes lists only for precision, optimize, cudnn_benchmark and the keys of variants.")
    return plan


def _typed_size(overrides: Sequence[str], key: str, config: Config) -> int:
    """A size that is typed is the smallest to try."""
    if not any(line.startswith(f"{key}=") for line in overrides):
        return 1
    sides = Chunk.parse(getattr(config, key)).sides
    if len(sides) != 1:
        raise UsageError("Give the smallest chunk_size to try as one number: samples, or an image's side.")
    return sides[0]


def _as_baseline(plain: Tree) -> Tree:
    names = {"precision": precision_label(plain), "optimize": optimize_label(plain)}
    resolved = {key: plain[key] for key in Resolved.model_fields}
    return {key: plain[key] for key in SETTING} | names | {"resolved": resolved}
