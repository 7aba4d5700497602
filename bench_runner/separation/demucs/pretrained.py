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
    """The file of each member's weights, and the bag's description: its `weights` and `segment`, if any."""
    repository, bag_name = locate_bag(name)
    bag = yaml.safe_load(hub.download(repository, (f"{bag_name}.yaml",), revision, offline).read_bytes())
    if name in bag["models"]:
        bag = {"models": [name]}
    files = [hub.download(repository, (f"{member}.safetensors",), revision, offline) for member in bag["models"]]
    return files, bag


def locate_bag(name: str) -> tuple[str, str]:
    """The repository and the bag that hold a name, which is a bag's, a member's or `namespace/bag`."""
    namespace, _, bag = name.removeprefix("hf://").rpartition("/")
    if not namespace:
        namespace = _NAMESPACE
        bags = _bags_of_package()
        if bag not in bags:
            holders = [holder for holder, members in bags.items() if bag in members]
            if not holders:
                raise UsageError(f"model.name={name} is not a pretrained demucs model. {nearest(name, bags)}")
            bag = holders[0]
    return f"{namespace}/{_repository_name(bag)}", bag


def _bags_of_package() -> dict[str, list[str]]:
    """The bags that the demucs package lists, each with the signatures of its members."""
    extras.require("demucs", "A pretrained demucs model")
    spec = importlib.util.find_spec("demucs")  # Importing it would import torch.
    assert spec is not None and spec.origin is not None
    files = sorted(Path(spec.origin).with_name("remote").glob("*.yaml"))
    return {file.stem: yaml.safe_load(file.read_bytes())["models"] for file in files}


def _repository_name(bag: str) -> str:
    family, _, variant = bag.partition("_")
    if family != "htdemucs":
        return f"Demucs-{bag}"
    if variant:
        return f"HTDemucs-{variant}"
    return "HTDemucs"
