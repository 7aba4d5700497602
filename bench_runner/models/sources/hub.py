"""Files on Hugging Face: pinned to a commit while planning, fetched before jobs start, and then read offline."""

import re
from functools import cache
from pathlib import Path

from bench_runner.core import extras
from bench_runner.core.errors import UsageError

TIMM_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def is_pinned(revision: str | None) -> bool:
    """Whether a revision has the length of a commit's hash, so that planning need not look it up."""
    return len(revision or "") == 40


def download(repository: str, names: tuple[str, ...], revision: str | None, offline: bool = False) -> Path:
    """The path of the first named file that the repository has. A cached file of a commit needs no network."""
    extras.require("huggingface_hub", f"Downloading {repository}")
    from huggingface_hub import hf_hub_download

    if offline:
        cache_only_attempts = [True]
    elif re.fullmatch(r"[0-9a-f]{40}", revision or ""):
        cache_only_attempts = [True, False]
    else:
        cache_only_attempts = [False]
    causes: list[str] = []
    for cache_only in cache_only_attempts:
        causes.clear()
        for name in names:
            try:
                return Path(hf_hub_download(repository, name, revision=revision, local_files_only=cache_only))
            except Exception as error:  # Its errors share no base class across versions.
                causes.append(str(error).strip().splitlines()[0])
    raise UsageError(
        f"Cannot get {' or '.join(names)} of {repository} from Hugging Face. Check model.name, your connection, "
        f"and `hf auth login` if the model is private. The cause: {causes[0]}"
    )


download_once = cache(download)  # so that all points of a sweep get one revision


def commit_of(cached_file: Path) -> str:
    """The commit of a downloaded file, which the cache names its folder after."""
    return cached_file.parent.name


@cache
def download_small_files(repository: str, revision: str, patterns: tuple[str, ...]) -> None:
    """Downloads the repository's files that match the patterns. With no network, the cached ones have to do."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    try:
        snapshot_download(repository, revision=revision, allow_patterns=list(patterns))
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise UsageError(f"Cannot get the tokenizer and processor of {repository} from Hugging Face: {cause}") from None
