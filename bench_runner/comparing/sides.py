"""The two sides of a comparison as they were typed, and whose code each is to run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench_runner.comparing.checkouts import (
    Origin,
    checkout_at_hand,
    in_checkout,
    require_own_code,
    stored_checkout,
    with_own_files,
)
from bench_runner.comparing.commits import Repository
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row

LIVE_BUDGET_S, GATE_BUDGET_S = 20.0, 45.0


@dataclass(frozen=True)
class Party:
    """One side: a signature, run, sweep or parquet file, and for a live comparison where its code comes from."""

    name: str
    device: str | None = None
    checkout: Path | None = None
    python: str | None = None
    ref: str | None = None

    @property
    def names_code(self) -> bool:
        return self.checkout is not None or self.ref is not None


@dataclass(frozen=True)
class CompareOptions:
    """What holds for both sides of a live comparison."""

    overrides: Sequence[str] = ()
    is_trusted: bool = False
    import_from: Sequence[str] = ()
    carried: Sequence[str] = ()
    budget_s: float = LIVE_BUDGET_S


def with_origins(rows: tuple[Row, Row], parties: Sequence[Party], terms: CompareOptions) -> tuple[Row, Row]:
    a, b = parties
    tops = [_top_of(rows[0], a, b), _top_of(rows[1], b, a)]
    whats = [
        (row["signature"], row["config"]["device"], top, party.ref, party.python)
        for row, top, party in zip(rows, tops, parties, strict=True)
    ]
    if whats[0] == whats[1] and (
        unnamed := [side for side, one in zip("ab", parties, strict=True) if not one.names_code]
    ):
        raise UsageError(
            f"Both sides would run the code in {tops[0]}. Add --{unnamed[0]}-checkout or --{unnamed[0]}-ref."
        )
    for name in terms.import_from:
        if Path(name).is_absolute() or ".." in Path(name).parts or not any((top / name).is_dir() for top in tops):
            raise UsageError(f"--import-from takes a folder from the top of {tops[0]}, such as src, not {name}.")
    rivals, placed = (*tops, *(stored_checkout(row["config"]) for row in rows)), []
    for row, party, top in zip(rows, parties, tops, strict=True):
        origin = Origin(top, is_named=party.names_code, rivals=rivals, import_from=tuple(terms.import_from))
        plain = row["config"]
        if party.ref is not None:
            if not (top / ".git").exists():
                raise UsageError(f"The model's code in {top} is in no git repository, so {party.ref} names nothing.")
            commit = Repository(top).resolve(party.ref)
            origin = replace(origin, commit=commit, ref=party.ref, carried=_carried(terms.carried, top))
            plain = with_own_files(plain, rivals, top)  # The stored ones may be gone. The commit's come later.
        else:
            is_moved = party.checkout or top != stored_checkout(plain)
            plain = with_own_files(in_checkout(plain, top) if is_moved else plain, rivals, top)
        placed.append(row | {"origin": origin, "config": plain})
    return placed[0], placed[1]


def _top_of(row: Row, party: Party, other: Party) -> Path:
    """A side that names no code takes the stored checkout, or the one at hand if the other side has taken that."""
    if party.names_code:
        require_own_code(row["config"])
    if party.checkout:
        if not (top := party.checkout.expanduser().resolve()).is_dir():
            raise UsageError(f"{top} is not a folder.")
        return top
    stored = stored_checkout(row["config"])
    is_free = other.ref is None and other.checkout and other.checkout.expanduser().resolve() != stored
    return stored if party.ref is None and is_free and stored.is_dir() else checkout_at_hand(row["config"])


def _carried(names: Sequence[str], top: Path) -> tuple[str, ...]:
    """From the top of the checkout. They may be typed from there, or from the current folder."""
    found = []
    for name in names:
        paths = (Path(os.path.normpath(folder / name)) for folder in (top, Path.cwd().resolve()))
        if (path := next((one for one in paths if one.is_file() and one.is_relative_to(top)), None)) is None:
            raise UsageError(f"--carry takes a file of {top}, and {name} is none.")
        found.append(str(path.relative_to(top)))
    return tuple(found)
