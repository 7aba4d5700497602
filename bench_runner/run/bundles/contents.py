"""What goes into one bundle, and under which names. No name tells where the sender keeps a file."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from bench_runner.config.listing import Listings
from bench_runner.core.errors import UsageError
from bench_runner.run.bundles.archive import Source
from bench_runner.run.bundles.credentials import HIDDEN, holds_credential, is_credentials_file, without_credentials
from bench_runner.run.bundles.manifest import Kind
from bench_runner.store.snapshots.roots import INSTALL_FOLDERS
from bench_runner.store.snapshots.source_files import CODE_SUFFIXES

# The reasons for leaving a file out.
PRIVATE = "it may hold credentials"
DATA = "it may be data"
CHANGED = "it changed after the run"
GONE = "it is gone"

_COMMON_FOLDERS = ("/", "/tmp", "/var", "/var/tmp", "/run", "/opt", "/dev/shm")  # themselves, not what they hold
_SYSTEM_FOLDERS = ("/dev", "/proc", "/sys", "/etc", "/usr", "/bin", "/lib", sys.prefix, sys.base_prefix)
_USERS_FOLDERS = ("/dev/shm", "/usr/src")  # within those
_MODEL_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_MODEL_FILES = ("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.codes", "*.py", "[0-9]*_*/*.*")
_OF_A_TRAINER = re.compile(r"trainer_state\.json|.*_results\.json")


def is_on_every_machine(path: Path) -> bool:
    """Returns whether an absolute path is the system's or a package's, like /tmp, and not the sender's own."""
    if str(path) in _COMMON_FOLDERS or INSTALL_FOLDERS.intersection(path.parts):
        return True
    return any(map(path.is_relative_to, _SYSTEM_FOLDERS)) and not any(map(path.is_relative_to, _USERS_FOLDERS))


def may_be_the_senders(path: Path) -> bool:
    """Returns whether an absolute path, or the start of one as in f"/disk/epoch{number}.pt", is the sender's own."""
    candidates = (path, path.parent)
    return any(part.name and os.path.exists(part) and not is_on_every_machine(part) for part in candidates)  # noqa: PTH110


def is_model_folder(path: Path) -> bool:
    """Returns whether `save_pretrained` wrote a folder."""
    return (path / "config.json").is_file() or (path / "tokenizer_config.json").is_file()


class Contents:
    """Gathers a bundle's files, and what is to be said about them."""

    def __init__(self, data_paths: Iterable[Path]) -> None:
        self.sources: dict[str, Source] = {}
        self.left_out: dict[str, str] = {}
        self.notes: dict[str, None] = {}  # in order, and each once
        self._data_paths = {path.resolve() for path in data_paths}
        self._folder_numbers: dict[Path, int] = {}

    def note(self, text: str) -> None:
        self.notes[text] = None

    def is_data(self, path: Path) -> bool:
        real_path = path.resolve()
        return not self._data_paths.isdisjoint((real_path, *real_path.parents))

    def leave_out_data_folder(self, name: str, folder: Path) -> None:
        """Keeps out a folder of data that only the code names, and says with its digest that it is needed."""
        with suppress(UsageError):  # It is empty.
            self.left_out[name] = f"it is a data set ({Listings().digest(folder)})"
            self._data_paths.add(folder.resolve())

    def input_name(self, path: Path) -> str:
        """Returns the name of a file or folder that is no part of the code. Neighbours stay neighbours."""
        number = self._folder_numbers.setdefault(path.parent, len(self._folder_numbers) + 1)
        return f"inputs/{number}/{path.name}"

    def add_as_it_is(self, name: str, path: Path, kind: Kind) -> None:
        """Adds a file of which no byte may change, such as one that a signature covers."""
        if name in self.sources:
            return
        if not path.is_file():
            raise UsageError(f"{path} is gone, and the experiment cannot run without it.")
        if holds_credential(path):
            raise UsageError(f"{path} holds a token or a password. Save it without that, and measure it again.")
        self.sources[name] = Source(kind, path)

    def add_text(self, name: str, content: bytes) -> None:
        """Adds code or settings, with their credentials hidden."""
        is_code = name.endswith(CODE_SUFFIXES)
        hidden = without_credentials(Path(name), content, is_code)
        if hidden != content:
            self.note(f"In {name}, a token or a password is replaced by {HIDDEN}.")
        self.sources[name] = Source("code" if is_code else "settings", hidden)

    def add_model_folder(self, name: str, folder: Path, with_weights: bool = True) -> None:
        """Adds what transformers loads from a folder, and not the optimizer's state or the logs beside that."""
        for pattern in (*_MODEL_FILES, *(_MODEL_WEIGHTS if with_weights else ())):
            for file in folder.glob(pattern):
                file_name = f"{name}/{file.relative_to(folder)}"
                if file.name.startswith(".") or _OF_A_TRAINER.fullmatch(file.name) or not file.is_file():
                    continue
                if is_credentials_file(file):
                    self.left_out[file_name] = PRIVATE
                elif file.suffix == ".py":
                    self.add_text(file_name, file.read_bytes())
                else:
                    self.add_as_it_is(file_name, file, "weights")
