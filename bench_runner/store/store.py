"""The store's layout, and finding things in it. docs/reference/files.md describes the files."""

import json
import pickle
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from bench_runner.config.experiment import Experiment
from bench_runner.config.output_dir import with_home
from bench_runner.config.planning.digests import digests_for
from bench_runner.core import tree
from bench_runner.core.atomic import CannotWrite, replacing
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.yaml_file import SafeLoader
from bench_runner.store.json_files import FORMAT, DamagedFile, check_format, names_in
from bench_runner.store.record import RunId
from bench_runner.store.sweep import Sweep, current_user


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """Also quotes text like 955717e8, which PyYAML would leave bare and OmegaConf read as a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[\d.]+[eE][-+]?\d+$"), "0123456789")


@lru_cache(4096)
def _section_as_yaml(key: str, pickled_value: bytes) -> str:
    """One section of a config as YAML.

    It is cached, since a sweep's experiments have most sections in common and writing YAML would be half of planning.
    """
    value = json.loads(json.dumps(pickle.loads(pickled_value)))  # Through JSON, so that YAML gets no aliases or tuples.
    return str(yaml.dump({key: value}, Dumper=_Dumper, sort_keys=False, allow_unicode=True))


# git is to ignore these by name, since `output_dir` may be a folder that holds other things too.
STORE_FOLDERS = (
    "xps/",
    "sweeps/",
    "snapshots/",
    "modules/",
    "comparisons/",
    "profiles/",
    "exports/",
    "bundles/",
    ".digests/",
)
_PARQUET_FILES = ("results.parquet*", "samples.parquet*", "telemetry.parquet*", "comparisons.parquet*")
_GIT_IGNORES = "".join(f"/{name}\n" for name in (*STORE_FOLDERS, ".gitignore", *_PARQUET_FILES))
_MAX_LISTED = 6
_MAX_HINT_CANDIDATES = 2000


class Store:
    """The folder `output_dir`. It also gathers the warnings that arise while one command reads it."""

    def __init__(self, root: Path | str, file: Path | None = None) -> None:
        self.file = file  # someone else's parquet file, if a command reads that in its place
        self.root = with_home("output_dir", root).absolute()
        self.results_path = self.root / "results.parquet"
        self.samples_path = self.root / "samples.parquet"
        self.telemetry_path = self.root / "telemetry.parquet"
        self.comparisons_path = self.root / "comparisons.parquet"
        self.comparisons_dir = self.root / "comparisons"
        self.experiments_dir = self.root / "xps"
        self.sweeps_dir = self.root / "sweeps"
        self.modules_dir = self.root / "modules"
        self.profiles_dir = self.root / "profiles"
        self.exports_dir = self.root / "exports"
        self.bundles_dir = self.root / "bundles"
        self.snapshots_dir = self.root / "snapshots"
        self.damaged: dict[str, None] = {}  # a message for each file that a reader had to leave out
        self.notices: list[str] = []  # what else was done to it that the user should know

    @property
    def warnings(self) -> list[str]:
        return [f"{message} It is left out." for message in self.damaged] + self.notices

    def note_damage(self, error: DamagedFile) -> None:
        self.damaged[str(error)] = None

    def check_exists(self) -> None:
        if not (self.experiments_dir.is_dir() or self.sweeps_dir.is_dir()):
            raise UsageError(f"{self.root} holds no results. If they are elsewhere, add output_dir=DIR.")

    def signatures(self) -> list[str]:
        return names_in(self.experiments_dir)

    def save_experiments(self, experiments: Iterable[Experiment]) -> None:
        by_signature = {experiment.signature: experiment for experiment in experiments}
        for experiment in by_signature.values():
            self.save_experiment(experiment)
        digests_for(str(self.root)).save()
        self.hide_from_git()

    def hide_from_git(self) -> None:
        """Writes the store's .gitignore, unless it has one."""
        with suppress(OSError), (self.root / ".gitignore").open("x") as file:
            file.write(_GIT_IGNORES)

    def save_experiment(self, experiment: Experiment) -> None:
        """Replaces the stored copy, so that it has the latest paths and timing for this signature."""
        sections = [_section_as_yaml(key, tree.spelling(value)) for key, value in experiment.plain.items()]
        text = "".join([f"format: {FORMAT}\nsignature: '{experiment.signature}'\n", *sections])
        with replacing(self.experiments_dir.joinpath(experiment.signature, "config.yaml")) as temporary:
            temporary.write_bytes(text.encode())

    def has_experiment(self, signature: str) -> bool:
        """Whether the experiment was planned here, and not only imported."""
        return (self.experiments_dir / signature / "config.yaml").exists()

    def load_experiment(self, signature: str) -> Experiment:
        from bench_runner.config.keys import require_plugins
        from bench_runner.config.signature import signature as signature_of

        path = self.experiments_dir / signature / "config.yaml"
        try:
            content: Any = yaml.load(path.read_bytes(), SafeLoader)
        except (OSError, yaml.YAMLError):
            raise DamagedFile(path, "is missing or damaged") from None
        plain = check_format(path, content, ("signature", "model", "pins"))
        del plain["format"], plain["signature"]
        if signature_of(plain) != signature:
            require_plugins(plain)  # Only they know which of their keys are hashed.
            raise DamagedFile(path, "was edited or cut short: it no longer gives its signature")
        return Experiment(signature, plain)

    def runs_dir(self, signature: str) -> Path:
        return self.experiments_dir.joinpath(signature, "runs")

    def record_path(self, signature: str, run_id: RunId | str) -> Path:
        return self.experiments_dir.joinpath(signature, "runs", f"{run_id}.json")

    def log_path(self, signature: str, run_id: RunId | str) -> Path:
        return self.runs_dir(signature) / f"{run_id}.log"

    def run_ids(self, signature: str, suffix: str = ".json", of_sweep: str | None = None) -> list[RunId]:
        """The runs of a signature that have a file with this suffix: by default, a record."""
        names = names_in(self.runs_dir(signature), prefix=f"{of_sweep}." if of_sweep else "")
        stems = (name.removesuffix(suffix) for name in names if name.endswith(suffix))
        return sorted(filter(None, map(RunId.parse, stems)))

    def start_run(self, signature: str, sweep_id: str, position: int) -> RunId:
        """Takes the next attempt's number, by creating its log.

        It follows the last attempt that has a record, since `prune` may have removed the logs of earlier ones.
        """
        recorded = self.run_ids(signature, of_sweep=sweep_id)
        attempt = max((run_id.attempt for run_id in recorded if run_id.position == position), default=0)
        while True:
            attempt += 1
            run_id = RunId(sweep_id, position, attempt)
            log = self.log_path(signature, run_id)
            try:
                log.parent.mkdir(parents=True, exist_ok=True)
                if not self.record_path(signature, run_id).exists():
                    log.touch(exist_ok=False)
                    return run_id
            except OSError as error:
                if not log.exists():
                    raise CannotWrite(log, error) from error

    def sweeps(self) -> list[Sweep]:
        """Every sweep, oldest first."""
        sweeps = []
        for name in names_in(self.sweeps_dir):
            try:
                if (self.sweeps_dir / name / "sweep.json").exists():
                    sweeps.append(Sweep.load(self.sweeps_dir / name))
            except DamagedFile as error:
                self.note_damage(error)
        return sorted(sweeps, key=lambda sweep: sweep.created_at)

    def latest_sweep(self, of_anyone: bool = False) -> Sweep:
        """This user's latest sweep. If they have none and `of_anyone` is set, anyone's."""
        self.check_exists()
        sweeps = self.sweeps()
        candidates = _of_current_user(sweeps)
        if of_anyone and not candidates:
            candidates = sweeps
        if candidates:
            return _planned_last(candidates)
        message = f"{self.root} holds no sweep of {current_user()}."
        if sweeps:
            message += " `bench-runner list` shows those of others."
        raise UsageError(message)

    def find(self, reference: str) -> Sweep | str:
        """A sweep by its name or id, or a signature. A unique prefix of an id or a signature is enough."""
        self.check_exists()
        sweeps = self.sweeps()
        signatures = self.signatures()
        if reference in signatures:
            return reference
        named = [sweep for sweep in sweeps if reference in (sweep.id, sweep.name)]
        if named:
            return _planned_last(_of_current_user(named) or named)
        by_id = {sweep.id: sweep for sweep in sweeps}
        names = dict.fromkeys(sweep.name for sweep in sweeps if sweep.name)
        match = match_prefix(reference, [*signatures, *by_id], str(self.root), names)
        return by_id.get(match, match)

    def find_sweep(self, reference: str | None) -> Sweep:
        """The sweep that `reference` names, or with None this user's latest."""
        sweep = self.latest_sweep() if reference is None else self.find(reference)
        if not isinstance(sweep, Sweep):
            raise UsageError(f"{reference} is a signature, not a sweep. `bench-runner list` shows the sweeps.")
        return sweep


def _planned_last(sweeps: list[Sweep]) -> Sweep:
    return max(reversed(sweeps), key=lambda sweep: sweep.planned_at)


def _of_current_user(sweeps: list[Sweep]) -> list[Sweep]:
    return [sweep for sweep in sweeps if sweep.owner == current_user()]


def match_prefix(prefix: str, candidates: Iterable[str], where: str, names: Iterable[str] = ()) -> str:
    """The one candidate that starts with `prefix`. `where` and the sweeps' `names` are for the error message."""
    candidates = list(dict.fromkeys(candidates))
    matches = [candidate for candidate in candidates if prefix and candidate.startswith(prefix.lower())]
    if len(matches) == 1:
        return matches[0]
    if matches:
        listed = ", ".join(matches[:_MAX_LISTED])
        if len(matches) > _MAX_LISTED:
            listed += ", ..."
        raise UsageError(f"{prefix} could mean {listed}. Give more of it.")
    hint = nearest(prefix, [*names, *candidates[-_MAX_HINT_CANDIDATES:]], most_listed=3)
    raise UsageError(f"{where} has no signature or sweep {prefix}. {hint}".strip())
