"""What a search keeps in its sweep's folder: its plan, so that it can be resumed, and in the end its answer."""

import json
from contextlib import suppress
from dataclasses import asdict, fields, replace

from bench_runner.config.experiment import Experiment
from bench_runner.config.setting import SETTING
from bench_runner.core.row import Row, value_of
from bench_runner.core.tree import Tree
from bench_runner.memory.need import device_memory, memory_needed
from bench_runner.store.json_files import DamagedFile, names_in, read_json, write_json
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity
from bench_runner.store.sweep import Sweep, current_user
from bench_runner.tuning.batches import LargerBatch
from bench_runner.tuning.candidates import Candidate
from bench_runner.tuning.front import Point
from bench_runner.tuning.limits import Limits
from bench_runner.tuning.plan import SearchPlan
from bench_runner.tuning.result import TuneResult

_PLAN_FILE = "search.json"
_ANSWER_FILE = "tuning.json"
_NAMES_IN_JSON = {"plans_memory": "may_mix", "has_users_setting": "has_own"}  # of the plan's fields, where they differ
_RECENT_SWEEPS = 50  # among which an interrupted search is looked for
_POINT_COLUMNS = (
    *("signature", "run_id", "batch_size", "chunk_size", *SETTING, "variant"),
    *("throughput", "time_p99_s", "peak_memory_bytes", "speedup", "verdict", "verification"),
    *("realtime_factor", "relative_error", "snr_db", "label_agreement", "cosine_similarity"),
    *("neighbour_agreement", "box_agreement", "calls", "call_median_s", "call_p99_s", "by_size"),
    *("verified_steps", "curve_deviation", "curve_spread", "curve_data"),
    *("decoding", "first_token_s", "tokens_per_s", "text_agreement", "word_error", "verified_texts"),
    *("true_word_error", "true_word_error_change"),
)


def plan_to_json(plan: SearchPlan) -> Tree:
    return {_NAMES_IN_JSON.get(name, name): value for name, value in asdict(plan).items()}


def plan_from_json(stored: Tree) -> SearchPlan:
    """Returns a stored plan. A field that it lacks gets its default."""
    values = {}
    for field in fields(SearchPlan):
        stored_name = _NAMES_IN_JSON.get(field.name, field.name)
        if stored_name in stored:
            values[field.name] = stored[stored_name]
    values["experiments"] = [Experiment(**experiment) for experiment in stored["experiments"]]
    values["limits"] = Limits(**stored["limits"])
    return SearchPlan(**values)


def save_plan(sweep: Sweep, plan: SearchPlan) -> None:
    write_json(sweep.folder / _PLAN_FILE, {"search": plan_to_json(plan)})


def unfinished_search(sweep: Sweep) -> SearchPlan | None:
    """Returns the plan of a sweep's search, if it is a search and has no answer yet."""
    names = names_in(sweep.folder)
    if _PLAN_FILE not in names or _ANSWER_FILE in names:
        return None
    return plan_from_json(read_json(sweep.folder / _PLAN_FILE, ("search",))["search"])


def find_interrupted(store: Store, plan: SearchPlan) -> Sweep | None:
    """Returns the user's latest interrupted sweep of the same search. Its budget and its export may differ."""
    for name in reversed(names_in(store.sweeps_dir)[-_RECENT_SWEEPS:]):
        with suppress(DamagedFile):
            sweep = Sweep.load(store.sweeps_dir / name)
            if sweep.owner != current_user():
                continue
            earlier = unfinished_search(sweep)
            if earlier and _identity_of(earlier) == _identity_of(plan) and not Activity.of(sweep).is_live:
                return sweep
    return None


def _identity_of(plan: SearchPlan) -> object:
    """Returns what makes two plans the same search, as it would be read back from JSON."""
    search_only = replace(plan, budget_s=None, out=None, untrained=False, keep_samples=False, extends_claim=False)
    return json.loads(json.dumps(plan_to_json(search_only)))


def save_answer(sweep: Sweep, plan: SearchPlan, result: TuneResult) -> None:
    """Writes the object that `tune --format json` prints."""
    answer = {
        "sweep_id": sweep.id,
        "benchmark": plan.benchmark,
        "over": None if plan.is_replay else plan.key,
        "best": _point_columns(result.winner) if result.winner else None,
        "settings": [_candidate_json(candidate, plan) for candidate in result.candidates if not candidate.skipped],
        "skipped": {candidate.name: candidate.skipped.value for candidate in result.candidates if candidate.skipped},
        "front": [_point_json(point, plan, result) for point in result.front],
        "batches": [_batch_json(batch) for batch in result.batches],
        "note": result.note or None,
        "hints": list(result.hints),
        "elapsed_s": result.elapsed_s,
    }
    write_json(sweep.folder / _ANSWER_FILE, answer)


def answer_of(sweep: Sweep) -> Tree | None:
    """Returns what the search of this sweep found, once it has ended."""
    if _ANSWER_FILE not in names_in(sweep.folder):
        return None
    answer = read_json(sweep.folder / _ANSWER_FILE, ("best", "settings", "note"))
    del answer["format"]
    return answer


def _point_columns(row: Row) -> Tree:
    columns = {name: value_of(row, name) for name in _POINT_COLUMNS}
    optimize = row["config"]["optimize"]
    return columns | {"by_length": bool(optimize.get("by_length")), "routes": optimize.get("routes")}


def _batch_json(batch: LargerBatch) -> Tree:
    return _point_columns(batch.row) | {"setting": batch.name, "gain": batch.gain, "beyond": batch.beyond}


def _candidate_json(candidate: Candidate, plan: SearchPlan) -> Tree:
    def size(steps: int | None) -> int | None:
        if steps is None or plan.is_replay:
            return None
        return steps * plan.step

    return {
        "setting": candidate.name,
        "probes": len(candidate.probes),
        "smallest": size(candidate.smallest),
        "largest": size(candidate.largest),
        "quickest_at": size(candidate.best),
        "dropped": candidate.dropped and candidate.dropped.text,
    }


def _point_json(point: Point, plan: SearchPlan, result: TuneResult) -> Tree:
    score = result.scores.get(point.row["run_id"])
    objection = point.objection
    return {
        "setting": point.name,
        **_point_columns(point.row),
        "speedup": point.gain,
        "memory_bytes": device_memory(point.row),
        "needed_bytes": memory_needed(point.row),
        "score": score and asdict(score),
        "is_own": point is result.baseline and plan.has_users_setting,
        "beyond": point.beyond,
        "objection": objection and objection.reason,
        "takes": objection and (objection.as_flags() or objection.remedy),
    }
