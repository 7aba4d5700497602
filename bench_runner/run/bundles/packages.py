"""The versions of the packages that a bundle's experiments use. Where a package was installed from is never read."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import metadata

from bench_runner.core.row import Row
from bench_runner.store.differences import Changes

_IMPORT = re.compile(rb"^[ \t]*(?:import|from)[ \t]+(\w+)", re.MULTILINE)


def package_versions(rows: Iterable[Row], modules: Iterable[bytes]) -> dict[str, str]:
    """Returns the versions that the rows recorded, and today's of the other packages that these modules import."""
    imported = {name.decode() for source in modules for name in _IMPORT.findall(source)}
    versions = {}
    if imported:
        distributions = metadata.packages_distributions()
        for package in {package for name in imported for package in distributions.get(name, ())}:
            versions[_normal(package)] = metadata.version(package)
    for row in rows:
        versions |= recorded_versions(row)
    return dict(sorted(versions.items()))


def recorded_versions(row: Row) -> dict[str, str]:
    versions = {"torch": row["torch_version"], "bench-runner": row["bench_runner_version"], **(row["libraries"] or {})}
    return {_normal(package): version for package, version in versions.items() if version}


def changed_packages(theirs: Mapping[str, str], rows: Iterable[Row]) -> Changes:
    """Returns the packages that this Python lacks or has in another version, but for those that the rows record."""
    recorded = {package for row in rows for package in recorded_versions(row)}
    changes: Changes = {}
    for package in sorted(theirs.keys() - recorded):
        ours = None
        with suppress(metadata.PackageNotFoundError, ValueError):
            ours = metadata.version(package)
        if ours != theirs[package]:
            changes[package] = (theirs[package], ours)
    return changes


def _normal(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()
