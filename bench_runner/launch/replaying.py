"""Plans a reproduction."""

from pathlib import Path

from bench_runner.errors import UsageError
from bench_runner.experiment.experiment import Plan
from bench_runner.experiment.planner import Planner
from bench_runner.experiment.signature import signature
from bench_runner.launch.code.survey import code_roots
from bench_runner.launch.sweeps import asks_for_gpus
from bench_runner.results import replay
from bench_runner.results.store import Store


def find_originals(store: Store, reference: str | None, source: Path | None, is_trusted: bool) -> list[replay.Original]:
    if source is None:
        if reference is None:
            raise UsageError("Name a signature or a sweep to reproduce. `bench-runner list` shows the sweeps.")
        if not (originals := replay.from_store(store, reference)):
            raise UsageError(f"{reference} holds no experiment to reproduce.")
        return originals

    from bench_runner.results.foreign import read_rows  # pyarrow takes a while to import

    originals = replay.from_rows(read_rows(source), reference, source)
    replay.require_trust([original.config for original in originals], source, is_trusted)
    return originals


def plan_replay(planner: Planner, originals: list[replay.Original], from_snapshot: bool) -> Plan:
    configs = [one.replayed_config | {"snapshot": _snapshot_of(one) if from_snapshot else None} for one in originals]
    plan = planner.derive(configs)
    if not asks_for_gpus(plan.options):
        return plan
    return planner.derive([new | {"device": old.config["device"]} for new, old in zip(configs, originals, strict=True)])


def _snapshot_of(original: replay.Original) -> str | None:
    if not original.snapshot and code_roots(original.config | {"workdir": original.config["workdir"] or "."}):
        raise UsageError(f"{signature(original.config)} has no snapshot, since it has not run here. Drop --snapshot.")
    return original.snapshot
