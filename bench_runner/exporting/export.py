"""Writes a measured experiment as a folder that runs without bench-runner, and proves it from there."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench_runner.config.baseline import at_batch, original_of, reference_of, variant_of, without_step_settings
from bench_runner.config.compose.composer import Composer
from bench_runner.config.config import NOISE, Config
from bench_runner.config.experiment import Experiment
from bench_runner.config.planning.planner import Planner
from bench_runner.config.setting import REFERENCE, Setting
from bench_runner.config.variants import step_settings, typed
from bench_runner.core.atomic import new_folder, refuse_unusable
from bench_runner.core.columns import Figures
from bench_runner.core.errors import BenchError, UsageError
from bench_runner.core.privacy import without_paths
from bench_runner.core.row import Row
from bench_runner.devices.spec import has_tf32, kind_of
from bench_runner.exporting.check import effort_of
from bench_runner.exporting.proof import ExportProof
from bench_runner.exporting.record import EXPORTABLE, ExportRecord
from bench_runner.exporting.rules import refuse_unproven, refuse_weights, shared_config, shared_figures
from bench_runner.protocol import Handed, Requests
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
from bench_runner.store.rows import signature_rows, sweep_rows
from bench_runner.store.settings import is_untrained, ran_on
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from bench_runner.verify.trained_weights import examine_weights
from bench_runner.verify.verification import shares_weights

_OF_THE_BUILD = ("model", "weights", "threads", "runtime_version", "provider", "compute_type", "float_layers")


def row_to_export(store: Store, reference: str | None, benchmark: str | None) -> Row:
    """The latest run of a signature. Raises unless it is right."""
    if reference is None:
        raise UsageError("Name the signature to export. `bench-runner show` lists those of your latest sweep.")
    found = store.find(reference)
    rows = sweep_rows(store, found) if isinstance(found, Sweep) else signature_rows(store, found)
    if len(signatures := {row["signature"] for row in rows}) > 1:
        raise UsageError(f"{reference} is a sweep of {len(signatures)} experiments. Name one by its signature.")
    latest = {row["benchmark"]: row for row in rows if row["run_id"] and not row["imported_from"]}
    if not latest and any(row["imported_from"] for row in rows):
        raise UsageError(f"{reference} was imported, and has not run here. Reproduce it first.")
    if not (names := [name for name in EXPORTABLE if name in latest and benchmark in (None, name)]):
        wanted = benchmark or "track, inference or train"
        raise UsageError(
            f"{reference} has no {wanted} result. Measure it first, with suite={benchmark or 'inference'}."
        )
    if (row := latest[names[0]])["status"] != Status.OK:
        raise BenchError(f"{row['signature']} is not exported, since its status is {row['status']}: {row['error']}")
    return row


@dataclass(frozen=True)
class ExportOptions:
    may_be_untrained: bool = False
    keeps_samples: bool = False


def export(
    store: Store,
    row: Row,
    out: Path,
    overrides: Sequence[str],
    listener: Listener,
    page: Callable[[ExportRecord], str],
    options: ExportOptions,
    devices: Devices | None = None,
) -> ExportRecord:
    """`overrides` say how carefully to measure. `page` gives the text of README.md.

    `devices` are those that measured the row, whose workers find its graph exported already.
    """
    refuse_unusable(out := out.expanduser().absolute())
    experiment, benchmark = _planned(row, overrides), row["benchmark"]
    refuse_unproven(row, experiment.config)
    check_and_fetch(store, [experiment])
    config, log = experiment.config.model_copy(update={"memory_limit": None}), ComparisonLog.start(store).path
    if smaller := _smaller_batch(row):
        config = at_batch(config, benchmark, smaller * config.ranks_of(benchmark))
    is_real = _input_of(config, benchmark) != NOISE
    hides_samples = is_real and not options.keeps_samples
    with signals_interrupt(), new_folder(out) as folder, ExitStack() as held:
        devices = devices or held.enter_context(machine([experiment]))
        device = _card_of(row, devices)
        held.enter_context(devices.reserved([device], listener.note))
        site = RunContext(devices.pool, device, log, Deadline(config.timeout_s))
        samples = Path(held.enter_context(tempfile.TemporaryDirectory(dir=devices.pool.scratch_dir)), "samples.pt")
        variant = variant_of(config, benchmark)
        proof = ExportProof(config, benchmark, folder, site, bool(variant), has_tf32(devices.describe(device)))
        held.enter_context(proof)
        try:
            weights = check_weights(config, benchmark, site, options)
            listener.note(f"Writing {config.setting.label()} {typed(step_settings(experiment.plain))}".strip() + ".")
            reference, handed = _write(
                config, row, folder, site, {"samples": str(samples), "keeps_samples": not hides_samples}
            )
            listener.note("Verifying it from the folder.")
            made_up_error = proof.error_on_claim() if hides_samples and proof.may_differ else None
            proof.use(samples)
            quality, problem = proof.verify(reference["has_other_sizes"])
            if problem:
                raise BenchError(f"Nothing was exported, since the folder's model is a mismatch. {problem}")
            listener.note("Timing it against the original.")
            speed = proof.time()
        except WorkerFailed as failure:
            raise BenchError(f"Nothing was exported. {failure} The log is {log}.") from None
        facts = {name: handed["facts"].get(name, row.get(name)) for name in _OF_THE_BUILD}
        facts |= {name: reference["facts"].get(name) for name in ("verified_items", "track_s")}
        facts |= {"peak_memory_bytes": row["peak_memory_bytes"], "variant": variant or None}
        facts |= {"model": getattr(config.model, "name", None) or row["model"], "input": _input_of(config, benchmark)}
        if is_untrained(weights):
            facts["weights"] = "untrained"
        record = ExportRecord(
            signature=row["signature"],
            benchmark=benchmark,
            config=shared_config(config, benchmark, device),
            exported_at=now(),
            measured=shared_figures(devices.describe(device) | facts | quality | speed),
            inputs=handed["inputs"],
            other_sizes=handed["other_sizes"],
            has_other_sizes=reference["has_other_sizes"],
            separates=handed["separates"],
            warnings=without_paths(list(_warnings(config, row, handed, speed["verdict"], weights))),
            call=without_paths(handed["call"]),
            preprocessing=handed["preprocessing"],
            has_made_up_samples=hides_samples,
            made_up_error=made_up_error,
            reads_files=True,
        )
        record.save(folder)
        pins = (reference["requirements"] | handed["requirements"]).items()
        lines = [f"{name}=={release}\n" if release else f"{name}\n" for name, release in sorted(pins)]
        (folder / "requirements.txt").write_text("".join(lines))
        (folder / "README.md").write_text(page(record), encoding="utf-8")
    return record


def check_weights(config: Config, benchmark: str, site: RunContext, options: ExportOptions) -> Figures:
    """Raises for weights that are not fit to ship. A training step is for the user's own."""
    with WorkerFactory(config.model_copy(update={"world_size": 1}), benchmark, site) as subject:
        weights = examine_weights(subject)
    if config.suite[benchmark].is_training:
        if weights.get("own_step"):
            raise UsageError("An export wraps a step of its own. Apply the setting to yours, as the advice shows.")
        return {"weights": None}
    refuse_weights(weights, options.may_be_untrained)
    return weights


def _card_of(row: Row, devices: Devices) -> str:
    """The one that the row was measured on, which may have another number by now."""
    if ran_on(row).is_accelerator and row["device_uuid"]:
        for card in devices.gpus:
            if card.get("device_uuid") == row["device_uuid"]:
                return str(card["device"])
    return devices.resolve(row["device"])


def _smaller_batch(row: Row) -> int | None:
    """The one that a training step is proven at, if the plain step does not fit at its own."""
    verified = row["verified_batch_size"]
    is_smaller = row["benchmark"] == "train" and verified and verified * row["world_size"] < row["batch_size"]
    return verified if is_smaller else None


def _planned(row: Row, overrides: Sequence[str]) -> Experiment:
    """As it was measured, but with the usual effort, on this machine."""
    plain = row["config"] | {"snapshot": None, "launcher": {"kind": "local"}, "device": kind_of(row["device"]).name}
    plain = plain | effort_of(overrides, "export")
    if plain["verify"].get("stage"):  # Also a point that `tune` only screened is proven on the unused input.
        plain["verify"] = plain["verify"] | {"stage": "confirm"}
    (experiment,) = Planner(Composer(), [], multirun=False).derive([plain]).experiments
    if experiment.signature != row["signature"]:
        raise UsageError(f"The files of {row['signature']} have changed since it was measured. Measure it again.")
    return experiment


def _write(
    config: Config, row: Row, folder: Path, site: RunContext, of_samples: dict[str, Any]
) -> tuple[Handed, Handed]:
    benchmark = row["benchmark"]
    samples = config.sample_set(benchmark)
    config = config.model_copy(update={"world_size": 1}).with_options(
        benchmark, batch_size=config.batch_size_of(benchmark) // config.ranks_of(benchmark)
    )
    # In training the model is the user's own to bring, so a variant is no part of what is handed over.
    is_training = config.suite[benchmark].is_training
    reference = without_step_settings(config).with_setting(REFERENCE) if is_training else reference_of(config)
    # The layers that the measurement found, with no second search.
    found = {"float_layers": list(dict.fromkeys(row["float_layers"] or ()))} if config.precision.quantize else {}
    sides = {
        "reference": reference,
        "export": config.model_copy(update={"precision": config.precision.model_copy(update=found)}),
    }
    if benchmark == "track":
        sides["baseline"] = original_of(config).with_setting(Setting())
    order: Any = {"folder": str(folder), "is_other_model": reference.model != config.model} | of_samples
    order["shares_weights"] = shares_weights(config, benchmark, row["weights"])
    handed = {}
    with tempfile.TemporaryDirectory(dir=site.pool.scratch_dir) as scratch:
        for side, own in sides.items():
            with WorkerFactory(own, benchmark, site) as subject, subject.worker(f"writing the {side}") as worker:
                build = subject.build | {"samples": samples} if samples else subject.build
                handed[side] = worker.call(Requests.hand_over, build, scratch, order | {"side": side})
    return handed["reference"], handed["export"]


def _input_of(config: Config, benchmark: str) -> str:
    """What it is proven on. It names no file, since the export is shared."""
    source = config.sample_sources(benchmark)[1]
    if source == "data" and config.sample_set(benchmark):
        return "real data"
    if config.verify.input or config.suite[benchmark].has_real_input:
        return "a real file"
    return "the model's example" if config.model.has_real_example else NOISE


def _warnings(config: Config, row: Row, handed: Handed, verdict: str, weights: Figures) -> Iterator[str]:
    if verdict == "slower":
        yield "It is slower than the original." + " It is there to save memory." * config.has_step_settings
    if smaller := _smaller_batch(row):
        yield f"The plain step does not fit at batch_size={row['batch_size']}, so this was proven at {smaller}."
    if is_untrained(weights):
        yield "Its weights are untrained, or some are. For a model to use, measure with model.checkpoint."
    if handed["facts"]["source_files"] != row["source_files"]:
        yield "The model's code has changed since its run. The export has today's code, and was checked on that."
    yield from (f"When it was measured: {line}" for line in (row["warnings"] or "").splitlines())
