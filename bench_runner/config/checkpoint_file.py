"""Tells what a checkpoint file really is, from its first bytes and without torch."""

import json
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from bench_runner.core.errors import UsageError

_CUT_OFF = "is cut off: its download or copy did not finish. Fetch it again."
_NO_INDEX = "is neither a checkpoint nor a whole index of shards, which has a weight_map."
ONLY_WEIGHTS = "holds weights, and no model. Give its class as model.target, and this file as model.checkpoint."
_SCRIPTED = "is a TorchScript program. Name it as model=custom model.target=FILE instead."
_MOST_INDEX_BYTES = 2**26
_MOST_SAFETENSORS_HEADER_BYTES = 2**27
_ZIP_MAGIC = b"PK"
_PICKLE_MAGIC = b"\x80"  # as torch wrote before 1.6
_GZIP_MAGIC = b"\x1f\x8b"
_UTF8_BOM = b"\xef\xbb\xbf"
# The first that a folder has is its checkpoint.
_IN_A_FOLDER = ("*.safetensors.index.json", "*.index.json", "*.safetensors", "*model.bin")


def checkpoint_in(folder: Path) -> Path:
    """Returns the weights, or their index, in a folder such as `save_pretrained` writes."""
    for pattern in _IN_A_FOLDER:
        matches = sorted(folder.glob(pattern))
        if matches:
            break
    if len(matches) == 1:
        return matches[0]
    shown = matches or sorted(folder.iterdir())[:8]
    listed = ", ".join(file.name for file in shown) or "nothing"
    raise UsageError(f"model.checkpoint: {folder} is a folder. Name one weights file or index. It holds {listed}.")


def shards_of(path: Path) -> dict[Path, list[str]]:
    """Returns each shard with its keys if the file is the index of a sharded checkpoint, and else nothing."""
    index = _read_index(path)
    if index is None:
        return {}
    shards: dict[Path, list[str]] = {}
    with suppress(KeyError, AttributeError, TypeError):
        shard_of_key = {key: path.parent / name for key, name in index["weight_map"].items()}
        for key, shard in shard_of_key.items():
            shards.setdefault(shard, []).append(key)
    if not shards:
        raise UsageError(f"{path} {_NO_INDEX}")
    for shard in shards:
        if not shard.is_file():
            raise UsageError(
                f"{path} lists the shard {shard}, which does not exist. Keep all shards beside their index."
            )
    return dict(sorted(shards.items()))


def _read_index(path: Path) -> dict[str, Any] | None:
    """Returns the JSON object that a file holds, or None. A file that looks like weights is not read."""
    with path.open("rb") as file:
        head = file.read(8)
    is_safetensors = head[6:] == bytes(2)  # It starts with a length, whose last bytes are zero.
    if is_safetensors or head.startswith((_ZIP_MAGIC, _PICKLE_MAGIC)) or path.stat().st_size > _MOST_INDEX_BYTES:
        return None
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return None
    return index if isinstance(index, dict) else None


def check_checkpoint(path: Path) -> None:
    """Raises unless the file, or each shard that it lists, is a checkpoint."""
    for file in shards_of(path) or [path]:
        checkpoint_kind(file)


def checkpoint_kind(path: Path) -> Literal["torch", "safetensors"]:
    """Returns a checkpoint's format. Raises for a file that is not a checkpoint, and says what it is instead."""
    with path.open("rb") as file:
        head = file.read(1024)
    header_size = int.from_bytes(head[:8], "little")
    if head[8:9] == b"{" and header_size < _MOST_SAFETENSORS_HEADER_BYTES:
        if not _is_whole_safetensors(path, header_size):
            raise UsageError(f"{path} {_CUT_OFF}")
        return "safetensors"
    if head.startswith(_ZIP_MAGIC):
        _check_zip_checkpoint(path)
        return "torch"
    if head.startswith(_PICKLE_MAGIC):
        return "torch"
    raise UsageError(f"{path} {_describe_other_file(head)}")


def _describe_other_file(head: bytes) -> str:
    """Returns what a file that starts with these bytes is, as the rest of a sentence about it."""
    text = head.removeprefix(_UTF8_BOM).lstrip().lower()
    if not head:
        return "is empty. Fetch it again."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository."
    if text.startswith(b"{"):
        return _NO_INDEX
    if text.startswith(b"<"):
        return "is an HTML page, not a checkpoint. Download the file itself, not the page that shows it."
    if head.startswith(_GZIP_MAGIC):
        return "is a gzip archive. Unpack it, and name the checkpoint inside."
    return "is neither a PyTorch checkpoint nor a safetensors file."


def program_kind(path: Path) -> Literal["exported", "scripted", "pickled"]:
    """Returns the format of a file that holds a whole model. Raises for one that does not."""
    with suppress(zipfile.BadZipFile):
        names = _member_names(path)
        if names & {"archive_format", "serialized_exported_program.json"}:
            return "exported"
        if "constants.pkl" in names:
            return "scripted"
    if checkpoint_kind(path) != "torch":
        raise UsageError(f"{path} {ONLY_WEIGHTS}")
    return "pickled"


def _is_whole_safetensors(path: Path, header_size: int) -> bool:
    """Returns whether the file is as long as its header says."""
    with path.open("rb") as file:
        file.seek(8)
        try:
            header = json.loads(file.read(header_size))
            ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
        except (ValueError, KeyError, TypeError):
            return False
    return path.stat().st_size >= 8 + header_size + max(ends, default=0)


def _check_zip_checkpoint(path: Path) -> None:
    """Raises unless a zip archive is a whole one that torch.save wrote."""
    try:
        names = _member_names(path)
    except zipfile.BadZipFile:
        raise UsageError(f"{path} {_CUT_OFF}") from None
    if "constants.pkl" in names:
        raise UsageError(f"{path} {_SCRIPTED}")
    if "data.pkl" not in names:
        raise UsageError(f"{path} is a zip archive. Unpack it, and name the checkpoint inside.")


def _member_names(path: Path) -> set[str]:
    """Returns the names of a zip archive's members, without their folders."""
    with zipfile.ZipFile(path) as archive:
        return {name.rpartition("/")[2] for name in archive.namelist()}
