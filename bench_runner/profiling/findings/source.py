"""Reads the user's source: the text of a line, and the loops and the function around it."""

import ast
import re
import tokenize
import warnings
from collections.abc import Iterator

from bench_runner.scripts.place import Place

Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Loop = ast.For | ast.AsyncFor | ast.While | Comprehension


class SourceFile:
    """A file that cannot be read or parsed is empty."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            with tokenize.open(path) as file, warnings.catch_warnings(action="ignore"):
                text = file.read()
                self.tree = ast.parse(text)
        except (OSError, SyntaxError, ValueError):
            text = ""
            self.tree = ast.Module(body=[], type_ignores=[])
        self._lines = text.split("\n")
        self._around: dict[int, list[ast.stmt | ast.expr]] = {}

    def code(self, line: int) -> str:
        """Returns the line's text without its comment."""
        text = "".join(self._lines[line - 1 : line])
        return re.sub(r"(^|\s)#[^'\"]*$", "", text).strip()

    def around(self, line: int) -> list[ast.stmt | ast.expr]:
        """Returns the statements and expressions that span the line, the outer ones first."""
        if line not in self._around:
            self._around[line] = list(_spanning(self.tree, line))
        return self._around[line]

    def function(self, line: int) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
        functions = [node for node in self.around(line) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
        return next(reversed(functions), None)

    def loops(self, line: int) -> list[Loop]:
        """Returns the loops around the line within its function, the outermost first."""
        loops: list[Loop] = []
        for node in self.around(line):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                loops = []
            elif isinstance(node, Loop):
                loops.append(node)
        return loops

    def calls(self, pattern: str) -> Iterator[Place]:
        """Yields the calls, and settings such as `os.environ[...]`, whose text matches the pattern from its start."""
        calls = [node for node in ast.walk(self.tree) if isinstance(node, ast.Call | ast.Subscript)]
        for call in sorted(calls, key=lambda node: node.lineno):
            if re.match(pattern, ast.unparse(call)):
                yield Place(self.path, call.lineno)


def spans(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _spanning(parent: ast.AST, line: int) -> Iterator[ast.stmt | ast.expr]:
    for node in ast.iter_child_nodes(parent):
        if not isinstance(node, ast.stmt | ast.expr):
            yield from _spanning(node, line)
        elif spans(node, line):
            yield node
            yield from _spanning(node, line)


class Sources:
    """Reads each file once."""

    def __init__(self) -> None:
        self._files: dict[str, SourceFile] = {}

    def __getitem__(self, path: str) -> SourceFile:
        if path not in self._files:
            self._files[path] = SourceFile(path)
        return self._files[path]
