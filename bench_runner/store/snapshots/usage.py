"""Tells from the source which files a model uses: the modules that it imports, and the files that those name."""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_MODULE = re.compile(r"[A-Za-z_]\w*(\.\w+)*")
_SUFFIX_OF_A_PATTERN = re.compile(r"(?:^|[*}s])(\.\w+)$")  # as in *.json, {name}.json and %s.json
_PATH_MAX = 4096


@dataclass
class UsedFiles:
    """The modules that a model imports, and the words by which it may name other files."""

    modules: set[str] = field(default_factory=set)  # their paths
    words: set[str] = field(default_factory=set)  # the parts of paths in their text and in the config

    def names(self, file: Path, roots: Iterable[Path]) -> bool:
        """Returns whether the words name a file: by its name, by its stem and its suffix apart, or by its folder."""
        if file.name in self.words:
            return True
        if file.stem in self.words and file.suffix in self.words:
            return True
        return file.parent not in roots and file.parent.name in self.words

    def add_text(self, text: str) -> None:
        """Adds the words of a string that may be a path."""
        if len(text) >= _PATH_MAX:
            return
        for part in re.split(r"[/\\]", text):
            self.words.add(part)
            self.words.update(_SUFFIX_OF_A_PATTERN.findall(part))


def usage_of(python_files: Iterable[str], config_texts: Iterable[str]) -> UsedFiles:
    """Follows the imports among the user's Python files, from the modules that the config's values name.

    A module is matched by its last name alone, so this may take more files than Python would import.
    """
    unread: dict[str, list[Path]] = {}  # by module name
    for file in map(Path, python_files):
        name = file.parent.name if file.stem == "__init__" else file.stem
        unread.setdefault(name, []).append(file)

    used = UsedFiles()
    pending: list[str] = []
    for text in config_texts:
        used.add_text(text)
        location = text.rpartition(":")[0] or text
        if location.endswith(".py"):
            pending.append(Path(location).stem)
        elif _MODULE.fullmatch(location):
            pending += location.split(".")

    while pending:
        for file in unread.pop(pending.pop(), ()):
            used.modules.add(str(file))
            pending.append(file.parent.name)  # its package
            for module in _read_module(file, used):
                pending += module.split(".")
    return used


def _read_module(file: Path, used: UsedFiles) -> Iterator[str]:
    """Yields the names of the modules that a file may import, and adds its strings to `used`."""
    with suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module:
                yield node.module
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                used.add_text(node.value)
                if "." in node.value and _MODULE.fullmatch(node.value):  # as for importlib
                    yield node.value
