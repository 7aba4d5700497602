"""Finds the files that the user's code names and that no snapshot holds, such as weights that it loads itself."""

import ast
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from bench_runner.config.listing import NOTES
from bench_runner.core.limits import MAX_SETTINGS_FILE_BYTES, MAX_TEXT_BYTES
from bench_runner.run.bundles.contents import CHANGED, DATA, GONE, PRIVATE, Contents, is_model_folder
from bench_runner.run.bundles.credentials import is_credentials_file
from bench_runner.store.snapshots.roots import INSTALL_FOLDERS
from bench_runner.store.snapshots.source_files import SETTINGS_SUFFIXES, stamp
from bench_runner.store.snapshots.usage import UsedFiles

_SURELY_WEIGHTS = (".pth", ".th", ".ckpt", ".safetensors", ".onnx", ".pt2", ".so")
_WEIGHTS_OR_DATA = (".pt", ".bin")
_SMALL_TABLES = (".npy", ".npz", ".pkl", ".model", ".csv", ".tsv", *SETTINGS_SUFFIXES)
_NO_DATA = (*_SURELY_WEIGHTS, ".py", ".yaml", ".yml", "config.json")
_DATA_WORD = re.compile(r"(^|[._/-])(data|datasets?|corpus|train|val|valid|test|samples)([._/-]|$)", re.IGNORECASE)
_PATH_IN_SETTINGS = re.compile(r""""([^"\n]*)"|'([^'\n]*)'|((?:\$\{[^}]*\}|[^\s"',=\[\]{}])+)""")
_READABLE_BY_OTHERS = 0o044
_MOST_ENTRIES = 2000  # that are looked at in one folder
_MOST_DEPTH = 6


def texts_in(path: Path, content: bytes) -> list[str]:
    """Returns what may be paths in a file: a module's strings, less those of its main block, or a setting's values."""
    if path.suffix != ".py":
        values = map("".join, _PATH_IN_SETTINGS.findall(content.decode(errors="replace")))
        return [value for value in values if "." in value or "/" in value]
    try:
        statements = ast.parse(content).body
    except (SyntaxError, ValueError):
        return []
    nodes = [node for statement in statements if not _is_main_block(statement) for node in ast.walk(statement)]
    appended = {part for node in nodes for part in _appended_parts(node)}
    texts = []
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            texts.append(node.value.lstrip("/") if node in appended else node.value)
    return texts


def _appended_parts(node: ast.AST) -> list[ast.expr]:
    """Returns what follows another text, as in root + "/data" or f"{root}/data", and so starts no path."""
    if isinstance(node, ast.JoinedStr):
        return node.values[1:]
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return [node.right]
    if isinstance(node, ast.AugAssign):
        return [node.value]
    return []


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def is_data_folder(folder: Path, is_named_by_data: bool) -> bool:
    """Returns whether a folder that the code names holds data, and not code, weights or configs."""
    if not (is_named_by_data or _DATA_WORD.search(folder.name)) or not os.path.isdir(folder):  # noqa: PTH112
        return False
    with suppress(OSError), os.scandir(folder) as scan:
        return not any(entry.name.endswith(_NO_DATA) for entry in islice(scan, _MOST_ENTRIES))
    return False


def named_below(path: Path, used: UsedFiles, depth: int = _MOST_DEPTH) -> Iterator[Path]:
    """Yields a file or a model's folder if it is named, or else those below a folder whose every step is named."""
    if path.name == ".git" or path.name in INSTALL_FOLDERS or not used.names(path, roots=[path.parent]):
        return
    if not path.is_dir() or is_model_folder(path):
        yield path
    if depth and not is_model_folder(path):
        with suppress(OSError), os.scandir(path) as scan:
            for entry in list(islice(scan, _MOST_ENTRIES)):
                yield from named_below(Path(entry.path), used, depth - 1)


@dataclass(frozen=True)
class NamedFiles:
    """Decides which of the files that a model names go into the bundle. No signature covers their contents."""

    contents: Contents
    ran_at_ns: int | None  # when the last of the runs started
    watched: dict[str, list[int]]  # the snapshot's
    of_data: UsedFiles  # what the code of a custom data set names

    def add(self, name: str, path: Path, is_argument: bool = False) -> None:
        """Adds a file or a model's folder, or notes why not. An argument of the model is not taken for data."""
        if name in self.contents.sources or name in self.contents.left_out:
            return
        reason = self._reason_to_leave_out(name, path, is_argument)
        if reason:
            self.contents.left_out[name] = reason
        elif path.is_dir():
            self.contents.add_model_folder(name, path)
        elif self._is_text(path):
            self.contents.add_text(name, path.read_bytes())
        else:
            self.contents.add_as_it_is(name, path, "weights")

    def _reason_to_leave_out(self, name: str, path: Path, is_argument: bool) -> str | None:
        if not path.exists():
            return GONE
        if self.contents.is_data(path) or not (path.is_file() or is_model_folder(path)):
            return DATA
        if path.is_dir():
            return CHANGED if any(map(self.has_changed, path.glob("*"))) else None
        if self._is_private(path):
            return PRIVATE
        if not is_argument and self._may_be_data(name, path):
            return DATA
        return CHANGED if self.has_changed(path) else None

    def has_changed(self, path: Path) -> bool:
        """Returns whether a file was written since the runs read it."""
        current = stamp(str(path))
        if current is None or self.ran_at_ns is None:
            return False
        _, written_at_ns = current
        return current != self.watched.get(str(path), current) or written_at_ns > self.ran_at_ns

    def _is_private(self, path: Path) -> bool:
        if path.suffix in (*_SURELY_WEIGHTS, *_WEIGHTS_OR_DATA):
            return False
        if path.name.startswith(".") or is_credentials_file(path):
            return True
        if not self._is_text(path):
            return False
        stat = path.stat()
        is_kept_from_snapshot = str(path) in self.watched and stat.st_size <= MAX_SETTINGS_FILE_BYTES
        return is_kept_from_snapshot or not stat.st_mode & _READABLE_BY_OTHERS

    def _may_be_data(self, name: str, path: Path) -> bool:
        if path.suffix in _SURELY_WEIGHTS:
            return False
        within_project = name.split("/", 3)[-1]
        if _DATA_WORD.search(within_project) or self.of_data.names(path, roots=[path.parent]):
            return True
        if path.suffix in _WEIGHTS_OR_DATA:
            return False
        return path.suffix not in _SMALL_TABLES or path.stat().st_size > MAX_TEXT_BYTES

    @staticmethod
    def _is_text(path: Path) -> bool:
        if path.suffix not in (*NOTES, *SETTINGS_SUFFIXES) or path.stat().st_size > MAX_TEXT_BYTES:
            return False
        return b"\0" not in path.read_bytes()
