"""Turns what each rank added up in `validate` into the figures of the whole data set."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from bench_runner.core.columns import Figures


def quality_columns(tallies: Sequence[dict[str, Any]]) -> Figures:
    """Returns the loss and the task's scores. Each rank counts by how much it saw."""

    def total(name: str) -> float:
        return float(sum(tally.get(name, 0) for tally in tallies))

    columns: Figures = {"loss": total("loss") / total("loss_weight") if total("loss_weight") else None}
    if any("right" in tally for tally in tallies):
        columns["top1_accuracy"] = total("right") / total("loss_weight")
    overlaps = [tally["overlaps"] for tally in tallies if "overlaps" in tally]
    if overlaps:
        columns |= _iou_columns(overlaps)
    tracks = dict(sorted(pair for tally in tallies for pair in tally.get("sdr", {}).items()))
    if tracks:
        columns |= _sdr_columns(tracks)
        columns["cut_tracks"] = int(total("cut_tracks"))
    return columns


def _iou_columns(overlaps: list[list[list[int]]]) -> Figures:
    """`overlaps` has each rank's intersections and unions, by class."""
    intersections = [sum(counts) for counts in zip(*(of_rank[0] for of_rank in overlaps), strict=True)]
    unions = [sum(counts) for counts in zip(*(of_rank[1] for of_rank in overlaps), strict=True)]
    by_class = [shared / union if union else None for shared, union in zip(intersections, unions, strict=True)]
    present = [iou for iou in by_class if iou is not None]
    return {"iou_by_class": by_class, "miou": fmean(present) if present else None}


def _sdr_columns(tracks: dict[str, dict[str, float]]) -> Figures:
    """`tracks` has each track's SDR, by source."""
    sources = next(iter(tracks.values()))
    by_source = {source: fmean(track[source] for track in tracks.values()) for source in sources}
    return {"sdr_by_track": tracks, "sdr_by_source": by_source, "sdr_db": fmean(by_source.values())}
