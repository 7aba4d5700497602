"""Groups: experiments that do the same work, and differ only in how it is computed."""

import json

from bench_runner.experiment.keys import SETTING
from bench_runner.experiment.signature import identity
from bench_runner.experiment.tree import Tree


def work_of(config: Tree) -> str:
    """The same text for all experiments of a group."""
    return json.dumps({key: value for key, value in identity(config).items() if key not in SETTING}, sort_keys=True)


def place_of(config: Tree) -> str:
    """The same text for experiments that asked to run in the same kind of place."""
    return json.dumps([config["device"], config["launcher"], config["world_size"]], sort_keys=True)
