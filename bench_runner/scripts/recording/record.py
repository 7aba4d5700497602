"""Runs a script once, and keeps its outermost modules with their weights and a sample of their calls."""

import importlib.util
import json
import os
import re
import shutil
import sys
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from bench_runner.core.atomic import refuse_unusable, replacing
from bench_runner.core.limits import MAX_RECORDED_MODULES
from bench_runner.run.listener import Listener
from bench_runner.scripts.command import ScriptCommand
from bench_runner.scripts.recording import overrides
from bench_runner.scripts.recording.candidate import THREAD_VARIABLES, Candidate, Finished
from bench_runner.scripts.recording.recording import RecordedModule, Recording
from bench_runner.scripts.running import Ending, RunOptions, ScriptError, ScriptRun, run_script
from bench_runner.store.store import Store

DEFAULT_SECONDS = 60.0
_TRAINING_S = 10.0  # By default, training is stopped sooner, since it only repeats itself.
_SEED = 1_357_924_680  # which no script chooses, so that the recorder can tell whether it has seeded itself
_LEAST_SHARE = 0.02  # of the time in modules
_FINISHING = "bench_runner.scripts.recording.finishing"
_FINISHING_S = 3600
_ONE_ENVIRONMENT = "Install bench-runner in the script's environment, and run it from there."


class ScriptTrains(ScriptError):
    """The script trains a model, and was stopped."""

    def __init__(self, command: ScriptCommand, startup_s: float) -> None:
        super().__init__(f"{command} trains a model.")
        self.startup_s = startup_s  # from the launch to the first backward pass


def record_script(
    command: ScriptCommand,
    store: Store,
    seconds: float | None,
    listener: Listener,
    refuses_training: bool = False,
    records_loaders: bool = False,
    records_generate: bool = True,
) -> Recording:
    """Returns the modules that can be measured, whose files are in the store. Raises ScriptError if there is none.

    With `refuses_training`, a script that trains is stopped at once, nothing is stored, and ScriptTrains is raised.
    Without `records_generate`, the modules within a call of `generate` are recorded in its place.
    """
    training_s = seconds or _TRAINING_S
    if refuses_training:  # Its first update may come only after many backward passes.
        training_s = seconds or DEFAULT_SECONDS
    asked = {
        "training_s": training_s,
        "refuses_training": refuses_training,
        "records_loaders": records_loaders,
        "records_generate": records_generate,
    }
    options = RunOptions(
        agent="bench_runner.scripts.recording.inside.agent:RecordingAgent",
        agent_options=_agent_options() | asked,
        seconds=seconds or DEFAULT_SECONDS,
        seed=_SEED,
    )
    refuse_unusable(store.modules_dir / "new")  # The folder is made only afterwards, so that the script cannot meet it.
    listener.began("recording the script")
    with run_script(command, options, listener) as run:
        startups_s = [result["training_startup_s"] for result in run.results if "training_startup_s" in result]
        if startups_s:
            raise ScriptTrains(command, max(startups_s))
        for result in run.results:
            if result["obstacle"]:
                raise ScriptError(
                    f"{result['python']} cannot be recorded, since {result['obstacle']}. {_ONE_ENVIRONMENT}"
                )
        candidates = [Candidate.from_json(fields) for result in run.results for fields in result["candidates"]]
        chosen, left_out = _choose(candidates)
        results = _finish(chosen, command, run, store, listener)
    store.hide_from_git()

    stored = []
    for candidate, result in zip(chosen, results, strict=True):
        if result.obstacle:
            left_out.append(f"{candidate.subject} {result.obstacle}.")
        else:
            stored.append((candidate, result))
    pythons = {result["python"] for result in run.results}
    if any(result.has_failed for result in results) and not all(map(_is_ours, pythons)):
        left_out.append(f"The script runs in another environment, {os.path.normpath(min(pythons))}. {_ONE_ENVIRONMENT}")
    if not stored:
        reasons = left_out or ["It calls only losses, activations and other layers without weights."]
        raise ScriptError("\n  ".join([f"No module of {command} can be measured.", *reasons]))
    left_out += [warning for candidate, _ in stored for warning in candidate.warnings]
    return Recording(
        modules=_described(_without_copies(stored)),
        left_out=list(dict.fromkeys(left_out)),
        has_finished=run.ending is Ending.FINISHED,
        startup_s=min(result["startup_s"] for result in run.results),
        wall_s=run.wall_s - max(result["overhead_s"] for result in run.results),
    )


def _agent_options() -> dict[str, Any]:
    cloudpickle = importlib.util.find_spec("cloudpickle")
    return {
        "python_release": "{}.{}".format(*sys.version_info),
        "cloudpickle": cloudpickle and cloudpickle.origin,
        "seed": _SEED,
        "thread_variables": {name: os.environ.get(name) for name in THREAD_VARIABLES},
    }


def _is_ours(python: str) -> bool:
    return Path(python).parent == Path(sys.executable).parent


def _choose(candidates: list[Candidate]) -> tuple[list[Candidate], list[str]]:
    """Returns those that take enough of the time, in the script's order, and a sentence for each that is left out."""
    whole = [candidate for candidate in candidates if not candidate.was_looked_into]
    times_s = [candidate.time_s for candidate in whole]
    least_s = min(_LEAST_SHARE * sum(times_s), max(times_s, default=0) / 2)  # Many layers may each have a small share.
    recorded = sorted((each for each in whole if not each.obstacle), key=lambda each: each.time_s, reverse=True)
    costly = [each for each in recorded if each.time_s >= least_s]
    chosen = [candidate for candidate in candidates if candidate in costly[:MAX_RECORDED_MODULES]]

    left_out = []
    parted = {candidate.within for candidate in chosen}
    for candidate in candidates:
        if not candidate.obstacle or (candidate.within and candidate.was_looked_into):
            continue
        sentence = f"{candidate.subject} {candidate.obstacle}"
        is_negligible = candidate.calls and candidate.time_s < least_s
        if f"{candidate.class_name}.{candidate.method}" in parted:
            left_out.append(f"{sentence}, so the modules within it are measured in its place.")
        elif not is_negligible and (candidate.method == "forward" or candidate.generates or not chosen):
            left_out.append(f"{sentence}.")
    if len(costly) > MAX_RECORDED_MODULES:
        left_out.append(f"Only the costliest {MAX_RECORDED_MODULES} of {len(costly):,} modules are measured.")
    return chosen, left_out


def _finish(
    candidates: list[Candidate], command: ScriptCommand, recorded: ScriptRun, store: Store, listener: Listener
) -> list[Finished]:
    """Has another process prove each candidate, in a sandbox too, and stores what that has written for them."""
    if not candidates:
        return []
    request = Path(str(candidates[0].folder), "request.json")  # It may be too long for a command line.
    outputs = list(map(str, recorded.written))
    request.write_text(json.dumps({"candidates": list(map(asdict, candidates)), "outputs": outputs}))
    code = f"import sys; sys.path += {sys.path!r}; import torch, {_FINISHING}; {_FINISHING}.Finisher.started.run()"
    options = RunOptions(agent=f"{_FINISHING}:Finisher", agent_options={"request": str(request)}, seconds=_FINISHING_S)
    finishing = _Finishing((sys.executable, "-P", "-c", code), command.folder)
    with run_script(finishing, options, listener) as run:
        if run.ending is not Ending.FINISHED:
            raise ScriptError(f"The recorded modules did not get through their first calls in {_FINISHING_S} s.")
        for file in run.folder.iterdir():
            with replacing(store.modules_dir / file.name) as temporary:
                shutil.copyfile(file, temporary)
    (results,) = run.results
    return [Finished.from_json(result, store.modules_dir) for result in results]


class _Finishing(ScriptCommand):
    def __str__(self) -> str:
        return "the recording's check"


def _without_copies(stored: list[tuple[Candidate, Finished]]) -> list[tuple[Candidate, Finished]]:
    """Joins modules of the same content, as those of several processes, since one export serves them all."""
    by_digest: dict[str | None, tuple[Candidate, Finished]] = {}
    for candidate, result in stored:
        if result.module_digest in by_digest:
            first, first_result = by_digest[result.module_digest]
            candidate = replace(first, calls=first.calls + candidate.calls, time_s=first.time_s + candidate.time_s)
            result = first_result
        by_digest[result.module_digest] = (candidate, result)
    return list(by_digest.values())


def _described(stored: list[tuple[Candidate, Finished]]) -> list[RecordedModule]:
    """Returns the modules, the costliest first. They are numbered in the script's order, which no timing changes."""
    class_names = [re.sub(r"[^\w-]", "_", candidate.class_name) for candidate, _ in stored]
    numbers: Counter[str] = Counter()
    modules = []
    for name, (candidate, result) in zip(class_names, stored, strict=True):
        assert candidate.setting is not None and result.file is not None
        if class_names.count(name) > 1:
            numbers[name] += 1
            name = f"{name}-{numbers[name]}"
        module = RecordedModule(
            name=name,
            overrides=[*overrides.model_overrides(result.file, name), *overrides.place_overrides(candidate.setting)],
            place=candidate.place,
            calls=candidate.calls,
            time_s=candidate.time_s,
            is_trained=candidate.has_backward or candidate.has_changed,
            has_unseeded_weights=candidate.has_unseeded_weights,
            setting=overrides.setting_overrides(candidate.setting),
            training=overrides.training_overrides(candidate, result.returns_loss),
            generates=candidate.generates,
            within=candidate.within,
            loader=result.loader,
        )
        modules.append(module)
    return sorted(modules, key=lambda module: module.time_s, reverse=True)
