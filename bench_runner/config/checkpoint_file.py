"""Tells what a checkpoint file really is, from its first bytes and without torch."""

import json
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Literal

from bench_runner.core.errors import UsageError

_CUT_OFF = "is cut off: its download or copy did not finish. Fetch it again."
_NO_INDEX = "is neither a checkpoint nor a whole index of shards, which has a weight_map."
ONLY_WEIGHTS = "holds weights, and no model. Give its class as model.target, and this file as model.checkpoint."
_SCRIPTED = "is a TorchScript program. Name it as model=custom model.target=FILE instead."
_MOST_INDEX_BYTES = 2**26
# The first that a folder has is its checkpoint.
_IN_A_FOLDER = ("*.safetensors.index.json", "*.index.json", "*.safetensors", "*model.bin")


def checkpoint_in(folder: Path) -> Path:
    """The weights, or their index, in a folder such as `save_pretrained` writes."""
    found = next(filter(None, (sorted(folder.glob(pattern)) for pattern in _IN_A_FOLDER)), [])
    if len(found) != 1:
        listed = ", ".join(file.name for file in found or sorted(folder.iterdir())[:8]) or "nothing"
        raise UsageError(f"model.checkpoint: {folder} is a folder. Name one weights file or index. It holds {listed}.")
    return found[0]


def shards_of(path: Path) -> dict[Path, list[str]]:
    """If the file is the index of a sharded checkpoint, each shard with its keys."""
    with path.open("rb") as file:
        head = file.read(8)
    # A safetensors file starts with a length, whose last bytes are zero.
    is_weights = head.startswith((b"PK", b"\x80")) or head[6:] == bytes(2) or path.stat().st_size > _MOST_INDEX_BYTES
    try:
        index = None if is_weights else json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return {}
    if not isinstance(index, dict):
        return {}
    shards: dict[Path, list[str]] = {}
    with suppress(KeyError, AttributeError, TypeError):
        files = {key: path.parent / name for key, name in index["weight_map"].items()}
        for key, shard in files.items():
            shards.setdefault(shard, []).append(key)
    if not shards:
        raise UsageError(f"{path} {_NO_INDEX}")
    if gone := next((shard for shard in shards if not shard.is_file()), None):
        raise UsageError(f"{path} lists the shard {gone}, which does not exist. Keep all shards beside their index.")
    return dict(sorted(shards.items()))


def check_checkpoint(path: Path) -> None:
    for file in shards_of(path) or [path]:
        checkpoint_kind(file)


def checkpoint_kind(path: Path) -> Literal["torch", "safetensors"]:
    """Raises for a file that is not a checkpoint."""
    with path.open("rb") as file:
        head = file.read(1024)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    header_size = int.from_bytes(head[:8], "little")
    if head[8:9] == b"{" and header_size < 2**27:
        if _is_whole_safetensors(path, header_size):
            return "safetensors"
        problem = _CUT_OFF
    elif head.startswith(b"PK"):
        if not (problem := _zip_problem(path)):
            return "torch"
    elif head.startswith(b"\x80"):  # a pickle, as torch wrote before 1.6
        return "torch"
    elif not head:
        problem = "is empty. Fetch it again."
    elif text.startswith(b"version https://git-lfs"):
        problem = "is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository."
    elif text.startswith(b"{"):
        problem = _NO_INDEX
    elif text.startswith(b"<"):
        problem = "is an HTML page, not a checkpoint. Download the file itself, not the page that shows it."
    elif head.startswith(b"\x1f\x8b"):
        problem = "is a gzip archive. Unpack it, and name the checkpoint inside."
    else:
        problem = "is neither a PyTorch checkpoint nor a safetensors file."
    raise UsageError(f"{path} {problem}")


def program_kind(path: Path) -> Literal["exported", "scripted", "pickled"]:
    """Of a file that holds a whole model. Raises for one that does not."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
        if names & {"archive_format", "serialized_exported_program.json"}:
            return "exported"
        if "constants.pkl" in names:
            return "scripted"
    if checkpoint_kind(path) != "torch":
        raise UsageError(f"{path} {ONLY_WEIGHTS}")
    return "pickled"


def _is_whole_safetensors(path: Path, header_size: int) -> bool:
    with path.open("rb") as file:
        file.seek(8)
        try:
            header = json.loads(file.read(header_size))
            ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
        except (ValueError, KeyError, TypeError):
            return False
    return path.stat().st_size >= 8 + header_size + max(ends, default=0)


def _zip_problem(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile:
        return _CUT_OFF
    if "constants.pkl" in names:
        return _SCRIPTED
    return "" if "data.pkl" in names else "is a zip archive. Unpack it, and name the checkpoint inside."
