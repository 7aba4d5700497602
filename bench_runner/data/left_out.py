"""Says which of a data set's files are not read, and why."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from bench_runner.config.listing import Listing

# Notes, labels and scripts, which nobody expects to be read as items.
_NOTES = {"", ".txt", ".md", ".rst", ".pdf", ".html", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml"}
_NOTES |= {".log", ".py", ".sh", ".ipynb", ".md5", ".sha256"}


def of_kind(listing: Listing, suffixes: tuple[str, ...]) -> list[str]:
    """With the broken links, so that one does not change which classes or sources there are."""
    return sorted(name for name in (*listing.files, *listing.broken) if name.lower().endswith(suffixes))


def left_out(
    listing: Listing, suffixes: tuple[str, ...], used: Collection[str], within: tuple[str, ...], why: str
) -> Iterator[str]:
    """A warning for each reason. `within` has the folders that were read, and `why` is for a readable file there."""
    by_reason: dict[str, list[str]] = defaultdict(list)
    for name in listing.broken:
        by_reason["A link leads nowhere"].append(name)
    for name in listing.hidden:
        if name.lower().endswith((*suffixes, "/")):
            by_reason["A name is hidden by its leading dot"].append(name)
    for name in listing.files:
        if name not in used and (suffix := PurePosixPath(name).suffix.lower()) not in _NOTES:
            by_reason[why if suffix in suffixes else "A file is of a kind that is not read"].append(name)
    for reason, names in by_reason.items():
        if own := [name for name in names if name.startswith(within)]:
            others = f" and {len(own) - 1:,} more like it are" if len(own) > 1 else " is"
            yield f"{reason}, so {own[0]}{others} left out of the data set."
