"""Verifies one row, at a smaller batch if eager fp32 does not fit at the row's own."""

from collections.abc import Callable
from dataclasses import replace

from bench_runner.config.baseline import at_batch, without_data_variants
from bench_runner.config.config import Config
from bench_runner.core.row import Row
from bench_runner.run.workers.factory import WorkerFactory
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Cause, Status, is_failure
from bench_runner.verify.check import Check
from bench_runner.verify.check_folder import check_folder
from bench_runner.verify.curves.check import CurveCheck
from bench_runner.verify.result import Verification


def verify(factory: WorkerFactory, row: Row) -> Verification:
    """Checks the factory's setting against eager fp32. `row` has what the measurement found so far."""

    def check(config: Config) -> Verification:
        with check_folder(factory, config) as folder:
            return Check(factory, config, row, folder).run()

    return _at_a_batch_that_fits(factory, without_data_variants(factory.config), check)


def verify_steps(factory: WorkerFactory, row: Row) -> Verification:
    """Checks the loss curve over `verify.steps`. Unless that fails, the row keeps the outcome of `verify`."""
    verification = _at_a_batch_that_fits(factory, factory.config, lambda config: CurveCheck(factory, config, row).run())
    if verification.problem:
        return verification
    return replace(verification, outcome=row.get("verification"))


def _at_a_batch_that_fits(
    factory: WorkerFactory, whole: Config, check: Callable[[Config], Verification]
) -> Verification:
    config = whole
    batch_size = config.batch_size_of(factory.benchmark)
    least_batch_size = 2 if getattr(factory.options, "accumulate", None) else 1
    while True:
        try:
            return check(config)
        except WorkerFailed as failure:
            if failure.cause == Cause.DATA_DEPENDENT_BRANCH:
                return Verification("failed", {"cause": failure.cause}, str(failure), status=Status.UNSUPPORTED)
            is_too_large = failure.status == Status.OOM or failure.cause == Cause.KILLED
            if not is_too_large or batch_size // 2 < least_batch_size:
                return _skipped(failure)
        batch_size //= 2
        config = at_batch(whole, factory.benchmark, batch_size)


def _skipped(failure: WorkerFailed) -> Verification:
    """A check that broke fails the row. That eager fp32 does not fit on the device only leaves a warning."""
    message = f"The output could not be verified: {failure}"
    if failure.status == Status.OOM:
        return Verification("skipped", warnings=[message])
    return Verification(
        "skipped",
        {"cause": failure.cause},
        problem=f"{message} verify.enabled=false measures it unchecked.",
        status=failure.status if is_failure(failure.status) else Status.ERROR,
    )
