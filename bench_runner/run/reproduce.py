"""Plans what `reproduce` runs."""

from pathlib import Path

from bench_runner.config.experiment import Plan
from bench_runner.config.planning.planner import Planner
from bench_runner.config.signature import signature
from bench_runner.core.errors import UsageError
from bench_runner.run.originals import Original, from_store, trusted_from_rows
from bench_runner.store.snapshots.roots import code_roots
from bench_runner.store.store import Store


def find_originals(store: Store, reference: str | None, source: Path | None, is_trusted: bool) -> list[Original]:
    """The experiments that `reference` names, in the parquet file `source` or else in the store."""
    if source is None:
        if reference is None:
            raise UsageError("Name a signature or a sweep to reproduce. `bench-runner list` shows the sweeps.")
        originals = from_store(store, reference, is_trusted)
        if not originals:
            raise UsageError(f"{reference} holds no experiment to reproduce.")
        return originals

    from bench_runner.store.parquet.foreign import read_rows  # pyarrow takes a while to import

    return trusted_from_rows(read_rows(source), reference, source, is_trusted)


def plan_replay(planner: Planner, originals: list[Original], from_snapshot: bool) -> Plan:
    """The plan that runs the originals again, with the planner's overrides."""
    plains = [original.replayed for original in originals]
    if from_snapshot:
        for plain, original in zip(plains, originals, strict=True):
            plain["snapshot"] = _snapshot_of(original)
    plan = planner.derive(plains)
    if not plan.config.launcher.asks_for_gpus:
        return plan
    # Then `auto` is to mean a GPU, whatever it came to in an earlier run.
    return planner.derive([new | {"device": old.plain["device"]} for new, old in zip(plains, originals, strict=True)])


def _snapshot_of(original: Original) -> str | None:
    if not original.snapshot and code_roots(original.plain | {"workdir": original.plain["workdir"] or "."}):
        raise UsageError(f"{signature(original.plain)} has no snapshot, since it has not run here. Drop --snapshot.")
    return original.snapshot
