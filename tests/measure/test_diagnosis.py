"""What a first step's failure is blamed on, against scripted workers."""

import pytest

from bench_runner.measure.diagnosis import diagnose
from bench_runner.run.workers.process import WorkerFailed
from bench_runner.status import Cause, Status
from tests.fake_workers import scripted_pool, sweep_in_process
from tests.harness import QUICK, config_of, known

pytestmark = pytest.mark.quick


def raised(cause=None, message="It raised."):
    return WorkerFailed(Status.ERROR, message, cause)


def diagnosed(failure, *overrides, **replies):
    pool = scripted_pool(**replies)
    config = config_of(*QUICK, *known("Scales"), "suite=inference", *overrides)
    return diagnose(pool.factory(config), failure)


@pytest.mark.parametrize("cause", [Cause.MACHINE, Cause.PLUGIN])
def test_a_fault_of_the_machine_or_a_plug_in_takes_no_further_worker(cause):
    assert diagnosed(raised(cause), "precision=bf16") == (Status.ERROR, "It raised.")


def test_a_setting_is_unsupported_only_if_the_model_runs_without_it():
    status, _ = diagnosed(raised(), "precision=bf16", prepare=None)
    assert status == Status.UNSUPPORTED
    assert diagnosed(raised(), "precision=bf16", prepare=raised(message="In fp32.")) == (Status.ERROR, "In fp32.")


@pytest.mark.parametrize(("at_half", "status"), [(None, Status.OOM), (raised(), Status.ERROR)])
def test_an_error_is_a_lack_of_memory_only_if_half_the_batch_runs(at_half, status):
    assert diagnosed(raised(Cause.PERHAPS_OOM), "batch_size=8", prepare=at_half)[0] == status


def test_other_sizes_are_tried_by_the_cause_and_not_by_the_message():
    assert diagnosed(raised(message="RuntimeError: size")) == (Status.ERROR, "RuntimeError: size")
    _, error = diagnosed(raised(Cause.PERHAPS_SIZE), prepare=None)
    assert "batch_size=2" in error
    _, error = diagnosed(raised(Cause.PERHAPS_SIZE), prepare=raised(), valid_chunks=lambda build: [64, 128])
    assert "64 and 128" in error


def test_nan_from_guessed_integer_inputs_names_the_keys_that_set_them():
    model = known("Misbehaves", "{shape:[batch,4],dtype:int64,high:9}", how="poison")
    (row,) = sweep_in_process(*model, "suite=inference")
    assert row["status"] == "mismatch" and "model.input" in row["error"]
