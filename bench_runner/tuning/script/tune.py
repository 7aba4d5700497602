"""Searches a script's modules in turn, exports their answers into one folder, and runs the script both ways."""

import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench_runner.config.setting import SETTING
from bench_runner.core.atomic import new_folder
from bench_runner.core.errors import BenchError
from bench_runner.core.tree import Tree
from bench_runner.exporting import layout
from bench_runner.exporting.combined import write_combined
from bench_runner.exporting.launcher.run import NO_GAIN
from bench_runner.exporting.record import ExportRecord
from bench_runner.run.interrupts import signals_interrupt
from bench_runner.run.listener import Listener
from bench_runner.scripts.running import ScriptError
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep
from bench_runner.tuning.plan import SearchPlan
from bench_runner.tuning.result import TuneResult
from bench_runner.tuning.script.claim import ScriptClaim
from bench_runner.tuning.script.plan import ModulePlan, ScriptPlan, unseeded_text
from bench_runner.tuning.script.runs import ExportFails, measure_script
from bench_runner.tuning.stored import answer_of
from bench_runner.tuning.tune import claim_sweep, open_session

_LEAST_WEIGHT = 0.3  # of the costliest module's, in sharing the budget. A search has costs that no model lowers.
_LEAST_SEARCH_S = 30
_SETTING_SECTIONS = (*SETTING, "threads")
_NO_GAIN_TEXT = (
    "No setting was faster than the script's own, so run.py starts the script as it is.\n"
    "To apply the export all the same, delete this file.\n"
)


@dataclass(frozen=True, kw_only=True)
class TunedModule:
    plan: ModulePlan
    searched: SearchPlan  # with its budget and its folder
    result: TuneResult
    answer: Tree  # the object of `tune --format json`
    record: ExportRecord | None = None  # if it is in the export

    @property
    def gains(self) -> bool:
        """Whether the answer is another setting than the script's own."""
        winner = self.result.winner
        baseline = self.result.baseline
        if not (winner and baseline):
            return False
        return any(winner["config"][name] != baseline.row["config"][name] for name in _SETTING_SECTIONS)


@dataclass(kw_only=True)
class TunedScript:
    plan: ScriptPlan
    modules: list[TunedModule] = field(default_factory=list)
    folder: Path | None = None  # of the export
    claim: ScriptClaim | None = None
    notes: list[str] = field(default_factory=list)
    problem: str | None = None  # why the script cannot be run faster as asked

    @property
    def exported(self) -> list[TunedModule]:
        return [module for module in self.modules if module.record]

    def folder_of(self, module: TunedModule) -> Path:
        """Returns where a module's own export lies."""
        assert self.folder is not None
        if len(self.exported) == 1:
            return self.folder
        return self.folder / layout.MODULES / module.plan.name


@dataclass(frozen=True, kw_only=True)
class ScriptTuner:
    store: Store
    plan: ScriptPlan
    command_line: str
    listener: Listener
    module_page: Callable[[ExportRecord], str]  # the text of a module's README
    script_page: Callable[[TunedScript], str]  # and that of the whole folder's
    show: Callable[[TunedModule], None] = lambda module: None  # is called as each search ends
    job_sweep: Sweep | None = None  # in a job, the sweep that stands for the command

    def run(self) -> TunedScript:
        """An export that the script fails with leaves no folder."""
        tuned = TunedScript(plan=self.plan, notes=list(self.plan.left_out))
        start = time.monotonic()
        out = Path(self.plan.out or self.store.exports_dir / time.strftime("%Y%m%d-%H%M%S"))
        try:
            with signals_interrupt(), new_folder(out) as folder:
                self._search_each(tuned, folder / layout.MODULES, start)
                if not tuned.exported:
                    raise _NoExport("Nothing was exported.")
                _join_exports(folder, [module.plan.name for module in tuned.exported])
                if any(module.gains for module in tuned.exported):
                    self._run_both_ways(tuned, folder, start)
                else:  # Loading and checking the export would only slow the script down.
                    (folder / NO_GAIN).write_text(_NO_GAIN_TEXT, encoding="utf-8")
                (folder / "README.md").write_text(self.script_page(tuned), encoding="utf-8")
            tuned.folder = out
        except _NoExport as reason:
            if self.plan.out or tuned.exported or not any(module.result.winner for module in tuned.modules):
                tuned.problem = str(reason)
        return tuned

    def _search_each(self, tuned: TunedScript, folder: Path, start: float) -> None:
        for position, module in enumerate(self.plan.modules):
            budget_s = None
            if self.plan.searches_s is not None:
                left_s = self.plan.searches_s - (time.monotonic() - start)
                if position and left_s < _LEAST_SEARCH_S:
                    tuned.notes.append(f"{module.name} was not searched, since the budget had run out.")
                    continue
                budget_s = max(_LEAST_SEARCH_S, left_s * share_of_budget(self.plan.modules[position:]))
            self._search(tuned, module, budget_s, folder / module.name)

    def _search(self, tuned: TunedScript, module: ModulePlan, budget_s: float | None, out: Path) -> None:
        plan = replace(module.search, budget_s=budget_s, extends_claim=False)  # The claim is the whole script's.
        self.listener.note(f"{module.name} takes {module.share:.0%} of the script's time. {plan.summary}")
        is_in_job = self.job_sweep is not None
        exporting = plan
        if plan.untrained or not module.has_unseeded_weights:
            exporting = replace(plan, out=str(out))
        grace_s = self.plan.run_limits.total_s  # An answer matters more than further runs of the script.
        with open_session(self.store, exporting, self.listener, is_in_job, grace_s) as session:
            with ExitStack() as claimed:
                sweep = self.job_sweep
                if sweep is None or tuned.modules:
                    sweep = claimed.enter_context(claim_sweep(self.store, plan, self.command_line, self.listener))
                result = session.search(sweep, offers_resume=False)  # That would write no export.
            answer = answer_of(sweep)
            assert answer is not None
            found = TunedModule(plan=module, searched=session.plan, result=result, answer=answer)
            self.show(found)
            record = None
            is_last_chance = self.plan.out and module is self.plan.modules[-1] and not tuned.exported
            if not exporting.out:
                tuned.notes.append(unseeded_text(module.name))
            elif result.winner and not (found.gains or is_last_chance):
                tuned.notes.append(f"{module.name} is left as it is, since nothing was faster.")
            else:
                try:
                    record = session.export(result, self.module_page)
                except BenchError as error:
                    tuned.notes.append(f"{module.name} is left as it is. {error}")
        tuned.modules.append(replace(found, record=record))

    def _run_both_ways(self, tuned: TunedScript, folder: Path, start: float) -> None:
        limits = self.plan.run_limits
        if self.plan.searches_s is not None:  # What the searches have left, or overrun, decides the pairs.
            spare_s = self.plan.searches_s - (time.monotonic() - start)
            limits = replace(limits, total_s=limits.total_s + spare_s)
        if any(module.plan.has_unseeded_weights for module in tuned.exported):
            tuned.notes.append("The script was not run again, since each run draws other weights than the exported.")
            return
        self.listener.note("Running the script itself, with and without the export.")
        try:
            tuned.claim = measure_script(self.plan.command, folder / layout.RUNNER, limits, self.listener)
        except ExportFails as error:
            raise _NoExport(f"Nothing was exported, since the script fails with the export. {error}") from None
        except ScriptError as error:
            tuned.problem = f"The whole script's gain is not known, since it failed without the export. {error}"
        if tuned.claim and not tuned.claim.fast_calls:
            tuned.problem = "No call of the script ran in the export, so run.py does not speed it up."


class _NoExport(Exception):
    """The folder is to be removed. The searches' answers stay in the store."""


def share_of_budget(waiting: Sequence[ModulePlan]) -> float:
    """Returns the share of what is left that goes to the first of these modules, which is the costliest."""
    first = waiting[0].share
    if not first:
        return 1 / len(waiting)
    return 1 / sum(max(_LEAST_WEIGHT, module.share / first) for module in waiting)


def _join_exports(folder: Path, names: list[str]) -> None:
    """A lone module's export becomes the folder itself."""
    if len(names) > 1:
        write_combined(folder, names)
        return
    for entry in list((folder / layout.MODULES / names[0]).iterdir()):
        entry.rename(folder / entry.name)
    shutil.rmtree(folder / layout.MODULES)
