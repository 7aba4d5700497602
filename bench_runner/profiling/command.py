"""Runs a script once under the watcher, and returns its profile."""

import dataclasses

from bench_runner.profiling.findings.evidence import Evidence
from bench_runner.profiling.findings.rules import find
from bench_runner.profiling.layers.roofline import describe_layers
from bench_runner.profiling.profile import Phase, Profile
from bench_runner.profiling.summary import in_order, summarize
from bench_runner.profiling.watched import WatchedProcess
from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.running import Ending, RunOptions, announce, run_script

_AGENT = "bench_runner.profiling.agent:ProfileAgent"


def profile_script(command: ScriptCommand, seconds: float, listener: Listener) -> Profile:
    """Watches the script for `seconds` from its first call of a module, or until it ends."""
    announce(command, f"once, for at most {seconds:g} s after its start-up", listener)
    with run_script(command, RunOptions(agent=_AGENT, seconds=seconds), listener) as run:
        ranks = in_order([WatchedProcess.model_validate(result) for result in run.results])
        has_finished = run.ending is Ending.FINISHED
    profile = summarize(str(command), has_finished, ranks)
    failed = {part for process in ranks.values() for part in process.faults}
    if "layers" not in failed:
        listener.began("measuring the device's ceilings")
        profile = _with_layers(profile, list(ranks.values()))
    if "findings" not in failed:
        evidence = [evidence_of(rank, process) for rank, process in ranks.items()]
        profile = dataclasses.replace(profile, findings=find(profile, evidence))
    return profile


def _with_layers(profile: Profile, processes: list[WatchedProcess]) -> Profile:
    observed = [process.observed["layers"] for process in processes]
    report = describe_layers(observed, profile.modules, profile.step_phases_s)
    return dataclasses.replace(
        profile,
        layers=report.layers,
        ceilings=report.ceilings,
        utilisation=report.utilisation,
        notes=[*profile.notes, *report.notes],
    )


def evidence_of(rank: int, process: WatchedProcess) -> Evidence:
    return Evidence(
        rank=rank,
        timed_s=process.timed_s(),
        observed=process.observed["findings"],
        samples=process.samples(on_host=True),
        worker_samples=[stack.as_sample(Phase.LOADER, stack.time_s) for stack in process.worker_samples],
        device_idle_share=_device_idle_share(process),
    )


def _device_idle_share(process: WatchedProcess) -> float | None:
    """Returns the share of a step in which a GPU has run out of work, as far as the phases show it."""
    if not any(module.device.startswith("cuda") for module in process.modules):
        return None
    phases_s = process.phases_s()
    return (phases_s[Phase.LOADER] + phases_s[Phase.OTHER]) / process.timed_s()
