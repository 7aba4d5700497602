"""Turns a colleague's bundle into experiments of this store."""

import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from bench_runner.config.environment import pins_of_variables, variables_of
from bench_runner.config.signature import signature
from bench_runner.config.validation import validate
from bench_runner.config.variants import with_its_original
from bench_runner.core import units
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.run.bundles.archive import Archive, damaged, opened
from bench_runner.run.bundles.configs import data_set_numbers, stray_path, unpacked_config
from bench_runner.run.bundles.data_sets import take_copies
from bench_runner.run.bundles.folder import BundleFolder
from bench_runner.run.bundles.manifest import IN_BUNDLE, RESULTS, Manifest, PackedExperiment
from bench_runner.run.bundles.packages import changed_packages
from bench_runner.run.originals import Original, Replay, code_named_by
from bench_runner.store.selection import reading
from bench_runner.store.store import Store, match_prefix


def from_bundle(store: Store, path: Path, reference: str | None, overrides: Sequence[str], is_trusted: bool) -> Replay:
    """Unpacks a bundle, and returns the experiments that `reference` names. It checks before it writes."""
    from bench_runner.store.parquet.foreign import read_rows  # pyarrow takes a while to import

    with opened(path) as archive:
        manifest = archive.manifest
        experiments = _named_in(manifest, reference, path)
        with reading(path):
            for experiment in experiments:
                _check_config(path, experiment)
        if not is_trusted:
            raise _untrusted(archive, experiments)
        copies, other_overrides = _find_data_sets(archive, experiments, overrides, store)
        archive.verify()
        folder = BundleFolder(store, archive)
        snapshots = [folder.snapshot_of(code) for code in manifest.code]

    rows = read_rows(folder.path / RESULTS)
    rows_by_run: dict[str, list[int]] = {}
    for place, row in enumerate(rows):
        rows_by_run.setdefault(row["run_id"], []).append(place)
    originals = []
    for experiment in experiments:
        plain = unpacked_config(experiment.config, folder.path, copies)
        if experiment.code is not None:
            plain["snapshot"] = snapshots[experiment.code]
        its_rows = [rows[place] for run_id in experiment.run_ids for place in rows_by_run.get(run_id, ())]
        for row in its_rows:
            row["config"] = plain
            row["snapshot"] = plain["snapshot"]
        originals.append(Original(plain, its_rows, keeps_snapshot=True))
    return Replay(
        originals=originals,
        overrides=other_overrides,
        warnings=_warnings(manifest, folder.path, [original.plain for original in originals]),
        changed_packages=changed_packages(manifest.packages, rows),
    )


def _named_in(manifest: Manifest, reference: str | None, path: Path) -> list[PackedExperiment]:
    if reference is None or reference == manifest.sweep_name:
        return manifest.experiments
    candidates = [experiment.signature for experiment in manifest.experiments]
    if manifest.sweep_id:
        candidates.append(manifest.sweep_id)
    full_name = match_prefix(reference, candidates, str(path), names=filter(None, [manifest.sweep_name]))
    return [experiment for experiment in manifest.experiments if full_name in (experiment.signature, manifest.sweep_id)]


def _check_config(path: Path, experiment: PackedExperiment) -> None:
    try:
        experiment.config = validate(experiment.config).plain()
    except UsageError as error:
        raise UsageError(f"{path}: the config of {experiment.signature} cannot be used. {error}") from None
    if signature(experiment.config) != experiment.signature:
        raise damaged(path, f"the config of {experiment.signature} does not give that signature")
    stray = stray_path(experiment.config)
    if stray:
        raise UsageError(f"{path} is refused: the path {stray!r} leads out of its folder.")


def _untrusted(archive: Archive, experiments: Sequence[PackedExperiment]) -> UsageError:
    files = units.counted(len(archive.manifest.files), "file")
    lines = [f"{archive.path} holds {files} ({units.size(archive.size_bytes)}), and a bundle can run any code."]
    code = dict.fromkeys(line for experiment in experiments for line in code_named_by(experiment.config))
    lines += [f"  {line.replace(IN_BUNDLE, '')}" for line in code]
    lines.append("It is an ordinary zip file, so you can read it first. If you trust it, add --trust.")
    return UsageError("\n".join(lines))


def _find_data_sets(
    archive: Archive, experiments: Sequence[PackedExperiment], overrides: Sequence[str], store: Store
) -> tuple[dict[str, Path], list[str]]:
    """Returns the copy of each data set by its number, and the other overrides. `data=` asks for other data."""
    numbers = {number for experiment in experiments for number in data_set_numbers(experiment.config)}
    listed = {str(number): data_set for number, data_set in enumerate(archive.manifest.data_sets)}
    if not numbers <= listed.keys():
        raise damaged(archive.path, "a config names a data set that it does not list")
    needed = {number: data_set for number, data_set in listed.items() if number in numbers}
    if any(override.startswith("data=") for override in overrides):
        needed = {number: data_set for number, data_set in needed.items() if not data_set.key.startswith("data.")}
    copies, other_overrides = take_copies(list(needed.values()), overrides, store.root)
    return dict(zip(needed, copies, strict=True)), other_overrides


def _warnings(manifest: Manifest, folder: Path, plains: Sequence[Tree]) -> list[str]:
    warnings = list(manifest.notes)
    for name, reason in manifest.left_out.items():
        warnings.append(f"The bundle lacks {folder / name}, since {reason}. If the model needs it, put it there.")
    for code in manifest.code:
        for name in code.absolute_paths:
            warnings.append(f"{name} spells out a path of the sender's, which now leads into the unpacked bundle.")
    for plain in chain.from_iterable(map(with_its_original, plains)):
        for variable in variables_of(plain):
            if variable not in os.environ:
                warnings.append(f"The config refers to the environment variable {variable}, which is not set.")
            elif not pins_of_variables([variable]).items() <= plain["pins"].items():
                warnings.append(f"{variable} has another value than the sender's, which makes a new experiment.")
    return list(dict.fromkeys(warnings))
