"""The config keys that get special treatment. A section's name stands for all of its keys."""

from bench_runner.experiment import tree
from bench_runner.experiment.tree import Tree

# The keys that are the same for all experiments of one command, and are never replayed.
SWEEP_WIDE = ("name", "output_dir", "dry_run", "fail_fast", "strict")

# The keys that the experiments of a group differ in.
SETTING = ("precision", "optimize", "cudnn_benchmark")

# How carefully to measure. No chart or recommendation tells rows apart by these.
EFFORT = ("timing", "verify", "baseline.enabled", "profile", "save_artifact", "timeout_s")

# The one list of what a signature leaves out: where and how carefully to measure, and mere names.
UNHASHED = (
    *SWEEP_WIDE,
    "device",
    "launcher",
    "timing",
    "baseline",
    "verify",
    "profile",
    "save_artifact",
    "timeout_s",
    "workdir",
    "snapshot",
    "pins",
    "suite.track.time_limit_s",
    "suite.loader.only_with_data",
    "suite.collate.only_with_data",
    "suite.pipeline.only_with_data",
    "model.label",
    "model.default_chunk_size",
    "model.root",
    "model.trust_checkpoint",
    # What these lead to is hashed: model.contents and model.arguments.
    "model.config",
    "model.sig",
    "model.overrides",
    "model.dora_signature",
)

# Sections that go to someone else's code, so that any key is allowed and a null is a value.
FREE_FORM = ("model.kwargs", "model.contents", "model.arguments", "data.kwargs", "launcher.additional_parameters")

# Keys that can name a function in the user's code.
TARGETS = ("model.target", "model.loss", "data.target", "data.collate")

# Keys that name a file which enters the signature by the hash of its bytes.
FILES = ("model.checkpoint", "model.pickle", "suite.track.file")

PINNED = (*TARGETS, *FILES, "data.path", "model.name")  # The name is pinned if it is a folder.

PATHS = (*PINNED, "output_dir", "workdir", "verify.input", "model.root", "model.config")

# What planning fills in, and the keys that it is filled in from.
DERIVED = {
    "baseline.resolved": ("baseline", "baseline.precision", "baseline.optimize"),
    "model.contents": ("model.config",),
    "model.arguments": ("model.sig", "model.overrides"),
    "model.revision": ("model.name", "model.pretrained"),
    "model.weights_from": ("model.name", "model.pretrained", "model.revision"),
}

# Keys whose values are taken as typed, since Hydra's grammar reads 955717e8 as a number and refuses
# `epoch=3.ckpt`.
TEXT = (
    *PINNED,
    *("name", "output_dir", "workdir", "verify.input", "data.split", "data.images", "data.masks", "data.labels"),
    *("model.label", "model.root", "model.config", "model.sig", "model.revision", "model.checkpoint_key"),
    *(f"launcher.{name}" for name in ("partition", "constraint", "account", "qos", "name", "comment", "python")),
)

# Likewise, but a comma is part of the value, as in `node[1,3]`.
WHOLE_TEXT = ("launcher.nodelist", "launcher.exclude", "launcher.gres")


def runs_code(config: Tree) -> list[str]:
    """The keys of this config that make a worker run code from outside bench-runner's model sources."""
    named = [key for key in TARGETS if ":" in (tree.get(config, key) or "")]
    named += [key for key in ("model.root", "model.trust_checkpoint", "model.pickle") if tree.get(config, key)]
    if config["model"]["source"] == "demucs" and "/" in (config["model"].get("name") or ""):
        named.append("model.name")  # A demucs package names the classes that unpack it.
    return named
