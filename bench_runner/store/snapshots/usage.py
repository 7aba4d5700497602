"""Tells from the source which files a model uses: the modules that it imports, and the files that those name."""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_MODULE = re.compile(r"[A-Za-z_]\w*(\.\w+)*")


@dataclass
class UsedFiles:
    modules: set[str] = field(default_factory=set)  # their paths
    words: set[str] = field(default_factory=set)  # the parts of paths in their text and in the config

    def names(self, file: Path, roots: Iterable[Path]) -> bool:
        """By its name, by its stem and its ending apart, or by its folder."""
        is_spelled = file.stem in self.words and file.suffix in self.words
        return file.name in self.words or is_spelled or (file.parent not in roots and file.parent.name in self.words)

    def add_text(self, text: str) -> None:
        for part in re.split(r"[/\\]", text) if len(text) < 4096 else ():
            self.words.add(part)
            self.words.update(re.findall(r"(?:^|[*}s])(\.\w+)$", part))  # as in *.json, {name}.json and %s.json


def usage_of(files: Iterable[str], texts: Iterable[str]) -> UsedFiles:
    """`files` are the user's Python files. `texts` are the config's values, which name the first modules."""
    by_name: dict[str, list[Path]] = {}
    for file in map(Path, files):
        by_name.setdefault(file.parent.name if file.stem == "__init__" else file.stem, []).append(file)
    usage, pending = UsedFiles(), list[str]()
    for text in texts:
        usage.add_text(text)
        location = text.rpartition(":")[0] or text
        if location.endswith(".py"):
            pending.append(Path(location).stem)
        elif _MODULE.fullmatch(location):
            pending += location.split(".")
    while pending:
        for file in by_name.pop(pending.pop(), ()):
            usage.modules.add(str(file))
            pending += [file.parent.name, *_read(file, usage)]
    return usage


def _read(file: Path, usage: UsedFiles) -> Iterator[str]:
    """Yields each part of each module's name that it imports."""
    with suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
                yield from (part for name in names for part in name.split("."))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                usage.add_text(node.value)
                if "." in node.value and _MODULE.fullmatch(node.value):  # as for importlib
                    yield from node.value.split(".")
