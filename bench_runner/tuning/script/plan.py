"""Plans `tune` on a script: records it, and plans a search for each module that can be sped up."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from bench_runner.config.compose.composer import Composer
from bench_runner.config.config import Config
from bench_runner.core import units
from bench_runner.core.atomic import refuse_unusable
from bench_runner.core.errors import BenchError
from bench_runner.core.tree import Tree
from bench_runner.exporting import layout
from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.recording.overrides import key_of
from bench_runner.scripts.recording.planning import describe
from bench_runner.scripts.recording.record import ScriptTrains, record_script
from bench_runner.scripts.recording.recording import RecordedModule, Recording
from bench_runner.scripts.recording.rehearsal import refuse_unused_limits, rehearse
from bench_runner.scripts.running import announce
from bench_runner.store.store import Store
from bench_runner.tuning.options import TuneOptions
from bench_runner.tuning.plan import SearchPlan
from bench_runner.tuning.script.runs import LEAST_PAIRS, MOST_PAIRS, RunLimits
from bench_runner.tuning.script.search import plan_calls, plan_module_search
from bench_runner.tuning.stored import plan_from_json, plan_to_json
from bench_runner.tuning.training.plan import TrainingPlan, asks_for_training, plan_training
from bench_runner.tuning.training.session import MOST_RUNS

_HOW_OFTEN_IN_TRAINING = f"about 20 times and at most {MOST_RUNS}, each time for its first steps"
_SHARE_FOR_RUNS = 1 / 3  # of a budget, at most
_FOR_RUNS_S = 15 * 60  # without one
_MOST_SLOWDOWN = 3  # of a run against the recorded one
_LEAST_RUN_S = 10
_WORTH_COMPILING_S = 120  # of a module's calls


@dataclass(frozen=True, kw_only=True)
class ModulePlan:
    name: str
    calls: int  # that were watched
    share: float  # of the script's time, with its start-up
    has_unseeded_weights: bool
    search: SearchPlan


@dataclass(frozen=True, kw_only=True)
class ScriptPlan:
    """All that follows the recording. It travels to a job as JSON."""

    command: ScriptCommand
    modules: list[ModulePlan]  # the costliest first
    left_out: list[str]  # a sentence for each other module
    out: str | None
    searches_s: float | None  # the budget for all searches and exports
    run_limits: RunLimits

    @property
    def config(self) -> Config:
        """The costliest module's, in the script's own setting."""
        return self.modules[0].search.config

    def as_json(self) -> Tree:
        return vars(self) | {
            "command": {"words": self.command.words, "folder": str(self.command.folder)},
            "modules": [vars(module) | {"search": plan_to_json(module.search)} for module in self.modules],
            "run_limits": asdict(self.run_limits),
        }

    @classmethod
    def from_json(cls, stored: Tree) -> Self:
        modules = [module | {"search": plan_from_json(module["search"])} for module in stored["modules"]]
        typed: Tree = {
            "command": ScriptCommand(tuple(stored["command"]["words"]), Path(stored["command"]["folder"])),
            "modules": [ModulePlan(**module) for module in modules],
            "run_limits": RunLimits(**stored["run_limits"]),
        }
        return cls(**stored | typed)


def plan_script(
    composer: Composer,
    overrides: Sequence[str],
    options: TuneOptions,
    command: ScriptCommand,
    seconds: float | None,
    listener: Listener,
) -> ScriptPlan | TrainingPlan:
    """Runs the script once, to record it or to see that it trains. What can be refused is refused before."""
    start = time.monotonic()
    if options.out:
        refuse_unusable(Path(options.out))
    command.through(Path(layout.RUNNER))
    if asks_for_training(overrides):
        plan = plan_training(composer, overrides, options, command)
        announce(command, _HOW_OFTEN_IN_TRAINING, listener)
        return plan
    rehearsal = rehearse(
        overrides,
        lambda lines, generates: plan_calls(composer, lines, options, generates),
        names_suite=any(key_of(line).partition(".")[0] == "suite" for line in overrides),
    )
    how_often = (
        f"up to {1 + 2 * MOST_PAIRS} times: once to record it, and at the end "
        f"{LEAST_PAIRS} to {MOST_PAIRS} times each with and without the export (if it trains: {_HOW_OFTEN_IN_TRAINING})"
    )
    announce(command, how_often, listener)
    try:
        recording = record_script(
            command,
            Store(rehearsal.plan.config.output_dir),
            seconds,
            listener,
            refuses_training=True,
            records_generate=rehearsal.records_generate,
        )
    except ScriptTrains:
        plan = plan_training(composer, overrides, options, command, spent_s=time.monotonic() - start)
        listener.note(f"The script trains, so it will run {_HOW_OFTEN_IN_TRAINING}.")
        return plan

    for sentence in describe(recording):
        listener.note(sentence)
    listener.began("planning the search")
    modules = []
    refuse_unused_limits([*overrides, *options.quality_overrides], recording)
    left_out = list(recording.left_out)
    for module in recording.modules:
        refusal = rehearsal.refusal_of(module)
        if refusal:
            left_out.append(refusal)
            continue
        if module.is_trained:
            left_out.append(
                f"{module.name} is left as it is, since the script takes its gradients or changes its weights."
            )
            continue
        if module.has_unseeded_weights and options.out and not options.untrained:
            left_out.append(unseeded_text(module.name))
            continue
        search = plan_module_search(composer, module, overrides, options)
        own_type = search.config.precision.computes_in
        if module.generates and own_type != "fp32" and not search.config.verify.max_wer:
            left_out.append(
                f"{module.name} is left as it is, since it generates in {own_type}, and no other setting gives just "
                "those words. Load it with dtype=torch.float32, or allow a loss against fp32's words with --max-wer."
            )
            continue
        modules.append(
            ModulePlan(
                name=module.name,
                calls=module.calls,
                share=min(1.0, module.time_s / recording.wall_s),
                has_unseeded_weights=module.has_unseeded_weights,
                search=_without_compiling_in_vain(search, module, recording),
            )
        )
    if not modules:
        raise BenchError("\n  ".join(["The script has no module that an export could speed up.", *left_out]))
    limits = run_limits_for(recording, options.budget_s, seconds)
    searches_s = None
    if options.budget_s:
        searches_s = options.budget_s - (time.monotonic() - start) - limits.total_s
    return ScriptPlan(
        command=command, modules=modules, left_out=left_out, out=options.out, searches_s=searches_s, run_limits=limits
    )


def unseeded_text(name: str) -> str:
    return (
        f"{name} is not exported, since its weights are drawn anew in each run, and run.py would leave it alone. "
        "Load a checkpoint in the script, or add --untrained."
    )


def run_limits_for(recording: Recording, budget_s: float | None, seconds: float | None) -> RunLimits:
    """Sets aside time for the script's pairs. A script that is known to end always runs to its end."""
    total_s: float = _FOR_RUNS_S
    if budget_s:
        total_s = _SHARE_FOR_RUNS * budget_s
    seconds = seconds or max(_LEAST_RUN_S, total_s / (2 * LEAST_PAIRS) - recording.startup_s)
    if recording.has_finished:
        seconds = max(seconds, _MOST_SLOWDOWN * recording.wall_s)
        if budget_s:
            total_s = min(total_s, 2 * MOST_PAIRS * recording.wall_s)
    return RunLimits(seconds=seconds, startup_s=2 * recording.startup_s, total_s=total_s)


def _without_compiling_in_vain(search: SearchPlan, module: RecordedModule, recording: Recording) -> SearchPlan:
    """`torch.compile` sets itself up in each run of a script, which a short one never earns back."""
    if search.is_listed or not recording.has_finished or module.time_s >= _WORTH_COMPILING_S:
        return search
    first, *others = search.experiments
    if first.config.optimize.mode.startswith("compile"):
        return search
    kept = [experiment for experiment in others if not experiment.config.optimize.mode.startswith("compile")]
    hint = (
        f"compile was not tried, since it would start anew in each run, for {units.seconds(module.time_s)} of calls. "
        "To try it, give optimize=default,compile."
    )
    return replace(search, experiments=[first, *kept], hints=[*search.hints, hint])
