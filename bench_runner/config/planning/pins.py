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
from bench_runner.config.keys import files_by_content, keys_of
from bench_runner.config.listing import BY_TIMES, Listings, content_stamp
from bench_runner.config.planning.digests import digests_for
from bench_runner.config.roles import Role
from bench_runner.core import tree
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.targets import checkout_of, split_target
from bench_runner.core.tree import Tree

_SAMPLES = "verify.input"  # pinned only where int8 is calibrated on it


def check_pinned_files(plain: Tree) -> None:
    """Raises if a file is no longer the one that the signature stands for."""
    for key in (*files_by_content(plain), _SAMPLES):
        if key not in plain["pins"]:
            continue
        path = Path(tree.get(plain, key))
        if not path.is_file():
            raise UsageError(f"{path} is gone. If it was moved, reproduce with {key}=NEW_PATH.")
        if _pin_of(key, path, plain) != plain["pins"][key]:
            raise UsageError(
                f"{path} was replaced: it is not the file that this experiment was planned with. "
                f"Reproduce with {key}=PATH, of the original or, for a new experiment, of this file."
            )
    if "model.name" in plain["pins"] and digest_model_folder(plain) != plain["pins"]["model.name"]:
        folder = plain["model"]["name"]
        raise UsageError(f"The model in {folder} was replaced. For a new experiment, add model.name={folder}")


def digest_model_folder(plain: Tree) -> str:
    """Of a folder that transformers' `save_pretrained` wrote."""
    folder, patterns = Path(plain["model"]["name"]), ("*.safetensors", "pytorch_model*.bin")
    weights = sorted(file for pattern in patterns for file in folder.glob(pattern) if plain["model"]["pretrained"])
    return _joint_digest([folder / "config.json", *weights], plain)


def _pin_of(key: str, path: Path, plain: Tree) -> str:
    """The index of a sharded checkpoint says nothing of the weights, so its shards count too."""
    digest = _digest(path, plain)
    if key == "model.example":
        return _digest_of_members(path, digest)
    shards = shards_of(path) if key == "model.checkpoint" else None
    return _joint_digest([path, *shards], plain) if shards else digest


@cache
def _digest_of_members(path: Path, whole: str) -> str:
    """torch.save writes the file's name and a random id into its archive, and numpy the time."""
    digest = hashlib.sha256()
    try:
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if not name.endswith("serialization_id"):
                    with archive.open(name) as member:
                        own = hashlib.file_digest(member, "sha256")  # type: ignore[call-overload]
                    digest.update(name.split("/", 1)[-1].encode() + own.digest())
    except zipfile.BadZipFile:
        return whole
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
    def __init__(self, search_dirs: Sequence[Path] = ()) -> None:
        """A relative path is looked up in the config's `workdir`, then in `search_dirs`."""
        self._search_dirs = list(search_dirs)
        self._locate_target = cache(self._find_target)
        self._check_checkpoint = cache(check_checkpoint)
        self._listings, self._content_stamp = Listings(), cache(content_stamp)
        self.warnings: dict[str, None] = {}

    def pin(self, plain: Tree) -> None:
        """Makes the paths in `plain` absolute, and pins each file that has no pin yet."""
        pins, workdir = plain["pins"], plain["workdir"]
        for key in keys_of(plain).having(Role.FUNCTION):
            target = tree.get(plain, key)
            if target and (file := split_target(target)[0]) and not (key in pins and plain.get("snapshot")):
                if key in pins and not file.is_file():
                    target = _in_this_checkout(pins[key], Path(workdir)) or target
                located, pin = self._locate_target(key, target, workdir)
                tree.put(plain, key, located)
                pins.setdefault(key, pin)
        self._find_checkpoint(plain)
        pin_variables(plain)
        if not (is_int8 := plain["precision"].get("quantize")):
            pins.pop(_SAMPLES, None)
        check_pinned_files(plain)
        if plain["data"].get("path"):
            self._pin_data(plain)
        for key in (*files_by_content(plain), *[_SAMPLES] * bool(is_int8)):
            if tree.get(plain, key) and key not in pins:
                path = self.locate(plain, key)
                pins[key] = _pin_of(key, path, plain)
                if key == "model.checkpoint":
                    self._check_checkpoint(path)
                elif key == "model.target":
                    program_kind(path)

    def _find_checkpoint(self, plain: Tree) -> None:
        model = plain["model"]
        if not model.get("checkpoint"):
            if model.get("checkpoint_key") is not None:
                raise UsageError("model.checkpoint_key chooses among a checkpoint's weights. Give model.checkpoint.")
        elif self._is_folder(plain, "model.checkpoint"):
            model["checkpoint"] = str(checkpoint_in(self.locate(plain, "model.checkpoint", is_folder=True)))

    def _pin_data(self, plain: Tree) -> None:
        if "data.path" not in plain["pins"]:
            is_folder = self._is_folder(plain, "data.path")
            plain["pins"]["data.path"] = self._listings.digest(self.locate(plain, "data.path", is_folder))
            plain["data_stamp"] = None
        self._listings.check(plain)
        path, before = plain["data"]["path"], plain.get("data_stamp")
        plain["data_stamp"] = self._content_stamp(Path(path))
        if before and before != plain["data_stamp"]:
            if not before.startswith(BY_TIMES):
                raise UsageError(
                    f"Files in {path} were edited since they were measured. To take them, add data.path={path}"
                )
            self.warnings[f"Files in {path} were edited or copied since they were measured."] = None

    def _is_folder(self, plain: Tree, key: str) -> bool:
        typed = Path(tree.get(plain, key)).expanduser()
        return any((folder / typed).is_dir() for folder in (Path(plain["workdir"]), *self._search_dirs))

    def locate(self, plain: Tree, key: str, is_folder: bool = False) -> Path:
        """Makes one key's path absolute."""
        if key == "model.root" and plain.get("snapshot"):  # The folder itself may be gone.
            return Path(tree.get(plain, key))
        path = self._find(key, tree.get(plain, key), Path(plain["workdir"]), is_folder)
        tree.put(plain, key, str(path))
        return path

    def _find_target(self, key: str, target: str, workdir: str) -> tuple[str, str]:
        _, location, name = split_target(target)
        file = self._find(key, location, Path(workdir)).resolve()
        checkout = checkout_of(file)
        return f"{file}:{name}", f"{file.relative_to(checkout) if checkout else file}:{name}"

    def _find(self, key: str, location: str, workdir: Path, is_folder: bool = False) -> Path:
        path, is_right_kind = Path(location).expanduser(), Path.is_dir if is_folder else Path.is_file
        for folder in (workdir, *self._search_dirs):
            if is_right_kind(found := folder / path):
                # Links stay, since they may be what is mounted on other nodes. Only `..` must follow them.
                return found.parent.resolve() / found.name if ".." in found.parent.parts else found
        missing = workdir / path
        if missing.exists():
            raise UsageError(f"{key}: {missing} is not a {'folder' if is_folder else 'file'}.")
        neighbours = sorted(entry.name for entry in missing.parent.glob("*") if entry.suffix == missing.suffix)
        hint = nearest(missing.name, neighbours, most_listed=5) or f"Give its path with {key}=..."
        raise UsageError(f"{key}: {missing} does not exist. {hint}")


def _in_this_checkout(pin: str, workdir: Path) -> str | None:
    """The same target in another clone, as when a colleague's experiment is replayed."""
    target = f"{(checkout_of(workdir) or workdir) / pin}"
    return target if Path(split_target(target)[1]).is_file() else None
