"""Gives an experiment the batch size of its model's example, if that is fixed."""

import ast
import json
import re
from contextlib import suppress

from bench_runner.config.config import Config
from bench_runner.config.planning.asking import ask
from bench_runner.core.errors import UsageError
from bench_runner.core.targets import split_target
from bench_runner.core.tree import Tree

_KEEPS_SIZES = re.compile(r"dict|torch\.(randn|rand|zeros|ones|full|arange|tensor)(_like)?")  # calls that draw no size


def take_batch_size_from_example(config: Config, plain: Tree) -> None:
    """Sets `batch_size` in `plain`, which must have its pins already."""
    model = plain["model"]
    name = config.model.saved_example
    if name:
        key = f"model.{name}"
        digest = plain["pins"][key]  # only there to tell one version of the file from another in the cache of `ask`
        plain["batch_size"] = ask(
            "examples.saved", "saved_batch_size", key, model[name], config.model.trusts_example, digest
        )
    elif config.model.example and not takes_a_batch_size(model["example"]):
        folders = json.dumps([plain["workdir"], model.get("root")])
        arguments = (model["example"], folders, plain["chunk_size"])
        with suppress(UsageError):  # The worker says more about a function that fails.
            plain["batch_size"] = ask("examples.function", "fixed_batch_size", "model.example", *arguments) or 1


def takes_a_batch_size(target: str) -> bool:
    """Returns whether a function's source shows that it reads a batch size. That saves importing torch to ask."""
    function = _definition_of(target)
    if function is None:
        return False
    names = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
    parameters = [argument.arg for argument in (*function.args.args, *function.args.kwonlyargs)]
    return any("batch" in parameter and parameter in names for parameter in parameters)


def draws_one_batch(target: str) -> bool:
    """Returns whether a function's source shows that it makes one batch, whose shapes never vary."""
    function = _definition_of(target)
    if function is None or not takes_a_batch_size(target):
        return False
    series = ast.Yield | ast.YieldFrom | ast.GeneratorExp | ast.ListComp | ast.For
    if any(isinstance(node, series) for node in ast.walk(function)):
        return False
    calls = [ast.unparse(node.func) for node in ast.walk(function) if isinstance(node, ast.Call)]
    return all(_KEEPS_SIZES.fullmatch(call) for call in calls)


def _definition_of(target: str) -> ast.FunctionDef | None:
    file, _, name = split_target(target)
    if file is None:
        return None
    with suppress(OSError, SyntaxError, ValueError):
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and node.name == name:
                return node
    return None
