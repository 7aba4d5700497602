"""Plans what `reproduce` runs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bench_runner.config.experiment import Plan
from bench_runner.config.planning.planner import Planner
from bench_runner.config.signature import signature
from bench_runner.core.errors import UsageError
from bench_runner.core.row import Row
from bench_runner.run.bundles.archive import is_bundle
from bench_runner.run.bundles.unpacking import from_bundle
from bench_runner.run.originals import Original, Replay, from_store, trusted_from_rows
from bench_runner.store.snapshots.roots import code_roots
from bench_runner.store.store import Store


def find_replay(
    store: Store, reference: str | None, overrides: Sequence[str], source: Path | None, is_trusted: bool
) -> Replay:
    """The experiments that `reference` names, in the bundle or parquet file `source`, or else in the store."""
    if source is None:
        if reference is None:
            raise UsageError("Name a signature or a sweep to reproduce. `bench-runner list` shows the sweeps.")
        if reference.lower().endswith(".zip") and Path(reference).is_file():
            raise UsageError(f"To run a bundle: bench-runner reproduce --from {reference} --trust")
        originals = from_store(store, reference, is_trusted)
        if not originals:
            raise UsageError(f"{reference} holds no experiment to reproduce.")
        return Replay(originals, overrides)
    if is_bundle(source.expanduser()):
        return from_bundle(store, source.expanduser(), reference, overrides, is_trusted)

    from bench_runner.store.parquet.foreign import read_rows  # pyarrow takes a while to import

    return Replay(trusted_from_rows(read_rows(source), reference, source, is_trusted), overrides)


def plan_replay(planner: Planner, replay: Replay, from_snapshot: bool) -> Plan:
    """The plan that runs the originals again, with the planner's overrides."""
    originals = replay.originals
    plains = [original.replayed for original in originals]
    if from_snapshot:
        for plain, original in zip(plains, originals, strict=True):
            plain["snapshot"] = _snapshot_of(original)
    plan = planner.derive(plains)
    if plan.config.launcher.asks_for_gpus:  # Then `auto` is to mean a GPU, whatever it came to in an earlier run.
        plains = [new | {"device": old.plain["device"]} for new, old in zip(plains, originals, strict=True)]
        plan = planner.derive(plains)
    return replace(plan, warnings=(*replay.warnings, *plan.warnings))


def beside_originals(replay: Replay, plan: Plan, rows: Sequence[Row]) -> list[tuple[Row, Row]]:
    """Each new row that ran, after the original's row of the same benchmark."""
    return [
        (old, new)
        for new in rows
        for old in replay.originals[plan.origins[new["position"]]].rows
        if old["benchmark"] == new["benchmark"] and old["run_id"] and new["run_id"]
    ]


def _snapshot_of(original: Original) -> str | None:
    if not original.snapshot and code_roots(original.plain | {"workdir": original.plain["workdir"] or "."}):
        raise UsageError(f"{signature(original.plain)} has no snapshot, since it has not run here. Drop --snapshot.")
    return original.snapshot
