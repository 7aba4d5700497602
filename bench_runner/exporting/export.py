"""Writes a measured experiment as a folder that runs without bench-runner, and proves it from there."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from bench_runner.config.baseline import at_batch, original_of, reference_of, variant_of, without_step_settings
from bench_runner.config.compose.composer import Composer
from bench_runner.config.config import NOISE, Config
from bench_runner.config.experiment import Experiment
from bench_runner.config.planning.planner import Planner
from bench_runner.config.setting import REFERENCE, Setting
from bench_runner.config.variants import as_typed, step_settings
from bench_runner.core.atomic import new_folder, refuse_unusable
from bench_runner.core.columns import Figures
from bench_runner.core.errors import BenchError, UsageError
from bench_runner.core.privacy import without_paths
from bench_runner.core.row import Row, value_of
from bench_runner.devices.spec import has_tf32, kind_of
from bench_runner.exporting import layout
from bench_runner.exporting.decoding import refuse_fixed_decoding, settle_beams
from bench_runner.exporting.effort import Effort
from bench_runner.exporting.finishing import finish
from bench_runner.exporting.observations import APPLY, NUMPY, Observations
from bench_runner.exporting.preparation import with_preparation
from bench_runner.exporting.proof import ExportProof
from bench_runner.exporting.ranges import read_ranges, splits_by_length
from bench_runner.exporting.record import EXPORTABLE, ExportRecord
from bench_runner.exporting.rules import refuse_unproven, refuse_weights, shared_config, shared_figures
from bench_runner.models.sources.script.spec import ScriptModel
from bench_runner.protocol import ExportOrder, Requests, SideName, SideSummary
from bench_runner.run.interrupts import signals_interrupt
from bench_runner.run.listener import Listener
from bench_runner.run.local import machine
from bench_runner.run.machine import Devices
from bench_runner.run.preflight import check_and_fetch
from bench_runner.run.workers.factory import RunContext, WorkerFactory
from bench_runner.run.workers.process import Deadline, WorkerFailed
from bench_runner.status import Status
from bench_runner.store.comparisons import ComparisonLog
from bench_runner.store.record import now
from bench_runner.store.rows import REMOVED_FILE_WARNINGS, signature_rows, sweep_rows
from bench_runner.store.settings import is_untrained, ran_on
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from bench_runner.verify.basis import shares_weights
from bench_runner.verify.trained_weights import examine_weights

# The columns that come from building the export, and only otherwise from the row.
_BUILD_COLUMNS = ("model", "weights", "threads", "runtime_version", "provider", "compute_type", "float_layers")
_REPLAY_COLUMNS = ("calls", "padding_share", "proven_shapes", "fast_call_share")
_GENERATION_COLUMNS = ("decoding", "new_tokens")


@dataclass(frozen=True)
class ExportOptions:
    """What the user may choose about an export."""

    may_be_untrained: bool = False
    keeps_samples: bool = False  # The folder holds the real samples that it was proven on.
    effort: Effort | None = None  # None is that of conf/.


def row_to_export(store: Store, reference: str | None, benchmark: str | None) -> Row:
    """Returns the latest run of a signature. Raises unless its status is ok."""
    if reference is None:
        raise UsageError("Name the signature to export. `bench-runner show` lists those of your latest sweep.")
    named = store.find(reference)
    rows = sweep_rows(store, named) if isinstance(named, Sweep) else signature_rows(store, named)
    signatures = {row["signature"] for row in rows}
    if len(signatures) > 1:
        raise UsageError(f"{reference} is a sweep of {len(signatures)} experiments. Name one by its signature.")
    latest = {row["benchmark"]: row for row in rows if row["run_id"] and not row["imported_from"]}
    if not latest and any(row["imported_from"] for row in rows):
        raise UsageError(f"{reference} was imported, and has not run here. Reproduce it first.")
    names = [name for name in EXPORTABLE if name in latest and benchmark in (None, name)]
    if not names:
        wanted = benchmark or "track, generate, replay, inference or train"
        raise UsageError(
            f"{reference} has no {wanted} result. Measure it first, with suite={benchmark or 'inference'}."
        )
    row = latest[names[0]]
    if row["status"] != Status.OK:
        raise BenchError(f"{row['signature']} is not exported, since its status is {row['status']}: {row['error']}")
    return row


def export_row(
    store: Store,
    row: Row,
    out: Path,
    options: ExportOptions,
    listener: Listener,
    page: Callable[[ExportRecord], str],
    devices: Devices | None = None,
) -> ExportRecord:
    """Writes the row's program into the folder `out`, and returns its claim. A failure leaves no folder.

    `page` gives the text of README.md. `devices` are those that measured the row, whose workers find its graph
    exported already.
    """
    out = out.expanduser().absolute()
    refuse_unusable(out)
    experiment = _experiment_of(row, options.effort or Effort.from_overrides((), "export"))
    refuse_fixed_decoding(experiment.config, row["benchmark"])
    refuse_unproven(row, experiment.config)
    check_and_fetch(store, [experiment])
    log = ComparisonLog.start(store).path
    with signals_interrupt(), new_folder(out) as folder, ExitStack() as held:
        devices = devices or held.enter_context(machine([experiment]))
        device = _card_of(row, devices)
        held.enter_context(devices.reserved([device], listener.note))
        context = RunContext(
            devices.pool, device, log, Deadline(experiment.config.timeout_s), report=listener.benchmark_advanced
        )
        job = _ExportJob(
            row=row,
            config=_config_to_prove(row, experiment.config),
            options=options,
            folder=folder,
            context=context,
            machine=devices.describe(device),
        )
        try:
            weights = job.checked_weights(listener)
            label = f"Writing {job.config.setting.label()} {as_typed(step_settings(experiment.plain))}"
            listener.note(f"{label.strip()}.")
            listener.began("writing the export")
            record = job.run(weights, listener)
        except WorkerFailed as failure:
            raise BenchError(f"Nothing was exported. {failure} The log is {log}.") from None
        record.save(folder)
        (folder / "README.md").write_text(page(record), encoding="utf-8")
    return record


def check_weights(config: Config, benchmark: str, context: RunContext, options: ExportOptions) -> Figures:
    """Returns what is known of the model's weights, and raises if they are not fit to ship.

    An exported training step runs on the user's own weights, so any will do.
    """
    if config.suite[benchmark].is_training:
        return {"weights": None}
    with WorkerFactory(config.model_copy(update={"world_size": 1}), benchmark, context) as factory:
        weights = examine_weights(factory)
    refuse_weights(weights, options.may_be_untrained)
    return weights


@dataclass(frozen=True)
class _ExportJob:
    """One export, once it has a device and an empty folder."""

    row: Row
    config: Config
    options: ExportOptions
    folder: Path
    context: RunContext
    machine: Figures  # the device's and the host's columns

    @property
    def benchmark(self) -> str:
        return self.row["benchmark"]

    @property
    def _generates(self) -> bool:
        return self.config.suite[self.benchmark].generates

    @property
    def input_kind(self) -> str:
        """What the export is proven on. It names no file, since the export is shared."""
        config = self.config
        _, source = config.sample_sources(self.benchmark)
        if source == "data" and config.sample_set(self.benchmark):
            return "real data"
        if config.verify.input or config.suite[self.benchmark].has_real_input:
            return "a real file"
        if isinstance(config.model, ScriptModel) and not config.model.example:
            return "the script's calls"
        if config.model.has_real_example:
            return "the model's example"
        return NOISE

    @property
    def hides_samples(self) -> bool:
        """Whether the folder gets synthetic samples in place of the user's."""
        return self.input_kind != NOISE and not self.options.keeps_samples

    def run(self, weights: Figures, listener: Listener) -> ExportRecord:
        """Writes the folder, verifies and times it from there, and returns the claim."""
        is_variant = bool(variant_of(self.config, self.benchmark))
        with (
            tempfile.TemporaryDirectory(dir=self.context.pool.scratch_dir) as scratch,
            ExportProof(
                self.config, self.benchmark, self.folder, self.context, is_variant, has_tf32(self.machine)
            ) as proof,
        ):
            samples = Path(scratch, "samples.pt")
            reference, exported = self._write_sides(samples)
            listener.began("storing each weight once")
            finish(self.folder, reference["requirements"] | exported["requirements"])
            listener.note("Verifying it from the folder.")
            listener.began("verifying the export")
            proof.use(samples)
            proven = proof.verify(adds_own_samples=self.hides_samples and proof.may_differ)
            if proven.problem:
                raise BenchError(f"Nothing was exported, since the folder's model is a mismatch. {proven.problem}")
            if not proven.observations.takes_input and self._generates:
                reasons = ". ".join(proven.columns["fallback_reasons"])
                raise BenchError(f"Nothing was exported, since each call went to the model's own code. {reasons}.")
            settle_beams(self.folder, proven.observations.generation, self.config, self._preparation_s_of_a_call())
            listener.note("Timing it against the original.")
            listener.began("timing the export")
            speed = proof.time()
        observations = proven.observations
        speed = with_preparation(speed, self._preparation_share(speed, observations))
        return ExportRecord(
            signature=self.row["signature"],
            benchmark=self.benchmark,
            config=shared_config(self.config, self.benchmark, self.context.device),
            exported_at=now(),
            measured=shared_figures(self.machine | self._facts(reference, exported, weights) | proven.columns | speed),
            inputs=exported["inputs"],
            other_sizes=_ranges_text(self.folder) or exported["other_sizes"],
            separates=exported["separates"],
            warnings=without_paths(list(self._warnings(exported, speed["verdict"], weights, observations))),
            call=without_paths(exported["call"]),
            preprocessing=exported["preprocessing"],
            has_made_up_samples=self.hides_samples,
            made_up_error=proven.synthetic_error,
            reads_files=True,
            applies=APPLY in observations.errors or self._generates,
            has_numpy_form=NUMPY in observations.errors,
            library=observations.library,
            overhead_of=observations.overhead_of,
            generation=observations.generation,
        )

    def checked_weights(self, listener: Listener) -> Figures:
        """Like `check_weights`. The row says all that is needed, unless the user's code makes the weights."""
        if self.row["weights"] == "factory" or self.config.suite[self.benchmark].is_training:
            listener.began("examining the weights")
            return check_weights(self.config, self.benchmark, self.context, self.options)
        weights = {name: value_of(self.row, name) for name in ("weights", "weight_set", "other_weight_sets")}
        refuse_weights(weights, self.options.may_be_untrained)
        return weights

    def _preparation_share(self, speed: Figures, observations: Observations) -> float:
        """Returns the time around the model over the original model's, from one measurement if it can."""
        if observations.overhead_of:
            return float(observations.overhead / speed["speedup"])
        preparation_s = self.row["preparation_s"] or 0.0
        return float(preparation_s / (self.row["baseline_time_s"] or speed["baseline_time_s"]))

    def _preparation_s_of_a_call(self) -> float:
        return float((self.row["preparation_s"] or 0.0) / (self.row["calls"] or 1))

    def _write_sides(self, samples: Path) -> tuple[SideSummary, SideSummary]:
        """Has a worker write each side into the folder. Returns the summaries of the reference and of the export."""
        benchmark = self.benchmark
        sample_set = self.config.sample_set(benchmark)
        configs = self._configs_by_side()
        summaries: dict[SideName, SideSummary] = {}
        with tempfile.TemporaryDirectory(dir=self.context.pool.scratch_dir) as weights_folder:
            for side, config in configs.items():
                order = ExportOrder(
                    folder=str(self.folder),
                    side=side,
                    is_other_model=configs["reference"].model != self.config.model,
                    shares_weights=shares_weights(configs["export"], benchmark, self.row["weights"]),
                    samples=str(samples),
                    keeps_samples=not self.hides_samples,
                    generates=self._generates,
                )
                with (
                    WorkerFactory(config, benchmark, self.context) as factory,
                    factory.worker(f"writing the {side}") as worker,
                ):
                    build = factory.build.copy()
                    if sample_set:
                        build["samples"] = sample_set
                    summaries[side] = worker.call(Requests.write_export_side, build, weights_folder, order)
        return summaries["reference"], summaries["export"]

    def _configs_by_side(self) -> dict[SideName, Config]:
        """Returns what each side is built from, in the order of writing. Each runs on one rank."""
        benchmark = self.benchmark
        batch_size = self.config.batch_size_of(benchmark) // self.config.ranks_of(benchmark)
        config = self.config.model_copy(update={"world_size": 1}).with_options(benchmark, batch_size=batch_size)
        if config.suite[benchmark].is_training:  # The user brings the model, so a variant is no part of the export.
            reference = without_step_settings(config).with_setting(REFERENCE)
        else:
            reference = reference_of(config)
        precision = config.precision
        if precision.quantize:  # The layers that the measurement found, with no second search.
            float_layers = list(dict.fromkeys(self.row["float_layers"] or ()))
            precision = precision.model_copy(update={"float_layers": float_layers})
        configs: dict[SideName, Config] = {
            "reference": reference,
            "export": config.model_copy(update={"precision": precision}),
        }
        if benchmark == "track":
            configs["baseline"] = original_of(config).with_setting(Setting())
        return configs

    def _facts(self, reference: SideSummary, exported: SideSummary, weights: Figures) -> Figures:
        """Returns the claim's columns that are not measured from the folder."""
        row = self.row
        facts = {name: exported["facts"].get(name, value_of(row, name)) for name in _BUILD_COLUMNS}
        if self.config.suite[self.benchmark].replays_calls:
            facts |= {name: exported["facts"].get(name) for name in _REPLAY_COLUMNS}
        if self._generates:
            facts |= {name: exported["facts"].get(name) for name in _GENERATION_COLUMNS}
            facts["batch_size"] = self.config.batch_size_of(self.benchmark)
        facts |= {
            "verified_items": reference["facts"].get("verified_items"),
            "track_s": reference["facts"].get("track_s"),
            "peak_memory_bytes": row["peak_memory_bytes"],
            "variant": variant_of(self.config, self.benchmark) or None,
            "model": getattr(self.config.model, "name", None) or row["model"],
            "input": self.input_kind,
        }
        if row["own_step"]:
            facts["own_step"] = row["own_step"].rpartition(":")[2]  # without its file
        if is_untrained(weights):
            facts["weights"] = "untrained"
        return facts

    def _warnings(
        self, exported: SideSummary, verdict: str, weights: Figures, observations: Observations
    ) -> Iterator[str]:
        row = self.row
        if verdict == "slower":
            reason = ""
            if self.config.has_step_settings:
                reason = " It is there to save memory."
            yield f"It is slower than the original.{reason}"
        for way, obstacle in observations.obstacles.items():
            yield f"It does not run through {way}, so use load(). {obstacle}"
        smaller = _smaller_batch(row)
        if smaller:
            yield f"The plain step does not fit at batch_size={row['batch_size']}, so this was proven at {smaller}."
        if is_untrained(weights):
            yield "Its weights are untrained, or some are. For a model to use, measure with model.checkpoint."
        if exported["facts"]["source_files"] != row["source_files"]:
            yield "The model's code has changed since its run. The export has today's code, and was checked on that."
        for line in (row["warnings"] or "").splitlines():
            if line not in REMOVED_FILE_WARNINGS.values():
                yield f"When it was measured: {line}"


def _experiment_of(row: Row, effort: Effort) -> Experiment:
    """Returns the row's experiment for this machine, with that effort. Raises if its files have changed since."""
    plain = row["config"] | effort.as_sections()
    plain |= {"snapshot": None, "launcher": {"kind": "local"}, "device": kind_of(row["device"]).name}
    if plain["verify"].get("stage"):  # Also a point that `tune` only screened is proven on the unused input.
        plain["verify"] = plain["verify"] | {"stage": "confirm"}
    # Planning reads the checkpoint and the data again, and their digests are part of the signature.
    (experiment,) = Planner(Composer(), [], multirun=False).derive([plain]).experiments
    if experiment.signature != row["signature"]:
        raise UsageError(f"The files of {row['signature']} have changed since it was measured. Measure it again.")
    return experiment


def _config_to_prove(row: Row, config: Config) -> Config:
    """Returns the config with no memory limit, and at a batch size where the plain step fits too."""
    config = config.model_copy(update={"memory_limit": None})
    options = config.suite[row["benchmark"]]
    if options.generates:  # The user's own model keeps its usual cache, on both sides.
        options = options.model_copy(update={"cache": "dynamic"})
        config = config.model_copy(update={"suite": config.suite | {row["benchmark"]: options}})
    smaller = _smaller_batch(row)
    if smaller:
        return at_batch(config, row["benchmark"], smaller * config.ranks_of(row["benchmark"]))
    return config


def _smaller_batch(row: Row) -> int | None:
    """Returns the batch size that a training step is proven at, if the plain step does not fit at the row's."""
    verified = row["verified_batch_size"]
    if row["benchmark"] == "train" and verified and verified * row["world_size"] < row["batch_size"]:
        return verified
    return None


def _card_of(row: Row, devices: Devices) -> str:
    """Returns the device that the row was measured on, which may have another number by now."""
    if ran_on(row).is_accelerator and row["device_uuid"]:
        for card in devices.gpus:
            if card.get("device_uuid") == row["device_uuid"]:
                return str(card["device"])
    return devices.resolve(row["device"])


def _ranges_text(folder: Path) -> str | None:
    """Returns which shapes the folder's programs take, and what becomes of others. None if it has no ranges."""
    ranges = read_ranges(folder)
    if not ranges:
        return None
    text = f"It was proven for the shapes {'; '.join(dict.fromkeys(shapes.describe() for shapes in ranges))}"
    if any(shapes.conditions for shapes in ranges):
        text += f", under the conditions in {layout.RANGES}"
    if splits_by_length(folder):
        text += ". A batch of any number of items is split by length into pieces of those shapes"
    return f"{text}. Any other size runs in the model's own code, with no speed-up."
