"""Where pretrained demucs models lie on Hugging Face."""

import importlib.util
from pathlib import Path

import yaml

from bench_runner.core import extras
from bench_runner.core.errors import UsageError, nearest
from bench_runner.core.tree import Tree
from bench_runner.models.sources import hub

_NAMESPACE = "adefossez"


def pretrained_files(name: str, revision: str, offline: bool) -> tuple[list[Path], Tree]:
    """Each member's weights, and the bag's description: its `weights` and `segment`, if any."""
    repository, bag_name = locate_bag(name)
    bag = yaml.safe_load(hub.download(repository, (f"{bag_name}.yaml",), revision, offline).read_bytes())
    if name in bag["models"]:
        bag = {"models": [name]}
    return [hub.download(repository, (f"{sig}.safetensors",), revision, offline) for sig in bag["models"]], bag


def locate_bag(name: str) -> tuple[str, str]:
    """The repository and the bag that hold a name, which is a bag's, a member's or `namespace/bag`."""
    namespace, _, bag = name.removeprefix("hf://").rpartition("/")
    if not namespace:
        extras.require("demucs", "A pretrained demucs model")
        spec = importlib.util.find_spec("demucs")  # Importing it would import torch.
        assert spec is not None and spec.origin is not None
        listed = sorted(Path(spec.origin).with_name("remote").glob("*.yaml"))
        members = {path.stem: yaml.safe_load(path.read_bytes())["models"] for path in listed}
        holders = [bag] if bag in members else [stem for stem in members if bag in members[stem]]
        if not holders:
            raise UsageError(f"model.name={name} is not a pretrained demucs model. {nearest(name, members)}")
        bag = holders[0]
    family, _, variant = bag.partition("_")
    title = "-".join(filter(None, ("HTDemucs", variant))) if family == "htdemucs" else f"Demucs-{bag}"
    return f"{namespace or _NAMESPACE}/{title}", bag
