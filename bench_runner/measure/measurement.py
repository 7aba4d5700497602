"""Measures one benchmark of one experiment: its time and memory alone, then against the baseline."""

from dataclasses import replace
from itertools import zip_longest

from bench_runner.benchmarks.spec import PipelineSpec
from bench_runner.config.baseline import is_baseline, on_one_rank, variant_of
from bench_runner.config.config import Config
from bench_runner.config.planning.pins import check_pinned_files
from bench_runner.config.variants import with_its_original
from bench_runner.core.columns import Figures
from bench_runner.core.errors import UsageError
from bench_runner.measure.declared import keep_declared
from bench_runner.measure.diagnosis import diagnose, made_up_inputs_hint
from bench_runner.measure.profile import profile
from bench_runner.memory.peak import check_limit, measure_memory, measures_memory_first
from bench_runner.memory.what_fits import what_would_fit
from bench_runner.run.workers.factory import RunContext, WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status, is_failure
from bench_runner.store.record import Result, now
from bench_runner.timing.alone import time_alone
from bench_runner.timing.figures import fact_columns, time_columns, warnings_of
from bench_runner.timing.passes import run_epochs, run_validation
from bench_runner.timing.speedup import measure_speedup
from bench_runner.timing.telemetry import Telemetry
from bench_runner.verify.trained_weights import examine_weights
from bench_runner.verify.verification import verify


def measure(config: Config, benchmark: str, site: RunContext) -> Result:
    started_at = now()
    facts: Figures = {}
    with WorkerFactory(config, benchmark, site) as subject:
        try:
            _check_files(config)
            result = _compared(subject, _alone(subject, facts, started_at))
            _check_files(config)  # A training run may have overwritten the checkpoint meanwhile.
        except UsageError as refusal:
            result = Result(benchmark, Status.ERROR, started_at, str(refusal))
        except WorkerFailed as failure:
            status, error = failure.status, str(failure)
            if status == Status.ERROR and not facts and subject.options.runs_model:
                status, error = diagnose(subject, failure)
            predicted, advice = what_would_fit(subject) if status == Status.OOM else ({}, "")
            result = Result(benchmark, status, started_at, error + advice, fact_columns(facts) | predicted)
            result.values["cause"] = failure.cause
    site.note(f"{benchmark}: {result.status}" + (f": {result.error}" if result.error else ""))
    result.values["variant"] = variant_of(config, benchmark) or None
    result.values.update(elapsed_s=site.deadline.elapsed_s, is_baseline=is_baseline(config, benchmark))
    keep_declared(config, result)
    return result


def _check_files(config: Config) -> None:
    for plain in with_its_original(config.plain()):
        check_pinned_files(plain)


def _alone(subject: WorkerFactory, facts: Figures, started_at: str) -> Result:
    """Time and memory come from processes that have the device to themselves."""
    options, telemetry = subject.options, Telemetry(subject.site.device_uuid)
    memory = measure_memory(subject) if measures_memory_first(subject) else {}
    processes = (run_validation if options.is_one_pass else time_alone)(subject, facts, telemetry)
    values = fact_columns(facts) | time_columns(subject, processes) | memory
    values |= telemetry.columns(values["throughput"] / subject.ranks)
    if options.is_one_pass:  # whose readings also cover the untimed reading and scoring
        values["energy_per_item_j"] = None
    problem = next((process.problem for process in processes if process.problem), None)
    if options.runs_model and "peak_memory_bytes" not in values:
        values |= measure_memory(subject)
    check_limit(subject, values)
    if isinstance(options, PipelineSpec) and options.epochs and not problem:
        of_epochs, problem = run_epochs(subject, options, values["time_s"])
        values |= of_epochs
    if not problem and values.get("skipped_steps") == values["samples"]:
        problem = (
            f"The gradients overflowed in every step, so no update ran. Lower suite.{subject.benchmark}.loss_scale."
        )
    problem = problem and problem + made_up_inputs_hint(subject.config) * ("NaN" in problem)
    if values["weights"] == "factory" and _depends_on_training(subject):
        values["seeded_weights"] = examine_weights(subject)["seeded_weights"]
    warnings = [*warnings_of(subject, values, processes), *telemetry.warnings()]
    if subject.config.profile and options.runs_model:
        profiled, failures = profile(subject, values)
        values, warnings = values | profiled, warnings + failures
    status, samples = Status.MISMATCH if problem else Status.OK, [process.seconds for process in processes]
    return Result(subject.benchmark, status, started_at, problem, values, warnings, samples, telemetry.series)


def _depends_on_training(subject: WorkerFactory) -> bool:
    """Whether the row's figures say something of quality, or it is a probe that a search goes by."""
    config = subject.config
    is_probe = config.save_allocations and not config.is_memory_probe
    return subject.options.is_one_pass or is_probe or _wants_verifying(subject)


def _wants_verifying(subject: WorkerFactory) -> bool:
    config = subject.config
    differs = not is_baseline(config, subject.benchmark) or config.has_step_settings
    return subject.options.verifies and config.verify.enabled and (differs or not config.setting.is_out_of_the_box)


def _compared(subject: WorkerFactory, result: Result) -> Result:
    """Adds the scaling, the verification and the speed-up."""
    config, differs = subject.config, not is_baseline(subject.config, subject.benchmark)
    if result.status != Status.OK or not (subject.options.pairs or subject.options.verifies):
        return result
    if subject.ranks > 1:
        _add_scaling(subject, result)
    # Only the reference tells an overflow from a mask.
    must_verify = result.values.get("output_has_infinity") and not config.setting.is_out_of_the_box
    if _wants_verifying(subject) or (must_verify and subject.options.verifies):
        with _one_rank_of(subject, result) as single:
            verification = verify(single if subject.ranks > 1 else subject, result.values)
        result.values.update(verification.values)
        result.warnings.extend(verification.warnings)
        if verification.problem:
            result = replace(result, status=verification.status, error=verification.problem)
        if is_failure(result.status):
            return result
    if subject.options.pairs and config.baseline.enabled and differs and not result.values.get("keeps_growing"):
        speedup = measure_speedup(subject, result.values)
        result.values.update(speedup.values)
        result.warnings.extend(filter(None, [speedup.warning]))
        samples = [(alone or {}) | (paired or {}) for alone, paired in zip_longest(result.samples, speedup.samples)]
        result = replace(result, samples=samples)
    return result


def _one_rank_of(subject: WorkerFactory, result: Result) -> WorkerFactory:
    return WorkerFactory(
        on_one_rank(subject.config, subject.benchmark, result.values["threads"]), subject.benchmark, subject.site
    )


def _add_scaling(subject: WorkerFactory, result: Result) -> None:
    """Against one rank that has the same batch and threads as each of these."""
    try:
        with _one_rank_of(subject, result) as single:
            alone = time_columns(single, time_alone(single, {}, Telemetry(None)))
    except WorkerFailed as failure:
        result.warnings.append(f"There is no scaling efficiency, because one rank alone failed: {failure}")
        return
    efficiency = result.values["throughput"] / (subject.ranks * alone["throughput"])
    result.values.update(one_rank_time_s=alone["time_s"], scaling_efficiency=efficiency)
