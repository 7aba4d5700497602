"""Spreads a search over a cluster, in up to three stages.

One job measures the baseline, an array screens the other candidates, and a last job runs the whole search. That one
finds the earlier jobs' probes in the store, as a resumed search would.
"""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self

from bench_runner.run.command import submit_command
from bench_runner.run.command_job import JobRequest
from bench_runner.run.launcher import launcher_for
from bench_runner.run.listener import Listener
from bench_runner.run.preflight import check_and_fetch
from bench_runner.run.slurm.spec import SlurmSpec
from bench_runner.run.sweep import Outcome
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from bench_runner.tuning.plan import SearchPlan
from bench_runner.tuning.script.plan import ScriptPlan
from bench_runner.tuning.stored import plan_from_json, plan_to_json
from bench_runner.tuning.training.plan import TrainingPlan
from bench_runner.tuning.tune import claim_sweep

_MOST_JOBS = 8  # in the array, unless launcher.jobs says otherwise


class Part(StrEnum):
    """The part of a search that a job does."""

    BASELINE = "baseline"
    SCREENING = "screening"
    SEARCH = "search"


@dataclass(frozen=True)
class TuneJob:
    """What one job of a search is asked to do."""

    plan: SearchPlan
    output_format: str
    part: Part = Part.SEARCH
    share_index: int = 0  # of a job that screens
    share_count: int = 1

    def as_request(self) -> JobRequest:
        return JobRequest("tune", vars(self) | {"plan": plan_to_json(self.plan)})

    @classmethod
    def from_request(cls, request: JobRequest) -> Self:
        arguments = request.arguments
        return cls(
            plan=plan_from_json(arguments["plan"]),
            output_format=arguments["output_format"],
            part=Part(arguments["part"]),
            share_index=arguments["share_index"],
            share_count=arguments["share_count"],
        )


def submit_script(
    store: Store, plan: ScriptPlan | TrainingPlan, command: str, listener: Listener, output_format: str = "table"
) -> Outcome:
    """Submits one job for all of a script's searches, since it must also run the script on the device that they had."""
    listener.began("submitting the job")
    if isinstance(plan, TrainingPlan):
        request = JobRequest("tune", {"script": plan.as_json(), "trains": True, "output_format": output_format})
        return submit_command(store, [plan.experiment], command, listener, lambda _: request)
    launcher = launcher_for(plan.config.launcher, store, listener)
    modules = []
    for module in plan.modules:
        check_and_fetch(store, module.search.experiments)
        search = replace(module.search, experiments=launcher.prepare_command(module.search.experiments))
        modules.append(replace(module, search=search))
    arguments = {"script": replace(plan, modules=modules).as_json(), "output_format": output_format}
    with claim_sweep(store, plan.modules[0].search, command, listener) as sweep:
        return Outcome(sweep, submission=launcher.submit_stages(sweep, [[JobRequest("tune", arguments)]]))


def submit_search(
    store: Store,
    plan: SearchPlan,
    command: str,
    listener: Listener,
    output_format: str = "table",
    resumed: Sweep | None = None,
) -> Outcome:
    listener.began("fetching the model and submitting the jobs")
    check_and_fetch(store, plan.experiments)
    spec = plan.config.launcher
    launcher = launcher_for(spec, store, listener)
    last_job = TuneJob(replace(plan, experiments=launcher.prepare_command(plan.experiments)), output_format)
    most_jobs = 1
    if isinstance(spec, SlurmSpec):
        most_jobs = min(spec.jobs or _MOST_JOBS, spec.array_parallelism)
    count = min(most_jobs, len(plan.experiments) - 1)
    stages = []
    if count > 1:
        stages.append([replace(last_job, part=Part.BASELINE)])
        screening = replace(last_job, part=Part.SCREENING, share_count=count)
        stages.append([replace(screening, share_index=index) for index in range(count)])
    stages.append([last_job])
    requests = [[job.as_request() for job in stage] for stage in stages]
    with claim_sweep(store, plan, command, listener, resumed) as sweep:
        return Outcome(sweep, submission=launcher.submit_stages(sweep, requests))
