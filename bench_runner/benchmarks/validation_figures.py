"""Turns what each rank added up in `validate` into the figures of the whole data set."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from bench_runner.core.columns import Figures


def quality_columns(tallies: Sequence[dict[str, Any]]) -> Figures:
    """Each rank counts by how much it saw."""

    def total(name: str) -> float:
        return float(sum(tally.get(name, 0) for tally in tallies))

    values: dict[str, Any] = {"loss": total("loss") / total("loss_weight") if total("loss_weight") else None}
    if any("right" in tally for tally in tallies):
        values["top1_accuracy"] = total("right") / total("loss_weight")
    if overlaps := [tally["overlaps"] for tally in tallies if "overlaps" in tally]:
        right, union = ([sum(counts) for counts in zip(*(own[row] for own in overlaps), strict=True)] for row in (0, 1))
        values["iou_by_class"] = [
            shared / all_of if all_of else None for shared, all_of in zip(right, union, strict=True)
        ]
        present = [iou for iou in values["iou_by_class"] if iou is not None]
        values["miou"] = fmean(present) if present else None
    if tracks := dict(sorted(pair for tally in tallies for pair in tally.get("sdr", {}).items())):
        sources = {name: fmean(own[name] for own in tracks.values()) for name in next(iter(tracks.values()))}
        values |= {"sdr_by_track": tracks, "sdr_by_source": sources, "sdr_db": fmean(sources.values())}
        values["cut_tracks"] = int(total("cut_tracks"))
    return values
