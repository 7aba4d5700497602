"""Writes a bundle from a store."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from bench_runner import __version__
from bench_runner.config.environment import variables_of
from bench_runner.config.planning.pins import check_pinned_files
from bench_runner.config.signature import signature
from bench_runner.config.variants import with_its_original
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree
from bench_runner.run.bundles.archive import Source, write_archive
from bench_runner.run.bundles.code import CodePacker
from bench_runner.run.bundles.configs import ConfigPacker
from bench_runner.run.bundles.contents import Contents
from bench_runner.run.bundles.data_sets import DataSets, data_paths
from bench_runner.run.bundles.manifest import Manifest, PackedCode, PackedExperiment
from bench_runner.run.bundles.packages import package_versions
from bench_runner.run.bundles.results import result_files, shared_entry
from bench_runner.run.originals import Original, from_store
from bench_runner.store.selection import Selection, select
from bench_runner.store.snapshots.snapshot import Snapshot
from bench_runner.store.snapshots.taking import Snapshots
from bench_runner.store.store import Store


def write_bundle(store: Store, reference: str, path: Path) -> Manifest:
    """Packs a signature or a sweep into a new zip file, and returns what that holds."""
    if path.suffix.lower() != ".zip":
        raise UsageError(f"A bundle is a zip file, so name it {path.name or 'study'}.zip.")
    taken = UsageError(f"{path} exists already, and is not overwritten. Choose another name, or remove it.")
    if path.exists() or path.is_symlink():
        raise taken
    selection = select(store, reference)
    packer = _Packer(store, selection, _originals(store, reference, selection))
    manifest = packer.pack()
    try:
        write_archive(path, manifest, packer.contents.sources)
    except FileExistsError:
        raise taken from None
    return manifest


def _originals(store: Store, reference: str, selection: Selection) -> list[Original]:
    """Returns the experiments to pack, each with the config that its rows were measured with."""
    if selection.sweep:
        is_imported = bool(selection.sweep.imported)
    else:
        is_imported = bool(selection.rows) and all(row["imported_from"] for row in selection.rows)
    if is_imported:
        raise UsageError(f"{reference} was imported, so this store lacks its code. Reproduce it, and bundle that.")
    originals = []
    for original in from_store(store, reference):
        rows = [row for row in original.rows if row["run_id"]]
        originals.append(Original(rows[-1]["config"] if rows else original.plain, rows))
    if not originals:
        raise UsageError(f"{reference} holds no experiment to bundle.")
    return originals


class _Packer:
    """Gathers the contents and the manifest of one bundle."""

    def __init__(self, store: Store, selection: Selection, originals: list[Original]) -> None:
        self._store = store
        self._selection = selection
        self._originals = [Original(self._in_this_store(old.plain), old.rows) for old in originals]
        self._plains = _with_their_originals(self._originals)
        self.contents = Contents(path for plain in self._plains for path in data_paths(plain).values())
        self._data_sets = DataSets()
        self._code: list[PackedCode] = []
        self._experiments: dict[int, PackedExperiment] = {}  # by their places among the originals

    def pack(self) -> Manifest:
        for plain in self._plains:
            check_pinned_files(plain)
        for (snapshot_id, _), places in self._by_code().items():
            self._pack_experiments(snapshot_id, places)
        experiments = [self._experiments[place] for place in range(len(self._originals))]
        packages = self._pack_package_versions()
        self._pack_results(experiments)
        sweep = self._selection.sweep
        return Manifest(
            bench_runner_version=__version__,
            sweep_id=sweep.id if sweep else None,
            sweep_name=sweep.name if sweep else None,
            experiments=experiments,
            code=self._code,
            data_sets=self._data_sets.listed,
            downloads=sorted({_download_of(plain) for plain in self._plains} - {""}),
            variables=sorted({name for plain in self._plains for name in variables_of(plain)}),
            packages=packages,
            left_out={name: why for name, why in self.contents.left_out.items() if name not in self.contents.sources},
            notes=list(self.contents.notes),
        )

    def _in_this_store(self, plain: Tree) -> Tree:
        """Returns the config with a script's recordings where they are now, since the store may have been moved."""
        plain = plain | {"output_dir": str(self._store.root)}
        for section in ("model", "data"):
            recording = plain[section].get("recording")
            if recording and (self._store.modules_dir / Path(recording).name).is_file():
                plain[section] = plain[section] | {"recording": str(self._store.modules_dir / Path(recording).name)}
        return plain

    def _by_code(self) -> dict[tuple[str | None, str], list[int]]:
        """Returns the places of the originals, by snapshot and working folder. What never ran has today's code."""
        snapshots = Snapshots(self._store, self.contents.note)
        places = defaultdict(list)
        for place, original in enumerate(self._originals):
            snapshot_id = original.snapshot
            if not snapshot_id and not original.rows:
                snapshot_id = snapshots.of(original.plain)
            places[snapshot_id, original.plain["workdir"]].append(place)
        return places

    def _pack_experiments(self, snapshot_id: str | None, places: list[int]) -> None:
        originals = [self._originals[place] for place in places]
        code = CodePacker(
            self.contents,
            number=len(self._code) + 1,
            snapshot=Snapshot.load(self._store.snapshots_dir, snapshot_id) if snapshot_id else None,
            plains=_with_their_originals(originals),
            rows=[row for original in originals for row in original.rows if row["snapshot"] == snapshot_id],
        )
        code_place = None
        if code.has_code:
            code_place = len(self._code)
            self._code.append(code.pack())
        configs = ConfigPacker(self.contents, code, self._data_sets)
        for place, original in zip(places, originals, strict=True):
            self._experiments[place] = PackedExperiment(
                signature=signature(original.plain),
                config=configs.pack(original.plain),
                code=code_place,
                run_ids=list(dict.fromkeys(row["run_id"] for row in original.rows)),
            )

    def _pack_package_versions(self) -> dict[str, str]:
        sources = [source.content for name, source in self.contents.sources.items() if name.endswith(".py")]
        rows = [row for original in self._originals for row in original.rows]
        versions = package_versions(rows, [source for source in sources if isinstance(source, bytes)])
        lines = "".join(f"{package}=={version}\n" for package, version in versions.items())
        self.contents.sources["requirements.txt"] = Source("packages", lines.encode())
        return versions

    def _pack_results(self, experiments: list[PackedExperiment]) -> None:
        entries = {(entry.row["run_id"], entry.row["benchmark"]): entry for entry in self._selection.entries}
        shared = []
        for original, experiment in zip(self._originals, experiments, strict=True):
            keys = [(row["run_id"], row["benchmark"]) for row in original.rows]
            shared += [shared_entry(entries[key], experiment.config) for key in keys if key in entries]
        self.contents.sources |= result_files(shared)


def _with_their_originals(originals: Sequence[Original]) -> list[Tree]:
    return [plain for original in originals for plain in with_its_original(original.plain)]


def _download_of(plain: Tree) -> str:
    """Returns the name and revision of a model that comes from a hub, or else no text."""
    model = plain["model"]
    if not model.get("revision") or "model.name" in plain["pins"]:
        return ""
    return f"{model['name']}@{model['revision']}"
