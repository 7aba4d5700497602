"""What a search keeps in its sweep's folder: the question, so that it can go on, and in the end the answer."""

from contextlib import suppress
from dataclasses import asdict, dataclass

from bench_runner.config.setting import SETTING
from bench_runner.core.tree import Tree
from bench_runner.memory.need import device_memory, memory_needed
from bench_runner.store import fast_json
from bench_runner.store.json_files import DamagedFile, names_in, read_json, write_json
from bench_runner.store.store import Store
from bench_runner.store.submission import Activity
from bench_runner.store.sweep import Sweep, current_user
from bench_runner.tuning.candidates import Candidate
from bench_runner.tuning.front import Point
from bench_runner.tuning.options import Search
from bench_runner.tuning.search import Tuning

_QUESTION, _ANSWER = "search.json", "tuning.json"
_RECENT = 50  # sweeps, among which an unfinished search is looked for
_OF_A_POINT = (
    *("signature", "run_id", "batch_size", "chunk_size", *SETTING, "variant"),
    *("throughput", "time_p99_s", "peak_memory_bytes", "speedup", "verdict", "verification"),
    *("realtime_factor", "relative_error", "snr_db", "label_agreement", "cosine_similarity"),
)


@dataclass(frozen=True)
class Found:
    tuning: Tuning
    scores: dict[str, Tree]  # by run
    hints: list[str]
    spent_s: float


def save_question(sweep: Sweep, search: Search) -> None:
    write_json(sweep.folder / _QUESTION, {"search": asdict(search)})


def open_question(sweep: Sweep) -> Search | None:
    """The search of a sweep that has no answer yet."""
    names = names_in(sweep.folder)
    if _QUESTION not in names or _ANSWER in names:
        return None
    return Search.from_plain(read_json(sweep.folder / _QUESTION, ("search",))["search"])


def unfinished(store: Store, search: Search) -> Sweep | None:
    """The user's interrupted sweep of the same search. Its budget and its folder may differ."""

    def essence(one: Search) -> Tree:
        return dict(
            fast_json.loads(
                fast_json.dumps(asdict(one) | dict.fromkeys(("budget_s", "out", "untrained", "keep_samples"))).encode()
            )
        )

    for name in reversed(names_in(store.sweeps_dir)[-_RECENT:]):
        with suppress(DamagedFile):
            sweep = Sweep.load(store.sweeps_dir / name)
            earlier = sweep.owner == current_user() and open_question(sweep)
            if earlier and essence(earlier) == essence(search) and not Activity.of(sweep).is_live:
                return sweep
    return None


def save_answer(sweep: Sweep, search: Search, found: Found) -> None:
    tuning = found.tuning

    def of_setting(candidate: Candidate) -> Tree:
        sizes = {"smallest": candidate.smallest, "largest": candidate.largest, "quickest_at": candidate.best}
        sizes = {name: size and size * search.step for name, size in sizes.items()}
        return {"setting": candidate.name, "probes": len(candidate.probes), **sizes, "dropped": candidate.dropped}

    def of_point(point: Point) -> Tree:
        figures = {name: point.row[name] for name in _OF_A_POINT} | {"speedup": point.gain}
        figures |= {
            "memory_bytes": device_memory(point.row),
            "needed_bytes": memory_needed(point.row),
            "score": found.scores.get(point.row["run_id"]),
        }
        objection = point.objection
        return {
            "setting": point.name,
            **figures,
            "is_own": point is tuning.own and search.has_own,
            "beyond": point.beyond,
            "objection": objection and objection.reason,
            "takes": objection and (objection.as_flags() or objection.remedy),
        }

    answer = {
        "best": tuning.winner and {name: tuning.winner[name] for name in _OF_A_POINT},
        "settings": [of_setting(one) for one in tuning.candidates if not one.skipped],
        "skipped": {one.name: one.skipped for one in tuning.candidates if one.skipped},
        "front": list(map(of_point, tuning.front)),
        "note": tuning.note or None,
        "hints": found.hints,
        "elapsed_s": found.spent_s,
    }
    write_json(sweep.folder / _ANSWER, {"sweep_id": sweep.id, "over": search.key, **answer})


def answer_of(sweep: Sweep) -> Tree | None:
    """What the search of this sweep found, once it has ended."""
    if _ANSWER not in names_in(sweep.folder):
        return None
    answer = read_json(sweep.folder / _ANSWER, ("best", "settings", "note"))
    del answer["format"]
    return answer
