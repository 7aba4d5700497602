"""Says which of a data set's files are not read, and why."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

from bench_runner.config.listing import NOTES, Listing


def names_with_suffix(listing: Listing, suffixes: tuple[str, ...]) -> list[str]:
    """The names with these suffixes. Broken links count, so that they change neither the classes nor the sources."""
    return sorted(name for name in (*listing.files, *listing.broken) if name.lower().endswith(suffixes))


def left_out(
    listing: Listing, suffixes: tuple[str, ...], *, used: Collection[str], within: tuple[str, ...], why: str
) -> Iterator[str]:
    """Yields a warning for each reason that files are left out for.

    Only files in the folders `within` count. `why` is the reason for a file that has one of the suffixes.
    """
    by_reason: dict[str, list[str]] = defaultdict(list)
    for name in listing.broken:
        by_reason["A link leads nowhere"].append(name)
    for name in listing.hidden:
        if name.lower().endswith((*suffixes, "/")):
            by_reason["A name is hidden by its leading dot"].append(name)
    for name in listing.files:
        if name in used:
            continue
        suffix = PurePosixPath(name).suffix.lower()
        if suffix in suffixes:
            by_reason[why].append(name)
        elif suffix not in NOTES:
            by_reason["A file is of a kind that is not read"].append(name)
    for reason, all_names in by_reason.items():
        names = [name for name in all_names if name.startswith(within)]
        if len(names) == 1:
            yield f"{reason}, so {names[0]} is left out of the data set."
        elif names:
            yield f"{reason}, so {names[0]} and {len(names) - 1:,} more like it are left out of the data set."
