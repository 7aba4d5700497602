"""Groups: experiments that do the same work, and differ only in how it is computed."""

import json

from bench_runner.config.keys import values_having
from bench_runner.config.roles import Role
from bench_runner.config.setting import SETTING
from bench_runner.config.signature import identity
from bench_runner.config.variants import with_first_values
from bench_runner.core.tree import Tree


def paths_of(plain: Tree) -> str:
    """Returns where a config's files lie, which its signature leaves out.

    Copies on two disks, or two clones, differ only in this.
    """
    return json.dumps(values_having(plain, Role.PIN))


def work_of(plain: Tree) -> str:
    """Returns a text that is the same for all experiments of a group."""
    plain = with_first_values(plain)
    work = {key: value for key, value in identity(plain).items() if key not in (*SETTING, "verify")}
    return json.dumps([work, paths_of(plain)], sort_keys=True)


def place_of(plain: Tree) -> str:
    """Returns a text that is the same for experiments that ask for the same device, launcher and ranks."""
    return json.dumps([plain["device"], plain["launcher"], plain["world_size"]], sort_keys=True)
