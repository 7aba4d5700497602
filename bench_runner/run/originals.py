"""Finds what `reproduce` replays: stored configs, and the rows to set the new figures beside."""

from dataclasses import dataclass
from pathlib import Path

from bench_runner.config import keys
from bench_runner.config.keys import keys_of
from bench_runner.config.planning.groups import paths_of
from bench_runner.config.roles import Role
from bench_runner.config.signature import signature as signature_of
from bench_runner.config.validation import validate
from bench_runner.config.variants import with_its_original
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.core.tree import Tree
from bench_runner.devices.spec import kind_of
from bench_runner.store.differences import swept_over_paths
from bench_runner.store.json_files import DamagedFile
from bench_runner.store.rows import signature_rows, sweep_rows
from bench_runner.store.selection import named_in
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep


@dataclass(frozen=True)
class Original:
    plain: Tree
    rows: list[Row]  # the latest of each benchmark; none if it never ran

    @property
    def replayed(self) -> Tree:
        """`auto` becomes the kind of device that it came to, so that a GPU's figure is not rerun on a CPU."""
        devices, plain = [row["device"] for row in self.rows if row["device"]], self.plain | {"snapshot": None}
        if not devices:
            return plain
        return plain | {"device": max(map(kind_of, devices), key=lambda kind: kind.is_accelerator).name}

    @property
    def snapshot(self) -> str | None:
        """That of its latest run, or else the one that it was queued with."""
        recorded = [row["snapshot"] for row in self.rows if row["run_id"]]
        return recorded[-1] if recorded else self.plain.get("snapshot")


def from_store(store: Store, reference: str, is_trusted: bool = False) -> list[Original]:
    """What was imported is as little trusted as the file that it came from."""
    found = store.find(reference)
    if isinstance(found, Sweep) and found.imported:
        return trusted_from_rows(sweep_rows(store, found), None, Path(found.imported), is_trusted)
    if isinstance(found, Sweep):
        rows: dict[int, list[Row]] = {}
        for row in sweep_rows(store, found):
            rows.setdefault(row["position"], []).append(row)
        return [Original(e.plain, rows.get(position, [])) for position, e in enumerate(found.experiments)]
    every = signature_rows(store, found)
    history = [row for row in every if not row["imported_from"]]
    if every and not history and not store.has_experiment(found):
        return trusted_from_rows(every, found, Path(every[-1]["imported_from"]), is_trusted)
    try:
        return [Original(store.load_experiment(found).plain, _latest(history))]
    except DamagedFile as error:
        if not history:
            raise
        store.note_damage(error)
        return [Original(history[-1]["config"], _latest(history))]


def from_rows(rows: list[Row], reference: str | None, source: Path) -> list[Original]:
    """From someone else's table. With no reference, all of its experiments."""
    if not rows:
        raise UsageError(f"{source} has no rows.")
    rows = sorted(rows, key=lambda row: row["started_at"] or "")
    if reference is not None:
        found, rows = named_in(rows, reference, source)
    by_paths = set() if reference and found == rows[0]["signature"] else swept_over_paths(rows)
    histories: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        paths = paths_of(row["config"]) if row["signature"] in by_paths else ""
        histories.setdefault((row["signature"], paths), []).append(row)
    return [Original(checked_config(history[-1], source), _latest(history)) for history in histories.values()]


def trusted_from_rows(rows: list[Row], reference: str | None, source: Path, is_trusted: bool) -> list[Original]:
    originals = from_rows(rows, reference, source)
    require_trust([original.plain for original in originals], source, is_trusted)
    return originals


def code_named_by(plain: Tree) -> list[str]:
    """The settings that would run code other than bench-runner's own model sources."""
    named = (f"{key}={tree.get(own, key)}" for own in with_its_original(plain) for key in keys.runs_code(own))
    return list(dict.fromkeys(named))


def require_trust(plains: list[Tree], source: Path, is_trusted: bool) -> None:
    code = dict.fromkeys(line for plain in plains for line in code_named_by(plain))
    if code and not is_trusted:
        listed = "".join(f"  {line}\n" for line in code)
        raise UsageError(f"{source} names code to run:\n{listed}If you trust the file and that code, add --trust.")


def _latest(history: list[Row]) -> list[Row]:
    """The rows of the last sweep position that ran, so that they share a device."""
    ran = [row for row in history if row["run_id"]]
    place = [(row["sweep_id"], row["position"]) for row in ran]
    return [row for row, own in zip(ran, place, strict=True) if own == place[-1]]


def checked_config(row: Row, source: Path) -> Tree:
    try:
        plain = validate(row["config"] if isinstance(row["config"], dict) else {}).plain()
    except UsageError as error:
        raise UsageError(f"{source}: the config of {row['signature']} cannot be used. {error}") from None
    if (
        not set(plain["pins"]) <= {*keys_of(plain).having(Role.PIN), "verify.input"}
        or signature_of(plain) != row["signature"]
    ):
        raise UsageError(f"{source}: the config of {row['signature']} does not give that signature.")
    plain["launcher"] = {"kind": "local"}  # Its setup lines are shell code.
    if "verify.input" not in plain["pins"]:  # as it is where int8 was calibrated on it
        plain["verify"]["input"] = None
    return plain | {"workdir": None, "save_artifact": False}
