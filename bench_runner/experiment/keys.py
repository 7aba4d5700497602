"""The config keys that get special treatment. A section's name stands for all of its keys."""

from bench_runner.experiment import tree
from bench_runner.experiment.tree import Tree

# The keys that are the same for all experiments of one command, and are never replayed.
SWEEP_WIDE = ("name", "output_dir", "dry_run", "fail_fast", "strict")

# The one list of what a signature leaves out: where and how carefully to measure, and mere names.
UNHASHED = (
    *SWEEP_WIDE,
    "device",
    "launcher",
    "timing",
    "timeout_s",
    "workdir",
    "pins",
    "model.label",
    "model.default_chunk_size",
)

# Sections that go to someone else's code, so that any key is allowed and a null is a value.
FREE_FORM = ("model.kwargs",)

# Keys that can name a function in the user's code.
TARGETS = ("model.target",)

# Keys whose values are taken as typed, since Hydra's grammar reads 955717e8 as a number and refuses
# `epoch=3.ckpt`.
TEXT = (*TARGETS, "name", "output_dir", "workdir", "model.label")

# Keys whose file enters the signature by its pin.
PINNED = TARGETS


def runs_code(config: Tree) -> list[str]:
    """The keys of this config that make a worker run code from outside bench-runner's model sources."""
    return [key for key in TARGETS if ":" in (tree.get(config, key) or "")]
