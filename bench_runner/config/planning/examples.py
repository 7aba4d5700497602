"""Gives an experiment the batch size of its example, if that has one of its own."""

import ast
import json
from contextlib import suppress

from bench_runner.config.config import Config
from bench_runner.config.planning.asking import ask
from bench_runner.core.errors import UsageError
from bench_runner.core.targets import split_target
from bench_runner.core.tree import Tree


def take_examples_batch(config: Config, plain: Tree) -> None:
    """`plain` has its pins. The example's digest is only there to tell one version of the file from another."""
    if key := config.model.saved_example:
        file, is_trusted = plain["model"][key], config.model.trusts_example
        digest = plain["pins"][f"model.{key}"]
        plain["batch_size"] = ask("examples.saved", "items_in", f"model.{key}", file, is_trusted, digest)

    elif config.model.example and not _takes_a_batch_size(plain["model"]["example"]):
        folders = json.dumps([plain["workdir"], plain["model"].get("root")])
        with suppress(UsageError):  # The worker says more about a function that fails.
            question = plain["model"]["example"], folders, plain["chunk_size"]
            plain["batch_size"] = ask("examples.function", "own_batch_size", "model.example", *question) or 1


def _takes_a_batch_size(target: str) -> bool:
    """Where its source shows that, which saves importing torch."""
    file, _, name = split_target(target)
    with suppress(OSError, SyntaxError, ValueError):
        for node in ast.parse(file.read_bytes()).body if file else ():
            if isinstance(node, ast.FunctionDef) and node.name == name:
                return any("batch" in argument.arg for argument in (*node.args.args, *node.args.kwonlyargs))
    return False
