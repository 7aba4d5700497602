"""The two sides of a comparison as they were typed, and whose code each is to run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bench_runner.comparing.checkouts import (
    checkout_at_hand,
    in_checkout,
    require_user_code,
    stored_checkout,
    with_files_from,
)
from bench_runner.comparing.commits import Repository
from bench_runner.comparing.origin import Origin
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree

LIVE_BUDGET_S = 20.0
GATE_BUDGET_S = 45.0


@dataclass(frozen=True)
class Side:
    """A or B: a signature, run, sweep or parquet file, and for a live comparison where its code comes from."""

    name: str
    device: str | None = None
    checkout: Path | None = None
    python: str | None = None
    ref: str | None = None

    @property
    def names_code(self) -> bool:
        return self.checkout is not None or self.ref is not None

    def as_flags(self, letter: str) -> list[str]:
        """The flags of `compare` that describe this side."""
        values = {"device": self.device, "checkout": self.checkout, "python": self.python, "ref": self.ref}
        return [f"--{letter}-{name}={value}" for name, value in values.items() if value is not None]


@dataclass(frozen=True)
class CompareOptions:
    """What holds for both sides of a live comparison."""

    overrides: Sequence[str] = ()
    is_trusted: bool = False
    import_from: Sequence[str] = ()
    carried: Sequence[str] = ()
    budget_s: float = LIVE_BUDGET_S

    def as_words(self) -> list[str]:
        """The overrides and flags that give these options on the command line."""
        words = list(self.overrides)
        words += [f"--import-from={name}" for name in self.import_from]
        words += [f"--carry={name}" for name in self.carried]
        if self.is_trusted:
            words.append("--trust")
        return words


@dataclass(frozen=True)
class LiveRow:
    """A stored row that is to be measured again. Its config says what to run, and how carefully."""

    row: Row
    origin: Origin | None = None  # None if neither side names its code

    def as_json(self) -> Tree:
        return {"row": self.row, "origin": self.origin and self.origin.as_json()}

    @classmethod
    def from_json(cls, content: Tree) -> "LiveRow":
        return cls(content["row"], content["origin"] and Origin.from_json(content["origin"]))


def with_origins(row_a: Row, row_b: Row, sides: Sequence[Side], options: CompareOptions) -> tuple[LiveRow, LiveRow]:
    """Points each row at the checkout or commit of its side."""
    a, b = sides
    top_a = _checkout_for(row_a, a, other=b)
    top_b = _checkout_for(row_b, b, other=a)
    if _what_runs(row_a, a, top_a) == _what_runs(row_b, b, top_b):
        for letter, side in zip("ab", sides, strict=True):
            if not side.names_code:
                raise UsageError(
                    f"Both sides would run the code in {top_a}. Add --{letter}-checkout or --{letter}-ref."
                )
    for name in options.import_from:
        leaves_checkout = Path(name).is_absolute() or ".." in Path(name).parts
        if leaves_checkout or not ((top_a / name).is_dir() or (top_b / name).is_dir()):
            raise UsageError(f"--import-from takes a folder from the top of {top_a}, such as src, not {name}.")
    checkouts = (top_a, top_b, stored_checkout(row_a["config"]), stored_checkout(row_b["config"]))
    return _with_origin(row_a, a, top_a, checkouts, options), _with_origin(row_b, b, top_b, checkouts, options)


def _what_runs(row: Row, side: Side, top: Path) -> tuple[object, ...]:
    return row["signature"], row["config"]["device"], top, side.ref, side.python


def _with_origin(row: Row, side: Side, top: Path, checkouts: tuple[Path, ...], options: CompareOptions) -> LiveRow:
    origin = Origin(top, is_named=side.names_code, other_checkouts=checkouts, import_from=tuple(options.import_from))
    plain = row["config"]
    if side.ref is not None:
        if not (top / ".git").exists():
            raise UsageError(f"The model's code in {top} is in no git repository, so {side.ref} names nothing.")
        commit = Repository(top).resolve(side.ref)
        carried = tuple(_carried_file(name, top) for name in options.carried)
        origin = replace(origin, commit=commit, ref=side.ref, carried=carried)
    elif side.checkout or top != stored_checkout(plain):
        plain = in_checkout(plain, top)
    # Also for a commit, since the stored files may be gone. The commit's files come once it is unpacked.
    plain = with_files_from(top, plain, checkouts)
    return LiveRow(row | {"config": plain}, origin)


def _checkout_for(row: Row, side: Side, other: Side) -> Path:
    """The top of the checkout that a side runs.

    A side that names no code takes the stored checkout, or the one at hand if the other side has taken that.
    """
    if side.names_code:
        require_user_code(row["config"])
    if side.checkout:
        top = side.checkout.expanduser().resolve()
        if not top.is_dir():
            raise UsageError(f"{top} is not a folder.")
        return top
    stored = stored_checkout(row["config"])
    is_free = other.ref is None and other.checkout and other.checkout.expanduser().resolve() != stored
    if side.ref is None and is_free and stored.is_dir():
        return stored
    return checkout_at_hand(row["config"])


def _carried_file(name: str, top: Path) -> str:
    """The file's path from the top of the checkout. It may be typed from there, or from the current folder."""
    for folder in (top, Path.cwd().resolve()):
        path = Path(os.path.normpath(folder / name))
        if path.is_file() and path.is_relative_to(top):
            return str(path.relative_to(top))
    raise UsageError(f"--carry takes a file of {top}, and {name} is none.")
