"""A search that commit 766b866 stored still opens, and would be resumed from its probes."""

import json
import shutil

import pytest

from bench_runner.run.command_job import JobRequest
from bench_runner.store.rows import sweep_rows
from bench_runner.tuning import stored
from bench_runner.tuning.candidates import Baseline
from bench_runner.tuning.jobs import Part, TuneJob
from bench_runner.tuning.probe import Probe
from bench_runner.tuning.probe_config import ProbeConfig
from bench_runner.tuning.traits import candidates_of
from tests.harness import ROOT

pytestmark = pytest.mark.quick


@pytest.fixture
def interrupted(store):
    """The stored search's sweep, as if it had been stopped just before its answer."""
    shutil.copytree(ROOT / "tests/compatibility/766b866/outputs", store.root)
    sweep = store.find_sweep("tune")
    assert stored.answer_of(sweep)["best"]["batch_size"] == 2 and stored.unfinished_search(sweep) is None
    (sweep.folder / "tuning.json").unlink()
    return sweep


def test_its_plan_is_written_again_with_every_key_that_it_had(interrupted):
    before = json.loads((interrupted.folder / "search.json").read_text())["search"]
    after = stored.plan_to_json(stored.unfinished_search(interrupted))
    assert {key: after[key] for key in before} == before


def test_its_probes_get_the_configs_that_they_had(store, interrupted):
    plan = stored.unfinished_search(interrupted)
    fp32, bf16 = candidates_of(plan)
    rows = sweep_rows(store, interrupted)
    fp32.probes = {1: rows[0], 2: rows[1]}
    probes = [
        Probe(fp32, 1),
        Probe(fp32, 2),
        Probe(bf16, 2, Baseline(fp32, 2)),
        Probe(fp32, 2, Baseline(fp32, 1), confirms=True),
    ]
    for probe, row in zip(probes, rows, strict=True):
        config = ProbeConfig(probe=probe, plan=plan, song=None, float_layers=None, budget_s=1e9, timeout_s=3600)
        assert (config.experiment().signature, config.experiment().plain) == (row["signature"], row["config"])


def test_a_job_gets_its_plan_back_from_json(interrupted):
    job = TuneJob(stored.unfinished_search(interrupted), "json", Part.SCREENING, share_index=1, share_count=3)
    assert TuneJob.from_request(JobRequest.from_json(job.as_request().as_json())) == job
