"""Finds the files that a config names, and pins them.

A config keeps each file's absolute path, so that it opens from any folder or node. The signature
takes the file's *pin* instead, from the config's `pins`. Data is pinned by the hash of its bytes. Code is
pinned by its path within its git checkout, so that it keeps one signature across edits and clones.
"""

import hashlib
import zipfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from bench_runner.config.checkpoint_file import check_checkpoint, checkpoint_in, program_kind, shards_of
from bench_runner.config.environment import pin_variables
from bench_runner.config.folder_sample import FOLDER_PIN, files_in_order
from bench_runner.config.keys import files_by_content, keys_of
from bench_runner.config.labels import replaying_benchmarks
from bench_runner.config.listing import BY_TIMES, Listings, content_stamp
from bench_runner.config.planning.digests import digests_for
from bench_runner.config.recording_file import read_facts
from bench_runner.config.roles import Role
from bench_runner.core import tree
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.targets import checkout_of, is_saved_file, split_target
from bench_runner.core.tree import Tree

_REAL_INPUT = "verify.input"  # pinned only where int8 is calibrated on it, or it is replayed


def check_pinned_files(plain: Tree) -> None:
    """Raises if a file is no longer the one that the signature stands for."""
    pins = plain["pins"]
    for key in (*files_by_content(plain), _REAL_INPUT):
        if key not in pins:
            continue
        path = Path(tree.get(plain, key))
        if not (path.is_file() or (key == _REAL_INPUT and path.is_dir())):
            raise UsageError(f"{path} is gone. If it was moved, reproduce with {key}=NEW_PATH.")
        if _pin_of(key, path, plain) != pins[key]:
            raise UsageError(
                f"{path} was replaced: it is not the file that this experiment was planned with. "
                f"Reproduce with {key}=PATH, of the original or, for a new experiment, of this file."
            )
    if "model.name" in pins and digest_model_folder(plain) != pins["model.name"]:
        folder = plain["model"]["name"]
        raise UsageError(f"The model in {folder} was replaced. For a new experiment, add model.name={folder}")


def digest_model_folder(plain: Tree) -> str:
    """Returns the digest of the folder `model.name`, which transformers' `save_pretrained` wrote."""
    folder = Path(plain["model"]["name"])
    weights = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    files = [folder / "config.json"]
    if weights and plain["model"]["pretrained"]:
        files += sorted(weights)
    if plain["model"].get("pooling"):  # The modules of sentence-transformers are part of the model.
        for pattern in ("modules.json", "*sentence_*.json", "[0-9]*_*/*.*"):
            files += sorted(folder.glob(pattern))
    return _joint_digest(files, plain)


def digest_contents(path: Path, plain: Tree) -> str:
    """Returns the digest of a file's bytes, or of those of a folder's files, whatever their names."""
    if not path.is_dir():
        return _digest(path, plain)
    try:
        files = files_in_order(path, lambda file: _digest(file, plain))
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    if not files:
        raise UsageError(f"{path} holds no pictures or recordings.")
    return FOLDER_PIN + _joint_digest(files, plain)


def _pin_of(key: str, path: Path, plain: Tree) -> str:
    """Returns the pin of a file that is pinned by its contents."""
    if key == "model.recording":
        return read_facts(path).digest
    digest = digest_contents(path, plain)
    is_replayed = key == _REAL_INPUT and replaying_benchmarks(plain) and is_saved_file(str(path)) and path.is_file()
    if key == "model.example" or is_replayed:
        return _digest_of_members(path, digest)
    if key == "model.checkpoint":
        shards = shards_of(path)
        if shards:  # The index of a sharded checkpoint says nothing of the weights.
            return _joint_digest([path, *shards], plain)
    return digest


@cache
def _digest_of_members(path: Path, file_digest: str) -> str:
    """Returns a digest of what an archive holds, or `file_digest` if the file is no archive.

    torch.save writes the file's name and a random id into its archive, and numpy the time.
    """
    digest = hashlib.sha256()
    try:
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if name.endswith("serialization_id"):
                    continue
                with archive.open(name) as member:
                    assert isinstance(member, zipfile.ZipExtFile)
                    member_digest = hashlib.file_digest(member, "sha256")
                without_top_folder = name.split("/", 1)[-1]
                digest.update(without_top_folder.encode() + member_digest.digest())
    except zipfile.BadZipFile:
        return file_digest
    return "sha256:" + digest.hexdigest()


def _joint_digest(files: Sequence[Path], plain: Tree) -> str:
    digests = [_digest(file, plain) for file in files]
    return "sha256:" + hashlib.sha256(" ".join(digests).encode()).hexdigest()


def _digest(path: Path, plain: Tree) -> str:
    try:
        return digests_for(plain["output_dir"]).of(path)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


class FilePinner:
    """Finds and pins the files of one sweep's configs. What several configs name is read once."""

    def __init__(self, search_dirs: Sequence[Path] = ()) -> None:
        """A relative path is looked up in the config's `workdir`, then in `search_dirs`."""
        self.warnings: dict[str, None] = {}  # in order, and each once
        self._search_dirs = list(search_dirs)
        self._locate_target = cache(self._find_target)
        self._check_checkpoint = cache(check_checkpoint)
        self._content_stamp = cache(content_stamp)
        self._listings = Listings()

    def pin(self, plain: Tree) -> None:
        """Makes the paths in `plain` absolute, checks the pins that it has, and pins each file that has none yet."""
        for key in keys_of(plain).having(Role.FUNCTION):
            self._pin_code(plain, key)
        self._find_checkpoint(plain)
        pin_variables(plain)
        pins_input = bool(plain["precision"].get("quantize") or replaying_benchmarks(plain))
        if not pins_input:
            plain["pins"].pop(_REAL_INPUT, None)
        check_pinned_files(plain)
        if plain["data"].get("path"):
            self._pin_data(plain)
        for key in files_by_content(plain):
            self._pin_contents(plain, key)
        if pins_input:
            self._pin_contents(plain, _REAL_INPUT)

    def locate(self, plain: Tree, key: str, is_folder: bool = False) -> Path:
        """Makes one key's path absolute, and returns it."""
        if key == "model.root" and plain.get("snapshot"):  # The folder itself may be gone.
            return Path(tree.get(plain, key))
        if key == _REAL_INPUT:  # which may be either
            is_folder = self._is_folder(plain, key)
        path = self._find(key, tree.get(plain, key), Path(plain["workdir"]), is_folder)
        tree.put(plain, key, str(path))
        return path

    def _pin_code(self, plain: Tree, key: str) -> None:
        """Pins a key that names a function, if that is in a file and not in a module."""
        target = tree.get(plain, key)
        if not target:
            return
        file, _, _ = split_target(target)
        if file is None:
            return
        pins = plain["pins"]
        if key in pins:
            if plain.get("snapshot"):  # which holds the file
                return
            if not file.is_file():
                target = _in_this_checkout(pins[key], Path(plain["workdir"])) or target
        absolute_target, pin = self._locate_target(key, target, plain["workdir"])
        tree.put(plain, key, absolute_target)
        pins.setdefault(key, pin)

    def _pin_contents(self, plain: Tree, key: str) -> None:
        """Pins a file by its bytes, and refuses a checkpoint or a program that is none."""
        if not tree.get(plain, key) or key in plain["pins"]:
            return
        path = self.locate(plain, key)
        plain["pins"][key] = _pin_of(key, path, plain)
        if key == "model.checkpoint":
            self._check_checkpoint(path)
        elif key == "model.target":
            program_kind(path)

    def _find_checkpoint(self, plain: Tree) -> None:
        """Replaces a folder in `model.checkpoint` with the weights file that it holds."""
        model = plain["model"]
        if not model.get("checkpoint"):
            if model.get("checkpoint_key") is not None:
                raise UsageError("model.checkpoint_key chooses among a checkpoint's weights. Give model.checkpoint.")
        elif self._is_folder(plain, "model.checkpoint"):
            folder = self.locate(plain, "model.checkpoint", is_folder=True)
            model["checkpoint"] = str(checkpoint_in(folder))

    def _pin_data(self, plain: Tree) -> None:
        """Pins a data set by its listing, and stamps its contents so that a later edit is noticed."""
        if "data.path" not in plain["pins"]:
            located = self.locate(plain, "data.path", is_folder=self._is_folder(plain, "data.path"))
            plain["pins"]["data.path"] = self._listings.digest(located)
            plain["data_stamp"] = None
        self._listings.check(plain)
        path = plain["data"]["path"]
        stored_stamp = plain.get("data_stamp")
        plain["data_stamp"] = self._content_stamp(Path(path))
        if not stored_stamp or stored_stamp == plain["data_stamp"]:
            return
        if not stored_stamp.startswith(BY_TIMES):
            raise UsageError(
                f"Files in {path} were edited since they were measured. To take them, add data.path={path}"
            )
        self.warnings[f"Files in {path} were edited or copied since they were measured."] = None

    def _is_folder(self, plain: Tree, key: str) -> bool:
        path = Path(tree.get(plain, key)).expanduser()
        return any((folder / path).is_dir() for folder in (Path(plain["workdir"]), *self._search_dirs))

    def _find_target(self, key: str, target: str, workdir: str) -> tuple[str, str]:
        """Returns a target with its file's absolute path, and its pin."""
        _, location, name = split_target(target)
        file = self._find(key, location, Path(workdir)).resolve()
        checkout = checkout_of(file)
        pinned_path = file.relative_to(checkout) if checkout else file
        return f"{file}:{name}", f"{pinned_path}:{name}"

    def _find(self, key: str, location: str, workdir: Path, is_folder: bool = False) -> Path:
        """Returns the absolute path of a file or folder, or raises UsageError with the nearest name that exists."""
        if is_folder:
            kind = "folder"
            is_of_kind = Path.is_dir
        else:
            kind = "file"
            is_of_kind = Path.is_file
        path = Path(location).expanduser()
        for folder in (workdir, *self._search_dirs):
            candidate = folder / path
            if not is_of_kind(candidate):
                continue
            # Links stay, since they may be what is mounted on other nodes. Only `..` must follow them.
            if ".." in candidate.parent.parts:
                return candidate.parent.resolve() / candidate.name
            return candidate
        missing = workdir / path
        if missing.exists():
            raise UsageError(f"{key}: {missing} is not a {kind}.")
        neighbours = sorted(entry.name for entry in missing.parent.glob("*") if entry.suffix == missing.suffix)
        hint = nearest(missing.name, neighbours, most_listed=5) or f"Give its path with {key}=..."
        raise UsageError(f"{key}: {missing} does not exist. {hint}")


def _in_this_checkout(pin: str, workdir: Path) -> str | None:
    """Returns the same target in the clone around `workdir`, if it is there, as for a colleague's experiment."""
    checkout = checkout_of(workdir) or workdir
    target = str(checkout / pin)
    _, location, _ = split_target(target)
    if Path(location).is_file():
        return target
    return None
