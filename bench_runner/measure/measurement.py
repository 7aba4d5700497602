"""Measures one benchmark of one experiment: its time and memory alone, then against the baseline."""

from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest
from typing import cast

from bench_runner.benchmarks.spec import PipelineSpec
from bench_runner.config.baseline import data_variant_of, is_baseline, variant_of, without_data_variants
from bench_runner.config.config import Config
from bench_runner.config.planning.pins import check_pinned_files
from bench_runner.config.variants import with_its_original
from bench_runner.core.columns import Figures
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.measure.caveats import warnings_of
from bench_runner.measure.declared import keep_declared
from bench_runner.measure.diagnosis import diagnose, synthetic_inputs_hint
from bench_runner.measure.flop_count import FlopCount
from bench_runner.measure.profile import profile
from bench_runner.measure.scaling import add_scaling, one_rank_of, resource_columns
from bench_runner.memory.peak import check_limit, measure_memory, measures_memory_first
from bench_runner.memory.what_fits import what_would_fit
from bench_runner.run.workers.factory import RunContext, WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Status, is_failure
from bench_runner.store.record import Result, now
from bench_runner.timing.alone import time_alone
from bench_runner.timing.figures import fact_columns, time_columns
from bench_runner.timing.passes import run_epochs, run_validation
from bench_runner.timing.speedup import measure_speedup
from bench_runner.timing.telemetry import Telemetry
from bench_runner.verify.result import Verification
from bench_runner.verify.samples.check import verify_samples
from bench_runner.verify.trained_weights import examine_weights
from bench_runner.verify.verification import verify, verify_steps


def measure(config: Config, benchmark: str, context: RunContext) -> Result:
    """Returns how the benchmark ended, with all of its figures. A failure is a result too."""
    started_at = now()
    facts: Figures = {}  # which a failed row also has, if the first step ran
    with WorkerFactory(config, benchmark, context) as factory:
        try:
            _check_files(config)
            flop_count = FlopCount(factory)
            result = _measure_alone(factory, facts, started_at, flop_count)
            result = _add_comparisons(factory, result)
            flop_count.add_to(result)  # last, so that it takes none of the comparisons' time
            _check_files(config)  # A training run may have overwritten the checkpoint meanwhile.
        except UsageError as refusal:
            result = Result(benchmark, Status.ERROR, started_at, str(refusal))
        except WorkerFailed as failure:
            result = _failed(factory, failure, facts, started_at)
    ending = f"{result.status}: {result.error}" if result.error else result.status
    context.note(f"{benchmark}: {ending}")
    result.values["variant"] = variant_of(config, benchmark) or None
    result.values["elapsed_s"] = context.deadline.elapsed_s
    result.values["is_baseline"] = is_baseline(config, benchmark)
    keep_declared(config, result)
    return result


def _check_files(config: Config) -> None:
    """Raises UsageError if a file has changed since the experiment was planned."""
    for plain in with_its_original(config.plain()):
        check_pinned_files(plain)


def _failed(factory: WorkerFactory, failure: WorkerFailed, facts: Figures, started_at: str) -> Result:
    """Returns the result of a failure, with what further workers can find out about it."""
    status = failure.status
    error = str(failure)
    if status == Status.ERROR and not facts and factory.options.runs_model:
        status, error = diagnose(factory, failure)
    columns = fact_columns(facts)
    if status == Status.OOM:
        predicted, advice = what_would_fit(factory, measure)
        columns.update(predicted)
        error += advice
    columns["cause"] = failure.cause
    return Result(factory.benchmark, status, started_at, error, columns)


def _measure_alone(factory: WorkerFactory, facts: Figures, started_at: str, flop_count: FlopCount) -> Result:
    """Measures time and memory, in processes that have the device to themselves."""
    options = factory.options
    telemetry = Telemetry(factory.context.device_uuid)
    memory: Figures = {}
    if measures_memory_first(factory):
        memory.update(measure_memory(factory))
    if options.is_one_pass:
        processes = run_validation(factory, facts, telemetry)
    else:
        processes = time_alone(factory, facts, telemetry, after_first=flop_count.count_in_timing_worker)

    columns = fact_columns(facts) | time_columns(factory, processes) | memory
    columns |= telemetry.columns(columns["throughput"] / factory.ranks)
    if options.is_one_pass:  # whose readings also cover the untimed reading and scoring
        columns["energy_per_item_j"] = None
    if options.runs_model and "peak_memory_bytes" not in columns:
        columns.update(measure_memory(factory))
    check_limit(factory, columns)

    problem = next((process.problem for process in processes if process.problem), None)
    if isinstance(options, PipelineSpec) and options.epochs and not problem:
        epoch_columns, problem = run_epochs(factory, options, columns["time_s"])
        columns |= epoch_columns
    if options.is_training and options.runs_model:
        columns |= resource_columns(factory, columns)
    if problem:  # The benchmark found its results wrong, as with NaN, which synthetic inputs can cause.
        problem += synthetic_inputs_hint(factory.config)
    elif columns.get("skipped_steps") == columns["samples"]:
        problem = (
            f"The gradients overflowed in every step, so no update ran. Lower suite.{factory.benchmark}.loss_scale."
        )

    if columns["weights"] == "factory" and _depends_on_training(factory):
        columns["seeded_weights"] = examine_weights(factory)["seeded_weights"]
    warnings = [*warnings_of(factory, columns, processes), *telemetry.warnings()]
    if factory.config.profile and options.runs_model:
        profile_columns, profile_warnings = profile(factory, _as_row(columns))
        columns |= profile_columns
        warnings += profile_warnings
    return Result(
        benchmark=factory.benchmark,
        status=Status.MISMATCH if problem else Status.OK,
        started_at=started_at,
        error=problem,
        values=columns,
        warnings=warnings,
        samples=[process.seconds for process in processes],
        telemetry=telemetry.series,
    )


def _depends_on_training(factory: WorkerFactory) -> bool:
    """Whether the row's figures say something of quality, or it is a probe that a search goes by."""
    config = factory.config
    is_probe = config.save_allocations and not config.is_memory_probe
    return factory.options.is_one_pass or is_probe or _wants_verifying(factory)


def _wants_verifying(factory: WorkerFactory) -> bool:
    """Whether the model's results are to be checked. Variants of `data` have a check of their own."""
    config = without_data_variants(factory.config)
    differs = not is_baseline(config, factory.benchmark) or config.has_step_settings
    return factory.options.verifies and config.verify.enabled and (differs or not config.setting.is_out_of_the_box)


def _add_comparisons(factory: WorkerFactory, result: Result) -> Result:
    """Adds the scaling, the verification and the speed-up."""
    config = factory.config
    options = factory.options
    if result.status != Status.OK or not (options.pairs or options.verifies):
        return result
    if factory.ranks > 1 and not config.is_memory_probe:
        add_scaling(factory, result)
    if config.verify.enabled and data_variant_of(config, factory.benchmark):
        result = _with_verification(result, verify_samples(factory))
        if is_failure(result.status):
            return result
    # Only the reference tells an overflow from a mask.
    may_have_overflowed = result.values.get("output_has_infinity") and not config.setting.is_out_of_the_box
    if result.status == Status.OK and (_wants_verifying(factory) or (may_have_overflowed and options.verifies)):
        result = _add_verification(factory, result, verify)
    if result.status == Status.OK and config.verifies_steps(factory.benchmark):
        result = _add_verification(factory, result, verify_steps)
    if is_failure(result.status):
        return result
    has_baseline = config.baseline.enabled and not is_baseline(config, factory.benchmark)
    if options.pairs and has_baseline and not result.values.get("keeps_growing"):
        result = _add_speedup(factory, result)
    return result


def _add_verification(
    factory: WorkerFactory, result: Result, check: Callable[[WorkerFactory, Row], Verification]
) -> Result:
    if factory.ranks > 1:
        with one_rank_of(factory, result) as single:
            verification = check(single, _as_row(result.values))
    else:
        verification = check(factory, _as_row(result.values))
    return _with_verification(result, verification)


def _with_verification(result: Result, verification: Verification) -> Result:
    result.values.update(verification.columns)
    result.warnings.extend(verification.warnings)
    if verification.problem:
        return replace(result, status=verification.status, error=verification.problem)
    return result


def _add_speedup(factory: WorkerFactory, result: Result) -> Result:
    speedup = measure_speedup(factory, _as_row(result.values))
    result.values.update(speedup.columns)
    if speedup.warning:
        result.warnings.append(speedup.warning)
    samples = [(alone or {}) | (paired or {}) for alone, paired in zip_longest(result.samples, speedup.samples)]
    return replace(result, samples=samples)


def _as_row(columns: Figures) -> Row:
    """Views the figures so far as a row. A column that nothing has set yet is absent, not null."""
    return cast(Row, columns)
