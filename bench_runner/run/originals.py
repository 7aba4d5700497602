"""Finds what `reproduce` replays: stored configs, and the rows to set the new figures beside."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bench_runner.config import keys
from bench_runner.config.environment import pins_a_variable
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
from bench_runner.store.differences import Changes, swept_over_paths
from bench_runner.store.json_files import DamagedFile
from bench_runner.store.rows import signature_rows, sweep_rows
from bench_runner.store.selection import named_in
from bench_runner.store.store import Store
from bench_runner.store.sweep import Sweep


@dataclass(frozen=True)
class Original:
    """A stored experiment that is to run again."""

    plain: Tree
    rows: list[Row]  # the latest of each benchmark; none if it never ran
    keeps_snapshot: bool = False  # whether it has no other code than its snapshot's, as in a bundle

    @property
    def replayed(self) -> Tree:
        """The config to run again.

        `auto` becomes the kind of device that it came to, so that a GPU's figure is not rerun on a CPU.
        """
        plain = self.plain | {"snapshot": self.snapshot if self.keeps_snapshot else None}
        devices = [row["device"] for row in self.rows if row["device"]]
        if not devices:
            return plain
        return plain | {"device": max(map(kind_of, devices), key=lambda kind: kind.is_accelerator).name}

    @property
    def snapshot(self) -> str | None:
        """The snapshot of its latest run, or else the one that it was queued with."""
        recorded = [row["snapshot"] for row in self.rows if row["run_id"]]
        if recorded:
            return recorded[-1]
        return self.plain.get("snapshot")


@dataclass(frozen=True)
class Replay:
    """What one `reproduce` is to run."""

    originals: list[Original]
    overrides: Sequence[str]  # less those that only say where a bundle's data sets are
    warnings: Sequence[str] = ()
    changed_packages: Changes = field(default_factory=dict)  # those of a bundle that no row records


def from_store(store: Store, reference: str, is_trusted: bool = False) -> list[Original]:
    """The experiments of a sweep or a signature. What was imported is as little trusted as its file."""
    sweep_or_signature = store.find(reference)
    if isinstance(sweep_or_signature, Sweep):
        return _of_sweep(store, sweep_or_signature, is_trusted)
    return _of_signature(store, sweep_or_signature, is_trusted)


def _of_sweep(store: Store, sweep: Sweep, is_trusted: bool) -> list[Original]:
    rows = sweep_rows(store, sweep)
    if sweep.imported:
        return trusted_from_rows(rows, None, Path(sweep.imported), is_trusted)
    by_position: dict[int, list[Row]] = {}
    for row in rows:
        by_position.setdefault(row["position"], []).append(row)
    return [Original(experiment.plain, by_position.get(position, [])) for position, experiment in sweep.current.items()]


def _of_signature(store: Store, signature: str, is_trusted: bool) -> list[Original]:
    rows = signature_rows(store, signature)
    measured_here = [row for row in rows if not row["imported_from"]]
    source = rows[-1]["imported_from"] if rows else None
    if source and not measured_here and not store.has_experiment(signature):
        return trusted_from_rows(rows, signature, Path(source), is_trusted)
    try:
        plain = store.load_experiment(signature).plain
    except DamagedFile as error:
        if not measured_here:
            raise
        store.note_damage(error)
        plain = measured_here[-1]["config"]
    return [Original(plain, _latest(measured_here))]


def from_rows(rows: list[Row], reference: str | None, source: Path) -> list[Original]:
    """The experiments that `reference` names in someone else's table. With no reference, all of them."""
    if not rows:
        raise UsageError(f"{source} has no rows.")
    rows = sorted(rows, key=lambda row: row["started_at"] or "")
    names_signature = False
    if reference is not None:
        full_name, rows = named_in(rows, reference, source)
        names_signature = bool(reference) and full_name == rows[0]["signature"]
    by_paths = set() if names_signature else swept_over_paths(rows)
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
    named = (f"{key}={tree.get(config, key)}" for config in with_its_original(plain) for key in keys.runs_code(config))
    return list(dict.fromkeys(named))


def require_trust(plains: list[Tree], source: Path, is_trusted: bool) -> None:
    code = dict.fromkeys(line for plain in plains for line in code_named_by(plain))
    if code and not is_trusted:
        listed = "".join(f"  {line}\n" for line in code)
        raise UsageError(f"{source} names code to run:\n{listed}If you trust the file and that code, add --trust.")


def _latest(history: list[Row]) -> list[Row]:
    """The rows of the last sweep position that ran, so that they share a device."""
    ran = [row for row in history if row["run_id"]]
    return [row for row in ran if (row["sweep_id"], row["position"]) == (ran[-1]["sweep_id"], ran[-1]["position"])]


def _may_be_pinned(plain: Tree, key: str) -> bool:
    """Whether bench-runner pins this key. Any other pin would let a config pass for another experiment."""
    if key in (*keys_of(plain).having(Role.PIN), "verify.input") or pins_a_variable(key):
        return True
    is_argument = tree.is_under(key, keys_of(plain).having(Role.FREE_FORM))
    return is_argument and str(tree.get(plain, key)).startswith("/")  # a path that came in a bundle


def checked_config(row: Row, source: Path) -> Tree:
    """The config of someone else's row: held to its signature, and without what belongs to their machine."""
    try:
        plain = validate(row["config"] if isinstance(row["config"], dict) else {}).plain()
    except UsageError as error:
        raise UsageError(f"{source}: the config of {row['signature']} cannot be used. {error}") from None
    has_known_pins = all(_may_be_pinned(plain, key) for key in plain["pins"])
    if not has_known_pins or signature_of(plain) != row["signature"]:
        raise UsageError(f"{source}: the config of {row['signature']} does not give that signature.")
    plain["launcher"] = {"kind": "local"}  # Its setup lines are shell code.
    if "verify.input" not in plain["pins"]:  # as it is where int8 was calibrated on it
        plain["verify"]["input"] = None
    for section in ("model", "data"):
        if f"{section}.recording" in plain["pins"]:
            in_their_store = Store(source.parent).modules_dir / Path(plain[section]["recording"]).name
            if in_their_store.is_file():
                plain[section]["recording"] = str(in_their_store)
    return plain | {"workdir": None, "save_artifact": False}
