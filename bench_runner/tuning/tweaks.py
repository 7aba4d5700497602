"""The changes that a search tries on top of its leader: a track's tiling, a fused optimizer and fewer threads."""

from bench_runner.benchmarks.spec import FUSABLE, TrainSpec
from bench_runner.core.row import Row
from bench_runner.store.settings import is_untrained, ran_on
from bench_runner.tuning.plan import FUSED, SearchPlan
from bench_runner.tuning.probe import Ladder
from bench_runner.tuning.song import Song

_OVERLAPS = (0.1, 0.0)


def ladders_for(plan: SearchPlan, song: Song | None, row: Row) -> list[Ladder]:
    """Returns the ladders that apply to the model and that the plan allows. `row` is any probe that has run."""
    ladders: list[Ladder] = []
    if song and not why_tiling_is_kept(song, row) and plan.config.verify.enabled:
        ladders += _tiling_ladders(song)
    options = plan.config.suite[plan.benchmark]
    if isinstance(options, TrainSpec) and options.optimizer in FUSABLE and not options.fused:
        ladders.append([{FUSED: True}])
    if not ran_on(row).is_accelerator:
        threads = row["threads"]
        ladders.append([{"threads": threads // 2**halvings} for halvings in range(1, threads.bit_length())])
    return [ladder for ladder in ladders if ladder and set(ladder[0]) <= set(plan.tweaks)]


def why_tiling_is_kept(song: Song, row: Row) -> str | None:
    """Returns a hint if the loss from another overlap, number of shifts or chunk cannot be measured."""
    not_tried = "overlap, shifts and chunk were not tried"
    if not song.config.has_samples("track"):
        return f"With no real song, {not_tried}. Give suite.track.file."
    if is_untrained(row):
        return f"Untrained weights do not show what quality is lost, so {not_tried}. Give model.checkpoint."
    if not song.shows_seams:
        return f"The song is shorter than four chunks, so {not_tried}."
    return None


def _tiling_ladders(song: Song) -> list[Ladder]:
    options = song.options
    shift_counts = sorted({options.shifts // 2, 1}, reverse=True)
    ladders: list[Ladder] = [
        [{"suite.track.shifts": count} for count in shift_counts if 0 < count < options.shifts],
        [{"suite.track.overlap": overlap} for overlap in _OVERLAPS if overlap < options.overlap],
    ]
    if not options.chunk_size:
        ladders.append([{"chunk_size": song.chunk_samples // 2}, {"chunk_size": song.chunk_samples // 4}])
    return ladders
