"""Groups: experiments that do the same work, and differ only in how it is computed."""

import json

from bench_runner.experiment import tree
from bench_runner.experiment.keys import PINNED, SETTING
from bench_runner.experiment.signature import identity
from bench_runner.experiment.tree import Tree


def paths_of(config: Tree) -> str:
    """Where its files lie, which a signature leaves out. Copies on two disks, or two clones, differ only in this."""
    return json.dumps([tree.get(config, key) for key in PINNED])


def work_of(config: Tree) -> str:
    """The same text for all experiments of a group."""
    work = {key: value for key, value in identity(config).items() if key not in SETTING}
    return json.dumps([work, paths_of(config)], sort_keys=True)


def place_of(config: Tree) -> str:
    """The same text for experiments that asked to run in the same kind of place."""
    return json.dumps([config["device"], config["launcher"], config["world_size"]], sort_keys=True)
