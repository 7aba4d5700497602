"""Gives an experiment the batch size of its saved example."""

from bench_runner.config.config import Config
from bench_runner.plan.sources.asking import ask
from bench_runner.tree import Tree


def take_examples_batch(config: Config, plain: Tree) -> None:
    """`plain` has its pins. The example's digest is only there to tell one version of the file from another."""
    if key := config.model.saved_example:
        file, is_trusted = plain["model"][key], config.model.trusts_example
        digest = plain["pins"][f"model.{key}"]
        plain["batch_size"] = ask("examples.saved", "items_in", f"model.{key}", file, is_trusted, digest)
